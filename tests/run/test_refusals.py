"""A start that cannot be right is refused with the remedy, and leaves the folder as it was."""

import argparse
import dataclasses
import errno
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf
from support.runs import assert_same_run, contents, die_at, killed, points, quiet_run, train
from torch.optim import lr_scheduler

import steadyloop as sl
from steadyloop import errors


def refused(folder, kind, match, script=train, **options):
    before = contents(folder)
    with pytest.raises(kind, match=match):
        script(folder, **options)
    assert contents(folder) == before


@pytest.mark.parametrize("die", [7, 10, None], ids=["mid-epoch", "between epochs", "finished"])
@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"config": {"lr": 0.01}}, r"lr: 0.1 -> 0.01\n.*allow_change=\['lr'\].*fresh=True"),
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"width": 9}, r"0.weight \(saved \(8, 4\), now \(9, 4\)\).*fresh=True"),
        ({"count": 19}, r"20.*19.*fresh=True"),
        ({"epochs": 1}, r"run.epochs\(3\).*run.epochs\(1\)"),
    ],
    ids=["config", "seed", "model", "dataset", "epochs"],
)
def test_a_changed_script_is_refused_and_the_unchanged_one_still_resumes(folder, reference, die, change, match):
    options = {"config": {"lr": 0.1}}
    train(reference, **options)
    killed(train, folder, die, **options) if die else train(folder, **options)
    refused(folder, errors.ResumeError, match, **options | change)
    train(folder, **options)
    assert_same_run(folder, reference)


def test_a_dataset_that_changes_with_the_epoch_on_purpose_is_not_refused(folder, reference):
    def script(folder, die):
        with quiet_run(folder, save_every=2) as run:
            short = sl.Loader(points(4), batch_size=2)
            for epoch in run.epochs(4):
                for x, _ in run.batches(short if epoch < 2 else sl.Loader(points(2 * epoch + 2), batch_size=2)):
                    die_at(run, die)
                    run.log(x=x.sum())

    script(reference, None)
    killed(script, folder, 4)
    script(folder, None)
    assert_same_run(folder, reference)


def test_a_saved_name_that_is_no_longer_tracked_is_refused(folder):
    def script(folder, die=None, names=("a", "b")):
        with quiet_run(folder, save_every=1) as run:
            run.track(**{name: torch.zeros(1) for name in names})
            for _ in run.steps(3):
                die_at(run, die)

    killed(script, folder, 2)
    refused(folder, errors.ResumeError, r"holds \['b'\]", script, names=["a"])


def test_a_script_that_ends_before_the_place_is_refused(folder):
    def script(folder, loops):
        with quiet_run(folder, save_every=1) as run:
            for _ in range(loops):
                for _ in run.steps(2):
                    die_at(run, 3)

    killed(script, folder, 2)
    refused(folder, errors.ResumeError, "without reaching the checkpoint's place, outermost loop 1", script, loops=1)
    refused(folder, errors.ResumeError, "without reaching any of the run's loops", script, loops=0)


def test_an_empty_loader_is_refused(folder):
    killed(train, folder, 7)
    refused(folder, errors.UsageError, "empty", count=0)


def test_a_folder_with_other_content_is_never_used_or_moved(folder):
    folder.mkdir()
    (folder / "thesis.tex").write_text("mine")
    for fresh in (False, True):
        refused(folder, errors.FolderError, "thesis.tex.*new or empty folder", fresh=fresh)
    assert [path.name for path in folder.iterdir()] == ["thesis.tex"]


def test_a_newer_format_is_refused(folder):
    killed(train, folder, 7)
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(record | {"format": 99}))
    refused(folder, errors.FolderError, "format 99.*Upgrade")


def test_a_second_writer_is_refused_in_this_process_and_in_another(folder):
    code = f"from steadyloop.folder.writing import *; RunFolder(Path({str(folder)!r}))"
    with quiet_run(folder):
        refused(folder, errors.FolderError, "in use by another Run")
        assert sl.read_run(folder).status == "running"  # Neither of the two may have cost the first its lock.
        other = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert f"in use by process {os.getpid()}" in other.stderr
    assert sl.read_run(folder).status == "finished"


def test_a_run_whose_folder_was_taken_over_commits_nothing_more(folder):
    with pytest.raises(errors.FolderError, match="taken over"), quiet_run(folder) as run:
        for _ in run.steps(2):
            (folder / ".lock").write_text('{"token": "another"}')
    assert sl.read_run(folder).checkpoints == []


def test_a_read_only_folder_is_refused(folder, monkeypatch):
    killed(train, folder, 7)
    real = os.open

    def read_only(path, flags, *args, **options):  # Permission bits would not stop root.
        if flags & (os.O_RDWR | os.O_WRONLY) and Path(path).is_relative_to(folder.resolve()):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
        return real(path, flags, *args, **options)

    monkeypatch.setattr(os, "open", read_only)
    refused(folder, errors.FolderError, "Read-only file system. Make the folder writable")


def test_a_run_whose_checkpoints_were_deleted_does_not_start_afresh(folder):
    killed(train, folder, 7)
    shutil.rmtree(folder / "checkpoints")
    refused(folder, errors.ResumeError, "checkpoints are gone")


def test_fresh_moves_the_earlier_run_aside(folder, reference):
    train(reference)
    for number in (1, 2):
        train(folder, config={"try": number}, fresh=True)
    train(folder, fresh=True)
    assert_same_run(folder, reference)
    assert [sl.read_run(f"{folder}.old-{number}").config for number in (1, 2)] == [{"try": 1}, {"try": 2}]


def test_a_run_that_failed_before_it_logged_anything_takes_a_corrected_config(folder):
    with pytest.raises(KeyError), quiet_run(folder, {"data": "typo"}):
        raise KeyError
    train(folder, config={"data": "right"})
    assert sl.read_run(folder).config == {"data": "right"}


@dataclasses.dataclass
class Config:
    lr: float = 0.1
    betas: tuple = (0.9, 0.99)


@pytest.mark.parametrize("config", [Config(), argparse.Namespace(**vars(Config())), OmegaConf.structured(Config)])
def test_every_kind_of_config_resumes_a_run_started_with_a_dict(folder, config):
    killed(train, folder, 3, {"lr": 0.1, "betas": [0.9, 0.99]})
    train(folder, config=config)
    assert sl.read_run(folder).starts[-1]["step"] == 2


def rates(folder, die=None, schedule=None, in_config=True, **config):
    with quiet_run(folder, config if in_config else None, save_every=1, allow_change=list(config)) as run:
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=config["lr"], momentum=0.5)
        run.track(opt=optimizer)
        if schedule:
            scheduler = schedule(optimizer, config)
            run.track(scheduler=scheduler)
        for _ in run.steps(config.get("steps", 6)):
            die_at(run, die)
            run.log(lr=optimizer.param_groups[0]["lr"])
            optimizer.step()
            if schedule:
                scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    return [row["lr"] for row in sl.read_run(folder).history]


def test_an_allowed_change_of_the_rate_is_used_printed_and_recorded(folder, capsys):
    killed(rates, folder, 2, lr=0.1)
    killed(rates, folder, 2, lr=0.01)  # No checkpoint has the new rate yet.
    killed(rates, folder, 4, lr=0.01)
    assert rates(folder, lr=0.01) == [0.1, 0.1, 0.01, 0.01, 0.01, 0.01]
    assert "opt.param_groups[0].lr: 0.1 -> 0.01" in capsys.readouterr().err
    view = sl.read_run(folder)
    assert (view.config, view.starts[1]["changes"]) == ({"lr": 0.01}, ["lr: 0.1 -> 0.01"])


@pytest.mark.parametrize(
    "schedule",
    [
        lambda opt, _: lr_scheduler.StepLR(opt, 2, 0.5),
        lambda opt, _: lr_scheduler.LambdaLR(opt, lambda step: step / 6),
        lambda opt, config: lr_scheduler.OneCycleLR(opt, config["lr"], total_steps=7),
        lambda opt, _: lr_scheduler.ReduceLROnPlateau(opt, patience=0, factor=0.5),
        lambda opt, _: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(opt), lr_scheduler.StepLR(opt, 2)]),
    ],
    ids=["step", "lambda", "one cycle", "plateau", "chained"],
)
def test_a_changed_rate_continues_at_the_same_point_of_its_schedule(folder, reference, schedule):
    killed(rates, folder, 3, schedule, lr=0.1)
    assert rates(folder, None, schedule, lr=0.01)[3:] == pytest.approx(rates(reference, None, schedule, lr=0.01)[3:])


def leaping_to(count):
    class Leaping(lr_scheduler.ExponentialLR):
        def step(self):
            super().step()
            self.last_epoch = self.last_epoch and count

    return lambda optimizer, _: Leaping(optimizer, 0.5)


def test_a_schedule_too_long_to_step_anew_keeps_its_share_of_a_changed_rate(folder, capsys):
    killed(rates, folder, 3, leaping_to(10**15), lr=1.0)
    assert rates(folder, None, leaping_to(10**15), lr=4.0)[3:] == [0.5, 0.25, 0.125]
    assert "scheduler: not stepped anew" in capsys.readouterr().err


def test_a_schedule_with_no_count_to_step_to_is_refused(folder):
    killed(rates, folder, 3, leaping_to(math.inf), lr=1.0)
    with pytest.raises(sl.errors.ResumeError, match="the saved schedule"):
        rates(folder, None, leaping_to(math.inf), lr=4.0)


def test_a_finished_cosine_schedule_follows_its_longer_curve(folder):
    def cosine(optimizer, config):
        return lr_scheduler.CosineAnnealingLR(optimizer, config["steps"])

    rates(folder, None, cosine, lr=1.0, steps=4)
    expected = [(1 + math.cos(math.pi * step / 8)) / 2 for step in range(4, 8)]
    assert rates(folder, None, cosine, lr=1.0, steps=8)[4:] == pytest.approx(expected)


def test_a_longer_run_gets_the_rate_that_its_new_function_gives(folder):
    def linear(optimizer, config):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / config["steps"])

    rates(folder, None, linear, lr=1.0, steps=2)
    assert rates(folder, None, linear, lr=1.0, steps=4) == [1, 0.5, 0.5, 0.25]


def test_a_rate_that_the_script_assigns_between_stages_may_change_too(folder):
    def script(die, second):
        with quiet_run(folder, {"second": second}, save_every=1, allow_change="second") as run:
            run.track(weight=(weight := torch.zeros(1)), opt=(optimizer := torch.optim.SGD([weight], lr=1.0)))
            for _ in range(2):
                for _ in run.steps(2):
                    die_at(run, die)
                    run.log(lr=optimizer.param_groups[0]["lr"])
                optimizer.param_groups[0]["lr"] = second

    killed(script, 3, 0.1)
    script(None, 0.01)
    assert [row["lr"] for row in sl.read_run(folder).history] == [1, 1, 0.1, 0.01]


def test_a_trained_tensor_that_nothing_would_save_is_reported(folder, capsys):
    with quiet_run(folder) as run:
        model, temperature = torch.nn.Linear(1, 1), torch.ones(1, requires_grad=True)
        run.track(model=model, opt=torch.optim.SGD([*model.parameters(), temperature]))
        list(run.steps(1))
        assert "'opt' trains a tensor that belongs to nothing tracked" in capsys.readouterr().err


def test_a_rate_edited_outside_the_config_does_not_lose_unnoticed(folder, capsys):
    killed(rates, folder, 2, in_config=False, lr=0.1)
    assert rates(folder, in_config=False, lr=0.01) == [0.1] * 6
    assert "checkpoint's values stay" in capsys.readouterr().err


def test_a_value_that_cannot_be_stored_is_named_when_it_is_tracked(folder):
    class Holder:
        def state_dict(self):
            return {"fine": 1, "hooks": [print]}

        def load_state_dict(self, state):
            pass

    with quiet_run(folder) as run:
        with pytest.raises(errors.UnstorableError, match=r"holder\['hooks'\]\[0\]"):
            run.track(holder=Holder())
        with pytest.raises(errors.UsageError, match=r"run\.state"):
            run.track(count=3)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"save_every": "5 parsecs"}, "not a duration"),
        ({"save_every": "100"}, "pass an int"),
        ({"save_every": 0}, "at least 1"),
        ({"keep": 0}, "keep must be"),
        ({"maximize": "a", "minimize": "b"}, "not both"),
        ({"patience": 3}, "needs a value to watch"),
        ({"device": "abacus"}, "not a device"),
    ],
)
def test_a_bad_argument_is_refused_before_the_folder_is_made(folder, options, match):
    with pytest.raises(errors.UsageError, match=match):
        train(folder, **options)
    assert not folder.exists()


def test_a_run_outside_its_with_block_says_how_to_open_it(folder):
    with pytest.raises(errors.UsageError, match=r"with steadyloop\.Run"):
        sl.Run(folder).log(x=1)
