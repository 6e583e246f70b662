import json
from collections import namedtuple
from itertools import islice

import pytest
import torch
from support.data_sources import Noisy, Stream, plain
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, random_split

from steadyloop.data.loader import Loader
from steadyloop.errors import ResumeError, UsageError
from steadyloop.randomness import get_state

X, Y = torch.arange(33.0).reshape(3, 11).T, torch.arange(11)
Pair = namedtuple("Pair", "x y")


def take(batches, count):
    return plain(list(islice(batches, count)))


def test_each_pass_has_a_new_order_and_the_seed_repeats_them_all():
    def passes(**options):
        loader = Loader(Noisy(9), 4, shuffle=True, **options)
        assert len(loader) == 3
        return [plain(list(loader)) for _ in range(2)]

    torch.manual_seed(3)
    before = plain(get_state())
    first, second = passes()
    assert plain(get_state()) == before
    assert first != second
    assert passes(seed=3) == [first, second] != passes(seed=4)
    assert passes(generator=torch.Generator().manual_seed(4)) == passes(seed=4)


@pytest.mark.parametrize(
    "dataset",
    [
        X,
        TensorDataset(X),
        TensorDataset(X, Y),
        TensorDataset(X, Y, Y > 3),
        random_split(random_split(TensorDataset(X, Y), [9, 2])[0], [7, 2])[0],
        Subset(X, [-1, 0, 4, -3, 4]),
        Subset(TensorDataset(X, Y), torch.tensor([5, 1, 2, 9, 0])),
        (X, Y),
        Pair(X, Y),
        {"x": X, "y": Y},
    ],
)
def test_in_memory_tensors_give_what_reading_them_one_by_one_gives(dataset):
    fast = list(Loader(dataset, 4, shuffle=True, seed=0))
    slow = list(Loader(dataset, 4, shuffle=True, seed=0, collate_fn=lambda rows: default_collate(rows)))
    assert [type(batch) for batch in fast] == [type(batch) for batch in slow]
    torch.testing.assert_close(fast, slow, rtol=0, atol=0, check_stride=True)


def test_in_memory_tensors_are_not_read_by_sample_but_a_subclass_is(monkeypatch):
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    expected = plain(list(DataLoader(TensorDataset(X, Y), 4)))
    monkeypatch.delattr(TensorDataset, "__getitem__")
    assert plain(list(Loader(Subset(TensorDataset(X, Y), range(11)), 4))) == expected
    assert torch.equal(next(iter(Loader(Doubled(Y), 11))), 2 * Y)


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "empty"),
        (Y, {"batch_size": 12, "drop_last": True}, "drop_last=False"),
        (Y, {"batch_size": 0}, "batch_size must be"),
        (Y, {"batch_size": 2.0}, "batch_size must be"),
        (Y, {"batch_size": None, "drop_last": True}, "Leave out drop_last"),
        (Y, {"num_workers": -1}, "num_workers must be"),
        (Y, {"timeout": -1}, "timeout must be"),
        (Y, {"prefetch_factor": 0}, "prefetch_factor must be"),
        (Y, {"collate_fn": "pad"}, "must be a function"),
        (Y, {"multiprocessing_context": "thread"}, "spawn"),
        (Y, {"seed": "one"}, "seed must be"),
        (Y, {"sampler": [0], "shuffle": True}, "only one"),
        (Y, {"sampler": []}, "empty"),
        (Y, {"sampler": iter([0])}, "only once"),
        (Y, {"batch_sampler": [[0]], "batch_size": 2}, "Leave out batch_size"),
        (Y, {"sharded": True}, "whole dataset"),
        ((X, Y[:3]), {}, r"\(11, 3\), \(3,\)"),
        ({"x": [1, 2]}, {}, "as_tensor"),
        (iter([1]), {}, "not a dataset"),
        ("data/train", {}, "not a dataset"),
        (DataLoader(Y), {}, r"\.dataset"),
        (Stream(3), {"shuffle": True}, "inside the stream"),
        (Stream(0), {}, "empty"),
    ],
)
def test_a_loader_that_cannot_work_says_why(dataset, options, message):
    with pytest.raises(UsageError, match=message):
        list(Loader(dataset, **options))


def test_a_cycle_continues_from_the_batches_it_yielded_not_those_it_prefetched():
    cycle = Loader(Noisy(7), 3, shuffle=True, num_workers=2, seed=0).cycle()
    take(cycle, 4)
    state = json.loads(json.dumps(cycle.state_dict()))
    expected = take(cycle, 5)
    cycle.close()
    dataset = Noisy(7)
    resumed = Loader(dataset, 3, shuffle=True, seed=1).cycle()
    resumed.load_state_dict(state)
    assert take(resumed, 5) == expected
    assert dataset.reads == [i for batch in expected for i in batch[0]]


@pytest.mark.parametrize(("length", "size", "message"), [(8, 3, "samples was 7.*8"), (7, 2, "size was 3.*2")])
def test_a_cycle_refuses_the_position_of_another_loader(length, size, message):
    cycle = Loader(Noisy(length), size).cycle()
    before = cycle.state_dict()
    with pytest.raises(ResumeError, match=message):
        cycle.load_state_dict(Loader(Noisy(7), 3).cycle().state_dict())
    assert cycle.state_dict() == before


def test_cycles_are_not_locked_together_yet_repeat_when_the_script_runs_again():
    class Files(Noisy):
        def __init__(self, kind):
            super().__init__(11)
            self.paths = [f"data/{kind}{i}.png" for i in range(11)]

    def script():
        torch.manual_seed(0)
        loaders = [Loader(data, 11, True) for data in ((Y, X), (Y, X + 1), Files("horse"), Files("zebra"))]
        return [tuple(next(loader.cycle())[0].tolist()) for loader in (*loaders, loaders[0])]

    assert len(set(script())) == 5
    assert script() == script()


def test_an_attached_cycle_yields_its_ranks_slices_and_keeps_its_position():
    def cycle(rank, world_size):
        batches = Loader(Y, 4, shuffle=True, drop_last=True, seed=rank).cycle()
        next(batches)
        batches.attach(9, "cpu", rank, world_size)
        return batches

    whole, left, right = cycle(0, 1), cycle(0, 2), cycle(1, 2)
    for _ in range(4):
        left.attach(9, torch.device("cpu"), 0, 2)
        assert torch.equal(torch.cat([next(left), next(right)]), next(whole))
    whole.attach(9, "meta")
    assert whole.position == 5 and next(whole).is_meta


def test_a_cycle_tries_the_same_batch_again_after_an_error():
    class Flaky(Noisy):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            if len(self.reads) == 3:
                raise OSError("try again")
            return sample

    cycle = Loader(Flaky(6), 2).cycle()
    next(cycle)
    with pytest.raises(OSError, match="try again"):
        next(cycle)
    assert next(cycle)[0].tolist() == [2, 3]
