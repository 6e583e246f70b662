import io
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from support.classic_cases import assert_matches, cases

from steadyloop.classic import progress

CODES = {"red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "ANSI_COLORS_DISABLED", "TERM"):
        monkeypatch.delenv(name, raising=False)


def trainer_at(monkeypatch, elapsed, f_nfe, b_nfe, batches, lr):
    monkeypatch.setattr(progress, "time", SimpleNamespace(time=lambda: elapsed))
    return SimpleNamespace(
        f_nfe_meter=SimpleNamespace(avg=f_nfe),
        b_nfe_meter=SimpleNamespace(avg=b_nfe),
        time_start=0,
        train_loader=range(batches),
        get_last_lr=lambda opt: lr,
    )


@cases("red")
def test_colours_match_the_contract(case, monkeypatch):
    for name, value in case["inputs"]["env"].items():
        monkeypatch.setenv(name, value)
    expected = case["expected"] if isinstance(case["expected"], dict) else {"red": case["expected"]}
    assert {name: getattr(progress, name)(case["inputs"]["content"]) for name in expected} == expected


@cases("get_time", "get_time_elapsed")
def test_times_match_the_contract(case, monkeypatch):
    inputs = dict(case["inputs"])
    now = inputs.pop("now", None)
    monkeypatch.setattr(progress, "time", SimpleNamespace(time=lambda: now))
    assert_matches(getattr(progress, case["name"])(**inputs), case["expected"])


@cases("print_train_progress", "print_eval_progress")
def test_lines_match_the_contract(case, monkeypatch, capsys):
    given = case["inputs"]
    monkeypatch.setenv("FORCE_COLOR", "1" if given["colour"] else "")
    trainer = trainer_at(monkeypatch, *map(given.get, ["elapsed", "f_nfe", "b_nfe", "len_train_loader", "lr"]))
    values = {name: given[name] for name in ("train_it", "loss", "loss_eval", "accuracy") if name in given}
    getattr(progress, case["name"])(SimpleNamespace(epoch=given["epoch"]), trainer, **values)
    assert capsys.readouterr().out == case["expected"]


@cases("ExponentialRunningAverageMeter")
def test_the_meter_matches_the_contract(case):
    meter = progress.ExponentialRunningAverageMeter(**case["inputs"]["init"])
    averages = [meter.avg]
    for value in case["inputs"]["updates"]:
        meter.update(value)
        averages.append(meter.avg)
    assert_matches({"avg": averages, "val": meter.val}, case["expected"])


@pytest.mark.parametrize(
    ("terminal", "environment", "coloured"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"NO_COLOR": ""}, True),
        (True, {"TERM": "dumb"}, False),
        (False, {"FORCE_COLOR": "1"}, True),
        (True, {"FORCE_COLOR": "1", "NO_COLOR": "1"}, False),
    ],
)
def test_colour_follows_the_terminal_and_the_environment(monkeypatch, terminal, environment, coloured):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", stream)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for name, code in CODES.items():
        assert getattr(progress, name)([1]) == (f"\x1b[1;{code}m[1]\x1b[0m" if coloured else "[1]")


def test_hours_do_not_wrap_at_a_day():
    assert progress.get_time(49 * 3600 + 59 * 60 + 0.25) == (49, 59, 0.25)
    assert progress.get_time_elapsed(time.time() - 7200)[:2] == (2, 0)


def test_lines_take_tensors_and_show_an_accuracy_of_zero(monkeypatch, capsys):
    opt, trainer = SimpleNamespace(epoch=3), trainer_at(monkeypatch, 61, 8, 14, 5, 0.25)
    progress.print_train_progress(opt, trainer, 0, torch.ones(1, requires_grad=True))
    progress.print_eval_progress(opt, trainer, 0, torch.tensor(2.0), accuracy=0)
    position = "train_it 1/15 | Time 0:01:01.00 | NFE-F 8.0 | NFE-B 14.0"
    assert capsys.readouterr().out.splitlines() == [
        f"[TRAIN] {position} | Train Loss 1.0000 | lr:2.50e-01",
        f"[EVAL] {position} | Val Loss 2.0000 | Test Acc 0.0000",
    ]


def test_the_meter_holds_neither_a_graph_nor_the_callers_tensor():
    meter = progress.ExponentialRunningAverageMeter(0.5)
    loss = torch.ones((), requires_grad=True) * 4
    meter.update(loss)
    meter.update(loss.mul_(2))
    assert (meter.avg, meter.val, meter.avg.requires_grad, meter.val.requires_grad) == (6, 8, False, False)
    meter.reset()
    assert (meter.avg, meter.val) == (0, None)


def test_the_average_of_half_precision_values_does_not_stall():
    meter = progress.ExponentialRunningAverageMeter(0.999)
    for value in [1.0] + [2.0] * 1000:
        meter.update(torch.tensor(value, dtype=torch.bfloat16))
    assert meter.avg.item() == pytest.approx(2 - 0.999**1000, rel=1e-4)
