import copy
import csv
import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.processes import command, run_ranks
from support.runs import quiet_run
from torch import nn
from torch.optim.swa_utils import AveragedModel

import steadyloop as sl
from steadyloop.analysis.export import export_history, export_weights
from steadyloop.cli import main
from steadyloop.errors import FolderError, UsageError


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Conv2d(2, 2, 2))
    model[2].weight = model[0].weight
    return model.to(memory_format=torch.channels_last)


def read(path):
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=True)


def assert_loads_as(path, expected):
    model = tied()
    model.load_state_dict(read(path))
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def nudge(model):
    with torch.no_grad():
        for parameter in filter(lambda x: x.requires_grad, model.parameters()):
            parameter.add_(torch.randn_like(parameter))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, expected = tmp_path_factory.mktemp("trained") / "run", {}
    with quiet_run(folder, maximize="score") as run:
        net = tied()
        ema, swa = sl.EMA(net, decay=0.5), AveragedModel(net)
        run.track(net=net, ema=ema, swa=swa)
        for index in run.steps(3):
            nudge(net)
            ema.update()
            swa.update_parameters(net)
            run.log(score=index == 1)
            expected["best" if index == 1 else "last"] = copy.deepcopy(net.state_dict())
    return folder, expected | {"ema": ema.module.state_dict(), "swa": swa.module.state_dict()}


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
@pytest.mark.parametrize(
    ("kind", "flags"), [("last", []), ("best", ["--which=best"]), ("ema", ["--ema"]), ("swa", ["--name=swa"])]
)
def test_the_file_loads_into_the_plain_model(trained, tmp_path, suffix, kind, flags):
    folder, expected = trained
    assert main(["export", str(folder), "-o", str(tmp_path / f"out{suffix}"), *flags]) == 0
    assert_loads_as(tmp_path / f"out{suffix}", expected[kind])


@pytest.mark.parametrize("ema", [False, True])
def test_a_trainable_view_names_what_it_lacks_and_a_base_completes_it(tmp_path, ema):
    with quiet_run(tmp_path / "run") as run:
        model = tied()
        model[1].requires_grad_(False)
        save_file({key: x.contiguous().clone() for key, x in model.state_dict().items()}, tmp_path / "base.safetensors")
        run.track(model=sl.trainable(model), ema=(average := sl.EMA(sl.trainable(model), decay=0.5)))
        for _ in run.steps(1):
            nudge(model)
            average.update()
    part = export_weights(tmp_path / "run", tmp_path / "part.pt", ema=ema)
    assert part.missing == tied().load_state_dict(read(part.path), strict=False).missing_keys == ["1.weight", "1.bias"]
    whole = export_weights(tmp_path / "run", tmp_path / "whole.pt", ema=ema, base=tmp_path / "base.safetensors")
    assert_loads_as(whole.path, (average.module if ema else model).state_dict())


def test_a_sharded_run_is_exported_whole(tmp_path):
    run_ranks(2, command("exported.py", tmp_path / "run", tmp_path / "reference.pt"))
    assert "@piece" in (sl.read_run(tmp_path / "run").checkpoints[-1].path / "model.json").read_text()
    done = export_weights(tmp_path / "run", tmp_path / "model.safetensors")
    torch.testing.assert_close(read(done.path), read(tmp_path / "reference.pt"), rtol=0, atol=0)


def test_of_several_modules_one_must_be_chosen(tmp_path):
    with quiet_run(tmp_path / "run") as run:
        run.track(generator=nn.Linear(1, 2), critic=nn.Linear(2, 1))
        list(run.steps(1))
    with pytest.raises(UsageError, match=r"\['generator', 'critic'\]"):
        export_weights(tmp_path / "run", tmp_path / "out.pt")
    with pytest.raises(UsageError, match="no EMA"):
        export_weights(tmp_path / "run", tmp_path / "out.pt", ema=True)
    assert read(export_weights(tmp_path / "run", tmp_path / "out.pt", name="critic").path)["weight"].shape == (1, 2)


def test_an_existing_file_survives_a_refusal_and_a_failed_write(trained, tmp_path, monkeypatch):
    (target := tmp_path / "out.pt").write_text("mine")
    with pytest.raises(UsageError, match="exists"):
        export_weights(trained[0], target)
    with pytest.raises(UsageError, match="among the run's checkpoints"):
        export_weights(trained[0], sl.read_run(trained[0]).checkpoints[-1].path / "net.safetensors", overwrite=True)

    def fill_the_disk(state, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(FolderError, match="No space"):
        export_weights(trained[0], target, overwrite=True)
    assert list(tmp_path.iterdir()) == [target] and target.read_text() == "mine"


def test_the_csv_keeps_every_bit_and_late_names_and_holds_no_formula(tmp_path):
    with quiet_run(tmp_path / "run") as run:
        for index in run.steps(2):
            run.log({"x": -1 / 3} if index == 0 else {"x": -math.inf, "=1+1": 2})
    export_history(tmp_path / "run", tmp_path / "out.csv")
    first, second = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (float(first["x"]), float(second["x"])) == (-1 / 3, -math.inf)
    assert (first["'=1+1"], float(second["'=1+1"])) == ("", 2)
