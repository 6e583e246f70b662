"""Under reseed=False a script keeps the numbers that it had without a Run, and still resumes exactly."""

import random
import re

import numpy as np
import pytest
import torch
from support.processes import command, run_ranks
from support.runs import (
    assert_identical,
    assert_same_run,
    die_at,
    killed,
    points,
    quiet_run,
    resumes_exactly,
    small_model,
    update,
)
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

import steadyloop as sl
from steadyloop.errors import ResumeError, UsageError
from steadyloop.run import own_draws


class Augmented(Dataset):
    def __init__(self, count=14):
        self.data, self.own = points(count), np.random.default_rng(5)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + torch.randn(4) + random.random() + np.random.rand() + self.own.random(), y


class Shuffling(IterableDataset):
    """It draws from torch's global generator, as dropout does between its batches."""

    def __iter__(self):
        left = list(range(7 if get_worker_info() else 14))
        while left:
            yield points(14)[left.pop(int(torch.randint(len(left), ())))]


class Lazy:
    def __iter__(self):
        left = list(range(14))
        while left:
            yield [left.pop(int(torch.randint(len(left), ()))) for _ in range(min(3, len(left)))]


class Eager:
    def __iter__(self):
        return iter(torch.randperm(14).view(-1, 2).tolist())


class Doubling(DataLoader):
    def __iter__(self):
        return ((x * 2, y) for x, y in super().__iter__())


def reseed_own(worker):
    get_worker_info().dataset.own = np.random.default_rng(torch.initial_seed())


def own_generator():
    return torch.Generator().manual_seed(3)


PERSISTENT = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": reseed_own}
LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 3, shuffle=True),
    "own generator": lambda: DataLoader(Augmented(), 3, shuffle=True, generator=own_generator(), drop_last=True),
    "weighted": lambda: DataLoader(Augmented(), 3, sampler=WeightedRandomSampler(torch.ones(14), 14)),
    "lazy sampler": lambda: DataLoader(Augmented(), batch_sampler=Lazy()),
    "lazy sampler, workers": lambda: DataLoader(Augmented(), batch_sampler=Lazy(), num_workers=1),
    "ready batches": lambda: DataLoader(points(14), None, sampler=Eager(), num_workers=1),
    "workers": lambda: DataLoader(Augmented(), 3, shuffle=True, num_workers=2, worker_init_fn=reseed_own),
    "persistent": lambda: DataLoader(Augmented(), 3, shuffle=True, **PERSISTENT),
    "persistent, own generator": lambda: DataLoader(Augmented(), 3, True, generator=own_generator(), **PERSISTENT),
    "stream": lambda: DataLoader(Shuffling(), 3),
    "stream, persistent": lambda: DataLoader(Shuffling(), 3, num_workers=2, persistent_workers=True),
    "subclass": lambda: Doubling(Augmented(), 3, shuffle=True),
    "list": lambda: [points(14)[low : low + 3] for low in range(0, 14, 3)],
}


def set_up(kind):
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    model = small_model()
    return model, torch.optim.Adam(model.parameters()), LOADERS[kind](), np.random.default_rng(4)


def score(model, batch):
    return {"out": model(batch[0]).mean()}


def plain(kind, leave_at):
    model, optimizer, loader, rng = set_up(kind)
    for _ in range(3):
        scale = random.random() + rng.random()
        for index, (x, y) in enumerate(loader):
            update(model, optimizer, (x * scale, y))
            if index == leave_at:
                break
        model.eval()
        for batch in loader:
            score(model, batch)
        next(iter(loader))
        model.train()
    return model.state_dict(), torch.rand(())


def ported(folder, die, kind, leave_at=None):
    model, optimizer, loader, rng = set_up(kind)
    with quiet_run(folder, reseed=False, save_every=1) as run:
        run.track(model=model, opt=optimizer)
        for _ in run.epochs(3):
            scale = random.random() + rng.random()
            for x, y in run.batches(loader):
                die_at(run, die)
                run.log(loss=update(model, optimizer, (x * scale, y)))
                if run.batch == leave_at:
                    break
            run.evaluate(model, loader, score)
            next(iter(loader))
    return model.state_dict(), torch.rand(())


@pytest.mark.parametrize(("kind", "leave_at"), [*((kind, None) for kind in LOADERS), ("workers", 2), ("persistent", 2)])
def test_a_port_has_the_plain_scripts_bits_with_and_without_kills(folder, reference, capsys, kind, leave_at):
    expected = plain(kind, leave_at)
    assert_identical(ported(reference, None, kind, leave_at), expected)
    for die in (1, 5, 8):
        killed(ported, folder, die, kind, leave_at)
    assert_identical(ported(folder, None, kind, leave_at), expected)
    assert_same_run(folder, reference)
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["shuffled", "persistent"])
def test_steps_over_several_passes_and_a_raised_bound_follow_an_endless_plain_loop(folder, kind):
    def script(steps, die=None):
        model, optimizer, loader, _ = set_up(kind)
        with quiet_run(folder, reseed=False, save_every=1) as run:
            run.track(model=model, opt=optimizer)
            for x, y in run.batches(loader, steps=steps):
                die_at(run, die)
                assert (torch.tensor(run.indices) % 3).tolist() == y.tolist()
                update(model, optimizer, (x, y))
        return model.state_dict()

    model, optimizer, loader, _ = set_up(kind)
    for _, batch in zip(range(17), (batch for _ in range(9) for batch in loader), strict=False):
        update(model, optimizer, batch)
    killed(script, 12, 5)
    script(12)
    assert_identical(script(17), model.state_dict())


def test_the_choice_is_recorded_and_the_other_is_refused(folder, reference):
    for where, reseed in ((folder, False), (reference, True)):
        with quiet_run(where, reseed=reseed) as run:
            list(run.steps(2))
        with pytest.raises(ResumeError, match=f"trained with reseed={reseed}.*Pass reseed={reseed}"):
            quiet_run(where, reseed=not reseed).start()


def test_a_script_that_never_seeds_is_warned(folder, capsys, monkeypatch):
    torch.seed()
    monkeypatch.setattr(own_draws, "_UNSEEDED", torch.initial_seed())
    for seeds in (False, True):
        with quiet_run(folder / str(seeds), reseed=False) as run:
            torch.manual_seed(0) if seeds else None
            list(run.steps(1))
        assert ("has not seeded torch" in capsys.readouterr().err) != seeds


def test_an_iterator_is_refused_since_it_cannot_begin_again(folder):
    with pytest.raises(UsageError, match="no way back"), quiet_run(folder, reseed=False) as run:
        run.batches(iter(DataLoader(range(3))))


def test_predictions_keep_the_datasets_order_and_draw_as_a_plain_pass(folder):
    loader = DataLoader(torch.arange(5), 2, shuffle=True)
    torch.manual_seed(0)
    list(loader)
    expected = torch.rand(())
    with quiet_run(folder, reseed=False) as run:
        torch.manual_seed(0)
        assert run.predict(torch.nn.Identity(), DataLoader(torch.arange(5), 2), lambda _, x: x).tolist() == [
            0,
            1,
            2,
            3,
            4,
        ]
        torch.manual_seed(0)
        run.predict(torch.nn.Identity(), loader, lambda _, x: x)
        assert torch.rand(()) == expected


def test_on_three_ranks_each_sample_counts_once_and_parallel_sums_as_plain_ddp_does(folder):
    run_ranks(3, command("own_seeding_on_ranks.py", folder))


def resizing(folder, size, die=None, *, make, steps=None, **options):
    seen = []
    torch.manual_seed(0)
    loader = make(size)
    with quiet_run(folder, {"size": size}, save_every=1, allow_change=["size"], **options) as run:
        for _ in run.epochs(2) if steps is None else [0]:
            for batch in run.batches(loader, steps):
                die_at(run, die)
                assert run.indices in (batch.tolist(), None)
                run.state.setdefault("seen", []).append(batch.tolist())
                seen = run.state["seen"]
    return seen


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(23))


@pytest.mark.parametrize("reseed", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda size: sl.Loader(torch.arange(23), size, shuffle=True),
        lambda size: DataLoader(list(range(23)), size, shuffle=True, num_workers=1),
        lambda size: DataLoader(range(23), batch_sampler=BatchSampler(RandomSampler(range(23), True, 23), size, False)),
    ],
)
def test_another_batch_size_goes_on_from_the_same_sample(folder, reference, make, reseed):
    whole = [x for batch in resizing(reference, 6, make=make, reseed=reseed) for x in batch]
    for size, die in ((6, 2), (4, 3), (4, 4), (2, 5)):
        killed(resizing, folder, size, die, make=make, reseed=reseed)
    seen = resizing(folder, 5, make=make, reseed=reseed)
    assert [len(batch) for batch in seen] == [6, 6, 4, 4, 2, 1, 5, 5, 5, 5, 3]
    assert [x for batch in seen for x in batch] == whole


@pytest.mark.parametrize("reseed", [True, False])
def test_another_batch_size_in_a_later_pass_of_one_loop_keeps_drop_last(folder, reference, reseed):
    options = {"make": lambda size: DataLoader(range(23), size, shuffle=True, drop_last=True), "reseed": reseed}
    whole = [x for batch in resizing(reference, 1, steps=69, **options) for x in batch]
    killed(resizing, folder, 7, 4, steps=12, **options)
    killed(resizing, folder, 5, 8, steps=12, **options)
    seen = [x for batch in resizing(folder, 5, steps=12, **options) for x in batch]
    assert seen == whole[:21] + whole[23:45] + whole[46:66] + seen[-5:]


def test_another_batch_size_needs_allow_change_and_whole_batches_where_samples_cannot_be_counted(folder, reference):
    def stream(size):
        return sl.Loader(Counting(), size)

    killed(resizing, folder, 6, 2, make=stream)
    with pytest.raises(ResumeError, match=r"a stream can only be continued by whole batches\. Keep batch_size=6"):
        resizing(folder, 3, make=stream)
    killed(resizing, reference, 6, 2, make=lambda size: sl.Loader(range(23), size))
    with pytest.raises(ResumeError, match="put it in the config and name it in allow_change"):
        resizing(reference, 6, make=lambda _: sl.Loader(range(23), 3))


class Holder:
    def __init__(self):
        self.rng, self.unused = random.Random(1), np.random.default_rng()
        self.generator, self.order = own_generator(), ShuffledInPlace()
        self.valid = DataLoader(points(4), 4, num_workers=1, persistent_workers=True)
        self.by_epoch = DataLoader(points(8), 4, sampler=DistributedSampler(points(8), 1, 0))


class ShuffledInPlace:
    def __init__(self):
        self.indices = list(range(8))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


def test_generators_workers_and_epochs_are_found_wherever_the_script_keeps_them(folder, reference, capsys):
    def script(folder, die):
        model, optimizer, *_ = set_up("list")
        model[2].noise, data = own_generator(), Holder()
        with quiet_run(folder, reseed=False, save_every=1) as run:
            run.track(model=model, opt=optimizer, order=sl.attributes(data.order))
            for epoch in run.epochs(3):
                rng = np.random.default_rng(epoch)
                for loader in (
                    DataLoader(points(8), 4, shuffle=True, generator=data.generator),
                    DataLoader(points(8), 4, sampler=data.order),
                    data.by_epoch,
                ):
                    for x, y in run.batches(loader):
                        die_at(run, die)
                        noise = rng.random() + data.rng.random() + torch.rand((), generator=model[2].noise)
                        run.log(loss=update(model, optimizer, (x + noise, y)))
                run.evaluate(model, data.valid, score)
                data.by_epoch.sampler.set_epoch(epoch + 1)

    resumes_exactly(script, folder, reference, [6, 9, 11, 12])
    assert "warning" not in capsys.readouterr().err


def test_data_that_a_variable_takes_from_step_to_step_is_warned_of_and_its_remedy_is_not(folder, capsys):
    batches, order, kept = iter(DataLoader(range(99))), np.arange(5), np.arange(5)
    x = y = torch.rand(4)
    total = 0
    with quiet_run(folder) as run:
        run.track(kept=kept)
        run.state["z"] = torch.rand(4)
        for _ in run.epochs(2):
            np.random.shuffle(order)
            np.random.shuffle(kept)
            for _ in run.steps(2):
                y, z = torch.rand(4), run.state["z"]
                total += (x + y + z).sum() + next(batches)[0]
                x = run.state["z"] = torch.rand(4)
                x = x + 1
    said = capsys.readouterr().err
    assert set(re.findall("`(.*?)`", said)) == {"x", "batches", "order"}, said
