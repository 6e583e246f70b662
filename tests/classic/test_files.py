import argparse
import contextlib
import copy
import io
import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.classic_cases import assert_matches, cases
from support.processes import run_ranks
from support.runs import assert_identical, contents, points, small_model, update
from torch import nn
from torch.optim.swa_utils import AveragedModel

import steadyloop as sl
from steadyloop.classic.files import (
    Collector,
    _load_checkpoint_for_ema,
    restore_checkpoint,
    save_checkpoint,
    save_on_master,
)
from steadyloop.errors import CheckpointError, UsageError

OPT = argparse.Namespace(group="g", name="n", gpu=0, device="cpu")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FORCE_COLOR", raising=False)


def linear(weight):
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data = torch.tensor(weight)
    return layer


def trained():
    network = small_model()
    optim = torch.optim.Adam(network.parameters())
    update(network, optim, points().tensors)
    return SimpleNamespace(network=network, optim=optim)


def states(trainer):
    return copy.deepcopy({key: value.state_dict() for key, value in vars(trainer).items()})


class FileReader:
    """Takes its state as timm's ModelEma does."""

    def _load_checkpoint(self, file):
        self.read = torch.load(file)


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@cases("_load_checkpoint_for_ema")
def test_the_ema_file_matches_the_contract(case):
    state = {key: torch.tensor(value["tensor"]) for key, value in case["inputs"]["checkpoint"].items()}
    _load_checkpoint_for_ema(ema := FileReader(), state)
    assert_matches(ema.read, case["expected"])


@cases("save_checkpoint")
def test_saving_matches_the_contract(case, capsys):
    given = case["inputs"]
    model = SimpleNamespace(network=linear(given["network_weight"]))
    save_checkpoint(argparse.Namespace(**given["opt"]), model, given["keys"], given["train_it"])
    files = [path.as_posix() for path in contents(Path())]
    found = {"stdout": capsys.readouterr().out, "files": files, "content": torch.load(files[0])}
    assert_matches(found, case["expected"])


@cases("restore_checkpoint")
def test_restoring_matches_the_contract(case, capsys):
    given, expected = case["inputs"], case["expected"]
    content = {
        key: {"weight": torch.tensor(x["weight"])} if "weight" in x else argparse.Namespace(**x["argparse.Namespace"])
        for key, x in given["file"].items()
    }
    torch.save(content, given["load_name"])
    model = SimpleNamespace(a=linear([[0.0]]), b=linear([[0.0]]))
    kinds = {"KeyError": KeyError, "RuntimeError": RuntimeError}
    with pytest.raises(kinds[expected["error"]]) if expected["error"] else contextlib.nullcontext():
        restore_checkpoint(OPT, model, given["load_name"], given["keys"])
    assert capsys.readouterr().out == expected["stdout"]
    assert (model.a.weight.item(), model.b.weight.item()) == (expected["a"], expected["b"])


@cases("Collector")
def test_collections_match_the_contract(case):
    for values in case["inputs"]["runs"]:
        collector = Collector(case["inputs"]["fn"])
        for value in values:
            collector.append(torch.tensor(value))
        collector.save()
        collector.save()
    files = {path.name: np.load(path).tolist() for path in Path().iterdir()}
    found = {"fn": collector.fn, "file": files.pop(collector.fn), "backups": files}
    assert_matches(found, {"backups": {}, **case["expected"]})


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_files_of_the_original_code_open(prefix, zipped):
    saved, target = states(trained()), trained()
    network = {prefix + key: value for key, value in saved["network"].items()}
    content = {**saved, "network": network, "args": OPT, "best": np.float64(0.5)}
    torch.save(content, "old.npz", _use_new_zipfile_serialization=zipped)
    restore_checkpoint(OPT, target, "old.npz", ["network", "optim"])
    assert_identical(states(target), saved)


def test_a_plain_checkpoint_loads_into_a_wrapped_model():
    source, target = trained(), SimpleNamespace(network=nn.DataParallel(small_model()))
    save_checkpoint(OPT, source, ["network", "optim"], 3)
    restore_checkpoint(OPT, target, "checkpoint/g/n/train_it3.npz", ["network"])
    assert_identical(target.network.module.cpu().state_dict(), source.network.state_dict())


@pytest.mark.parametrize(
    ("damage", "kind", "match"),
    [
        (lambda saved: saved.pop("optim"), KeyError, r"^c.pt holds no \['optim'\]"),
        (lambda saved: saved["optim"]["param_groups"].clear(), ValueError, "Cannot load 'optim'"),
        (lambda saved: saved["network"].update({"3.bias": torch.ones(9)}), RuntimeError, r"3.bias \(saved \(9,\)"),
        (lambda saved: saved["network"].update({"3.bias": "text"}), RuntimeError, "Cannot load 'network'"),
        (lambda saved: saved.update(extra=MakesFolder()), CheckpointError, "would call.*mkdir"),
    ],
)
def test_a_checkpoint_that_is_refused_changes_nothing(damage, kind, match):
    saved, target = states(trained()), trained()
    before = states(target)
    damage(saved)
    torch.save(saved, "c.pt")
    with pytest.raises(kind, match=match):
        restore_checkpoint(OPT, target, "c.pt", ["network", "optim"])
    assert_identical(states(target), before)
    assert not Path("ran").exists()


def test_a_missing_file_is_the_error_that_scripts_catch():
    with pytest.raises(FileNotFoundError, match=r"absent\.npz"):
        restore_checkpoint(OPT, trained(), "absent.npz", ["network"])


def test_other_objects_get_their_tensors_on_the_device():
    loaded = {}
    holder = SimpleNamespace(state_dict=dict, load_state_dict=loaded.update)
    torch.save({"holder": {"factors": [torch.ones(1)]}}, "c.pt")
    restore_checkpoint(SimpleNamespace(device="meta"), SimpleNamespace(holder=holder), "c.pt", ["holder"])
    assert loaded["factors"][0].is_meta


def collect(size):
    collector = Collector("values")
    collector.collections += range(size)
    collector.save()


@pytest.mark.parametrize(
    "save",
    [
        lambda size: save_on_master(torch.ones(size), "c.pt"),
        lambda size: save_checkpoint(OPT, SimpleNamespace(a=nn.Linear(size, 1)), ["a"], 1),
        collect,
    ],
)
def test_a_write_that_fails_halfway_leaves_the_earlier_file_whole(save):
    resource = pytest.importorskip("resource")
    save(1)
    before, limits = contents(Path()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"Cannot write .*(too large|written).*earlier file is unchanged"):
            save(2**19)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(Path()) == before


def test_a_value_that_cannot_be_pickled_leaves_the_earlier_file_whole():
    save_on_master(obj={"epoch": 1}, f=Path("c.pt"))
    with pytest.raises((pickle.PicklingError, AttributeError)):
        save_on_master({"epoch": lambda: 2}, "c.pt")
    assert (list(Path().iterdir()), torch.load("c.pt")) == ([Path("c.pt")], {"epoch": 1})


def test_save_on_master_takes_what_torch_save_takes():
    save_on_master([1], file := io.BytesIO(), pickle, 2)
    assert torch.load(io.BytesIO(file.getvalue())) == [1]
    save_on_master([2], "c.pt", _use_new_zipfile_serialization=False)
    assert Path("c.pt").read_bytes().startswith(b"\x80\x02")


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_a_save_keeps_a_link_and_the_files_mode():
    Path("real.pt").touch(mode=0o600)
    Path("link.pt").symlink_to("real.pt")
    save_on_master(1, "link.pt")
    assert Path("link.pt").is_symlink()
    assert (torch.load("real.pt"), Path("real.pt").stat().st_mode & 0o777) == (1, 0o600)


def test_of_two_ranks_only_the_first_writes():
    code = """
import torch.distributed as dist
from steadyloop.classic.files import save_on_master

dist.init_process_group("gloo")
save_on_master({"epoch": 1}, f"rank{dist.get_rank()}.pt")
dist.barrier()
dist.destroy_process_group()
"""
    run_ranks(2, [sys.executable, "-c", code])
    assert {path.name: torch.load(path) for path in Path().iterdir()} == {"rank0.pt": {"epoch": 1}}


@pytest.mark.parametrize("prefix", ["", "module."])
def test_every_kind_of_average_takes_the_weights(prefix):
    state = {f"{prefix}weight": torch.tensor([[7.0]])}
    live, plain, reader = linear([[0.0]]), linear([[0.0]]), FileReader()
    ours, holder = sl.EMA(live), nn.ModuleDict({"module": linear([[0.0]])})
    for ema in (ours, plain, holder, reader):
        _load_checkpoint_for_ema(ema, state)
    assert [x.weight.item() for x in (ours.module, plain, holder.module, live)] == [7, 7, 7, 0]
    assert reader.read == {"state_dict_ema": state}


def test_torchs_average_takes_its_own_state_or_its_models():
    ema = AveragedModel(linear([[0.0]]))
    for source in (AveragedModel(linear([[1.0]])), linear([[2.0]])):
        _load_checkpoint_for_ema(ema, source.state_dict())
        assert ema.module.weight == next(source.parameters())
    with pytest.raises(RuntimeError, match="Cannot load the average"):
        _load_checkpoint_for_ema(ema, small_model().state_dict())
    with pytest.raises(UsageError, match="NoneType has no load_state_dict"):
        _load_checkpoint_for_ema(None, {})


def test_each_earlier_collection_keeps_a_number_of_its_own():
    for size in (1, 2, 3):
        collect(size)
    found = {path.name: len(np.load(path)) for path in Path().iterdir()}
    assert found == {"values.1.npy": 1, "values.2.npy": 2, "values.npy": 3}


@pytest.mark.parametrize(("old", "new"), [([], 1.0), ([0.5], [1.0]), ([[1.0, 2.0]], [3.0, 4.0])])
def test_a_collection_of_the_original_code_can_be_continued(old, new):
    np.save("loss.npy", np.array(old))
    collector = Collector.load(Path("loss"))
    collector.append(torch.tensor(new, requires_grad=True))
    collector.save()
    assert np.load("loss.npy").tolist() == [*old, np.squeeze(new).tolist()]


def test_a_collection_that_would_run_code_or_is_cut_short_is_refused():
    np.save("code.npy", np.array([MakesFolder()]))
    with pytest.raises(CheckpointError, match="pickled objects"):
        Collector.load("code")
    assert not Path("ran").exists()
    collect(100)
    os.truncate("values.npy", 200)
    with pytest.raises(CheckpointError, match=r"Cannot read values\.npy"):
        Collector.load("values")
