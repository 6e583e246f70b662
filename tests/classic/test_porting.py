"""What the five repositories' own code asks of a port: old files, old Lightning, no logging, and a run's loops."""

import collections
import importlib
import logging
import pickle
import sys
import types
from types import SimpleNamespace

import optuna
import pytest
import torch
from support.manual import PYTHON, ROOT, blocks_of
from support.processes import command, run_ranks
from support.runs import die_at, killed, quiet_run
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

from steadyloop import classic
from steadyloop.classic import meters
from steadyloop.data.adapt import as_loader, slicing_notice

PAGE = ROOT / "docs/classic.md"


def test_old_pickles_open_through_the_one_line_file_of_the_manual(monkeypatch):
    monkeypatch.setitem(sys.modules, "utils", old := types.ModuleType("utils"))

    def original(name, base=object, **attributes):
        vars(old)[name] = type(name, (base,), {"__module__": "utils"})
        made = vars(old)[name]()
        (made if base is dict else vars(made)).update(attributes)
        return made

    opt = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.5)
    objects = [
        original("ObjectDict", dict, lr=0.1),
        original("SmoothedValue", deque=collections.deque([1.0, 3.0], 2), total=6.0, count=3, fmt="{avg} {global_avg}"),
        original("OptimizerList", optims=[opt]),
        original("MultiStepLRList", scheds=[torch.optim.lr_scheduler.MultiStepLR(opt, [1])]),
    ]
    data = pickle.dumps(objects)
    exec(blocks_of(PAGE, PYTHON)[0].text, vars(old))
    hparams, meter, optimizers, schedulers = pickle.loads(data)
    meter.update(6.0)
    assert (type(hparams), hparams.lr, str(meter)) == (classic.ObjectDict, 0.1, "4.5 3.0")
    assert optimizers.param_groups[0]["lr"] == schedulers.get_last_lr()[0] == 0.5


@pytest.fixture
def callback_on(monkeypatch):
    """The callback on a Lightning whose EarlyStopping has these hooks, and records its checks."""

    def build(*hooks):
        def check(self, trainer, *_):
            trainer.checks += 1
            return True

        stopping = type(
            "EarlyStopping", (), {"__init__": lambda *_: None, "monitor": "loss"} | dict.fromkeys(hooks, check)
        )
        package = SimpleNamespace(__spec__=True, callbacks=SimpleNamespace(EarlyStopping=stopping))
        monkeypatch.setitem(sys.modules, "lightning", None)
        monkeypatch.setitem(sys.modules, "pytorch_lightning", package)
        spec = importlib.util.find_spec("steadyloop.classic.pruning")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=5.0))
        return module.PyTorchLightningPruningCallback(study.ask(), "loss"), study

    return build


@pytest.mark.parametrize(
    ("hooks", "stops_early"),
    [(["on_epoch_end"], False), (["on_validation_end"], True), (["on_validation_end", "on_train_epoch_end"], True)],
    ids=["0.7", "1.1", "1.5"],
)
def test_the_callback_prunes_through_the_hooks_of_an_old_lightning(callback_on, hooks, stops_early):
    callback, study = callback_on(*hooks)
    hook, trainer = getattr(callback, hooks[-1]), SimpleNamespace(checks=0)
    vars(trainer).update(current_epoch=0, callback_metrics={"loss": 99.0}, running_sanity_check=True)
    hook(trainer, None)
    with pytest.raises(optuna.TrialPruned, match="at epoch 2"):
        for epoch, loss in enumerate([1.0, 1.0, 6.0]):
            vars(trainer).update(current_epoch=epoch, callback_metrics={"loss": loss}, running_sanity_check=False)
            assert not hook(trainer, None) and not hook(trainer, None)
    assert study.trials[0].intermediate_values == {0: 1.0, 1: 1.0, 2: 6.0}
    assert bool(trainer.checks) == stops_early


@pytest.mark.parametrize(
    ("level", "is_main", "printed", "logged"),
    [
        (logging.WARNING, True, 3, 0),
        (logging.INFO, True, 0, 3),
        (logging.ERROR, True, 0, 0),
        (logging.WARNING, False, 0, 0),
    ],
)
def test_each_progress_line_shows_once_whether_or_not_logging_is_set_up(
    level, is_main, printed, logged, caplog, capsys, monkeypatch
):
    monkeypatch.setattr(meters.ranks, "is_main", lambda: is_main)
    with caplog.at_level(level):
        list(classic.MetricLogger().log_every(range(2), 1, "Epoch"))
    assert (capsys.readouterr().out.count("Epoch"), len(caplog.messages)) == (printed, logged)


class Pairs:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        items = iter(self.items)
        return zip(items, items, strict=False)


class Repeated(Pairs):
    def __len__(self):
        return 2 * len(self.items)

    def __iter__(self):
        return (item for item in self.items for _ in range(2))


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (lambda run: run.batches(range(10)), ["[ 6/10] eta: 0:00:04", "[ 9/10] eta: 0:00:01"]),
        (lambda run: tqdm(run.steps(10), disable=True), ["[ 6/10] eta: 0:00:04", "[ 9/10] eta: 0:00:01"]),
        (lambda run: enumerate(run.batches(range(10))), ["[6/?] eta: ?", "[9/?] eta: ?"]),
        (lambda run: Pairs(run.steps(10)), ["[0/?] eta: ?"]),
        (lambda run: Repeated(run.steps(10)), ["[ 0/20] eta: 0:00:20", "[ 3/20] eta: 0:00:17", "[ 6/20] eta: 0:00:14"]),
    ],
    ids=["batches", "tqdm", "enumerate", "pairs", "repeated"],
)
def test_the_count_and_eta_go_on_after_a_resume_where_items_are_batches(folder, loop, expected, capsys, monkeypatch):
    clock = SimpleNamespace(now=0, time=lambda: clock.now)
    monkeypatch.setattr(meters, "time", clock)

    def script(die=None):
        with quiet_run(folder, save_every=6) as run:
            for _ in classic.MetricLogger(" ").log_every(loop(run), 3):
                clock.now += 1
                if die and run.step >= die:
                    die_at(run, run.step)
            list(classic.MetricLogger(" ").log_every(range(1), 3))

    killed(script, 6)
    capsys.readouterr()
    script()
    lines = [line.partition("  time")[0].strip() for line in capsys.readouterr().out.splitlines() if "eta" in line]
    assert lines == [*expected, "[0/1] eta: 0:00:00"]


def test_the_port_in_the_manual_keeps_each_ranks_batch_and_a_halved_one_is_said_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "port.py").write_text(f"""
import argparse, torch, torch.nn.functional as F, steadyloop as sl
from torch.utils.data import DataLoader, DistributedSampler
args = argparse.Namespace(lr=0.1, epochs=1, batch_size=8)
train_set, Net = [(torch.ones(2), 0)] * 32, lambda: torch.nn.Linear(2, 2)
{blocks_of(PAGE, PYTHON)[-1].text}
    print("ported", len(x), run.step, flush=True)
    for _ in run.epochs(2):
        sizes = [len(x) for x, _ in run.batches(DataLoader(train_set, 8, shuffle=True))]
    print("halved", sizes[0])
""")
    first, second = run_ranks(2, command(script), CUDA_VISIBLE_DEVICES="")
    assert all("ported 8 2" in output and "halved 4" in output for output in (first, second))
    assert "global batch" not in first.partition("ported")[0] + second
    assert first.count("the global batch: 8 samples a step, 4 per rank") == 1


@pytest.mark.parametrize(
    ("options", "shares", "expected"),
    [
        ({"batch_size": 8}, 3, "8 samples a step, 2 or 3 per rank"),
        ({"batch_size": 8, "sampler": [3, 1, 2]}, 2, "4 per rank"),
        ({"batch_sampler": [[0, 1]]}, 2, "each batch is a global batch"),
        ({"batch_size": 8}, 1, None),
        ({"batch_size": 8, "sampler": DistributedSampler(range(32), 2, 0)}, 2, None),
        ({"batch_size": None, "sampler": DistributedSampler(range(32), 2, 0)}, 2, None),
    ],
)
def test_only_a_dataloader_whose_batches_the_ranks_divide_gets_the_notice(options, shares, expected):
    loader = DataLoader(range(32), **options)
    notice = slicing_notice(loader, as_loader(loader), shares)
    assert expected in notice if expected else notice is None
    assert slicing_notice(as_loader(loader), as_loader(loader), shares) is None
