"""A script that keeps Accelerate, against the same script with plain loops and against runs that were never killed."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import GradientAccumulationPlugin
from support.processes import SCRIPTS, command, outputs_of, run_to_end, started_ranks, torchrun
from support.runs import assert_identical, assert_same_run, die_at, killed, points, quiet_run, small_model
from torch.utils.data import DataLoader, IterableDataset

import steadyloop as sl
from steadyloop.errors import ResumeError, UsageError

EXAMPLE = Path(__file__).parents[2] / "examples" / "with_accelerate.py"
train = runpy.run_path(str(SCRIPTS / "accelerated.py"))["train"]
SHUFFLED = {"loader": {"shuffle": True}}
HARD = {**SHUFFLED, "dropout": 0.3, "scaler": True}
OWN = {**HARD, "reseed": False}


@pytest.fixture(autouse=True)
def fresh_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def launch(root, count, jobs):
    """What each rank found, for each job."""
    output = run_to_end(torchrun(count, command("accelerated.py", root, json.dumps(jobs))))
    assert "warning" not in output.replace("warnings.warn", "")
    return {name: [torch.load(root / f"{name}-{rank}.pt") for rank in range(count)] for name in jobs}


def assert_as_plain(ours, plain):
    assert ours.pop("evaluated")
    assert_identical(ours, plain)


@pytest.mark.parametrize(
    "options",
    [{"scaler": True}, {"steps": 16}, {"loader": "ragged"}, {**SHUFFLED, "use_seedable_sampler": True}, OWN],
    ids=["scaler", "steps", "ragged", "seedable", "own seeding"],
)
def test_one_process_has_the_batches_updates_and_weights_of_the_plain_script(folder, options):
    assert_as_plain(train(folder, **options), train(folder, plain=True, **options))


@pytest.mark.parametrize(
    "options",
    [
        {**HARD, "loader": {"shuffle": True, "batch_size": 5}},
        {**HARD, "steps": 10},
        {**OWN, "use_seedable_sampler": True},
    ],
    ids=["epochs", "steps", "own seeding"],
)
def test_one_process_resumes_exactly_from_every_step(folder, reference, options):
    expected = train(reference, **options)
    assert {skipped for _, _, skipped, _ in expected["seen"]} == {False, True}
    for step in range(1, len(expected["seen"])):
        killed(train, folder, die=lambda run, step=step: die_at(run, step), **options)
    assert_identical(train(folder, **options), expected)
    assert_same_run(folder, reference)
    assert "warning" not in (folder / "log.txt").read_text()


def test_two_ranks_have_the_batches_updates_and_weights_of_the_plain_script(tmp_path, preloaded):
    jobs = {
        "padded": {"scaler": True},
        "dropped": {"loader": {"batch_size": 2, "drop_last": True}},
        "split": {"loader": {"batch_size": 6}, "split_batches": True},
        "steps": {"steps": 8},
        "own": OWN,
        "ragged": {"loader": "ragged"},
        "seedable": {**SHUFFLED, "use_seedable_sampler": True},
    }
    plain = {f"plain-{name}": {**options, "plain": True} for name, options in jobs.items()}
    found = launch(tmp_path, 2, {**jobs, **plain, "shuffled": SHUFFLED})
    for name in jobs:
        for ours, theirs in zip(found[name], found[f"plain-{name}"], strict=True):
            assert sorted(ours["evaluated"]) == list(range(23))
            assert_as_plain(ours, theirs)
    first_epoch = [index for rank in found["shuffled"] for indices, *_ in rank["seen"][:4] for index in indices]
    assert len(first_epoch) == 24 and set(first_epoch) == set(range(23))


@pytest.mark.parametrize(
    ("count", "options", "kills"),
    [
        (2, {**HARD, "unused": True}, [1, 1, 2]),
        (3, {"dropout": 0.3, "loader": {"batch_size": 2}}, [5]),
        (2, OWN, [6]),
    ],
    ids=["two", "three", "own seeding"],
)
def test_ranks_resume_exactly_after_real_kills(tmp_path, preloaded, count, options, kills):
    for done, steps in enumerate(kills):
        arguments = command("accelerated.py", tmp_path, json.dumps({"run": {**options, "kill": steps}}))
        with started_ranks(count, arguments) as ranks:
            outputs = outputs_of(ranks)
        assert sl.read_run(tmp_path / "run").checkpoints[-1].step == sum(kills[: done + 1]), outputs
    found = launch(tmp_path, count, {"run": options, "reference": options})
    assert_identical(found["run"], found["reference"])
    assert_same_run(tmp_path / "run", tmp_path / "reference")


def test_the_example_passes_verify_past_its_warm_up(preloaded):
    verdict = sl.verify(command(EXAMPLE, "--batch-size", 300, "--accumulate", 3, "--warm-up", 1), 7)
    assert verdict, verdict
    assert not verdict.untracked


@pytest.mark.slow
def test_the_example_passes_verify_on_two_ranks(preloaded):
    verdict = sl.verify(torchrun(2, command(EXAMPLE, "--batch-size", 150, "--accumulate", 3, "--warm-up", 2)), 13)
    assert verdict, verdict
    assert not verdict.untracked


def accumulate(folder, die=None, *, batch_size=4, named=False, prepared=("model", "loader")):
    """The objects are tracked before they are prepared."""
    with quiet_run(folder, save_every=1) as run:
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3), small_model()
        opt, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(points(), batch_size)
        run.track(model=model, opt=opt, **({"mine": accelerator} if named else {}))
        model, opt = accelerator.prepare(model, opt) if "model" in prepared else (model, opt)
        loader = accelerator.prepare(loader) if "loader" in prepared else loader
        for _ in run.epochs(2):
            for x, _ in run.batches(loader):
                die_at(run, die)
                with accelerator.accumulate(model):
                    accelerator.backward(model(x).square().mean())
                    if accelerator.sync_gradients:
                        opt.step()
                        opt.zero_grad()
                run.log(updated=accelerator.sync_gradients)
        assert not accelerator.gradient_state.in_dataloader


@pytest.mark.parametrize("options", [{}, {"named": True}, {"prepared": ["model"]}, {"prepared": []}], ids=str)
def test_the_accelerator_is_saved_once_whether_or_not_the_script_tracks_it(folder, reference, options):
    accumulate(reference, **options)
    killed(accumulate, folder, 7, **options)
    accumulate(folder, **options)
    assert_same_run(folder, reference)
    assert set(sl.read_run(folder).load()) == {"model", "opt", "mine" if "named" in options else "accelerator"}


def test_another_batch_size_of_a_prepared_loader_is_noticed(folder):
    killed(accumulate, folder, 2)
    with pytest.raises(ResumeError, match="batch_size=5"):
        accumulate(folder, batch_size=5)


@pytest.mark.parametrize("gamma", [None, 0.5])
def test_an_allowed_change_reaches_a_prepared_optimizer_its_scheduler_and_the_accumulation(folder, gamma, capsys):
    def script(lr, group, die=None):
        with quiet_run(folder, {"lr": lr, "group": group}, allow_change=["lr", "group"], save_every=1) as run:
            accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=group), small_model()
            opt = torch.optim.AdamW(model.parameters(), lr)
            schedule = [torch.optim.lr_scheduler.ExponentialLR(opt, gamma)] if gamma else []
            model, opt, loader, *schedule = accelerator.prepare(model, opt, DataLoader(points(), 2), *schedule)
            run.track(model=model, opt=opt, **({"scheduler": schedule[0]} if gamma else {}))
            for x, _ in run.batches(loader):
                die_at(run, die)
                with accelerator.accumulate(model):
                    accelerator.backward(model(x).square().mean())
                    if accelerator.sync_gradients:
                        rates[run.step + 1] = opt.param_groups[0]["lr"]
                    for stepped in (opt, *schedule):
                        stepped.step()
                    opt.zero_grad()

    rates, decay = {}, gamma or 1
    killed(script, 1.0, 4, die=5)
    script(0.25, 3)
    assert rates == {4: 1.0, 6: 0.25 * decay, 9: 0.25 * decay**2, 10: 0.25 * decay**3}
    assert "warning" not in capsys.readouterr().err


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(8))


class Unsized:
    def __iter__(self):
        return iter([[0, 1], [2, 3], [4]])


class Overstated(Unsized):
    def __len__(self):
        return 4


def test_a_prepared_loader_whose_place_or_end_cannot_be_known_is_refused_with_the_remedy(folder):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    dispatching = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=True), cpu=True)
    accelerator.gradient_accumulation_steps = 2
    refused = [
        (accelerator.prepare(DataLoader(Stream())), None, "Leave it out of accelerator.prepare"),
        (dispatching.prepare(DataLoader(range(8))), None, "dispatch_batches"),
        (skip_first_batches(accelerator.prepare(DataLoader(range(8))), 2), None, "Leave out skip_first_batches"),
        (skip_first_batches(DataLoader(Stream()), 2), None, "Leave out skip_first_batches"),
        (accelerator.prepare(DataLoader(range(8), batch_sampler=Unsized())), None, "sync_with_dataloader=False"),
        (accelerator.prepare(DataLoader(range(8), batch_sampler=Overstated())), 9, "without steps="),
    ]
    for number, (loader, steps, remedy) in enumerate(refused):
        with pytest.raises(UsageError, match=remedy), quiet_run(folder / str(number)) as run:
            list(run.batches(loader, steps))


def test_accumulation_across_passes_needs_no_length(folder):
    plugin = GradientAccumulationPlugin(num_steps=2, sync_with_dataloader=False)
    accelerator, updates = Accelerator(cpu=True, gradient_accumulation_plugin=plugin), []
    with quiet_run(folder) as run:
        for _ in run.batches(accelerator.prepare(DataLoader(range(8), batch_sampler=Unsized())), 6):
            with accelerator.accumulate():
                updates.append(accelerator.sync_gradients)
    assert updates == [False, True] * 3


def test_a_sampler_with_a_wrong_length_is_reported(folder, capsys):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    with quiet_run(folder) as run:
        list(run.batches(accelerator.prepare(DataLoader(range(8), batch_sampler=Overstated()))))
    assert "len is 4, but it gave 3 batches" in capsys.readouterr().err


def test_a_dataset_is_told_the_epoch_as_under_accelerate(folder):
    class Epochal(list):
        def set_epoch(self, epoch):
            self[:] = [epoch]

    with quiet_run(folder) as run:
        loader = Accelerator(cpu=True).prepare(DataLoader(Epochal([-1])))
        assert [int(x) for _ in run.epochs(3) for x in run.batches(loader)] == [0, 1, 2]


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform != "linux", reason="Accelerate would find the GPUs")
def test_an_accelerator_that_has_not_joined_the_ranks_is_refused(tmp_path, preloaded):
    script = tmp_path / "alone.py"
    script.write_text(EXAMPLE.read_text().replace('cpu=run.device.type == "cpu"', ""))
    with started_ranks(2, command(script)) as ranks:
        outputs = outputs_of(ranks)
    assert all(rank.returncode for rank in ranks)
    assert "pass Accelerator(cpu=True)" in "".join(outputs)
