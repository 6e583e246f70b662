import pytest
import torch
from support.processes import command, run_ranks
from support.runs import assert_same_run
from torch import nn

import steadyloop as sl


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    path = tmp_path_factory.mktemp("ema")
    run_ranks(2, command("ema_on_ranks.py", path))
    return path


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_averages_and_several_optimizers_resume_exactly_on_two_ranks(root, name):
    assert_same_run(root / name, root / f"{name}-unbroken")


@pytest.mark.parametrize(("name", "count"), [("ddp", 1), ("fsdp", 2)])
def test_they_are_saved_once_or_as_shards(root, name, count):
    saved = sl.read_run(root / name).checkpoints[-1]
    assert len(saved.ranks_of("ema")) == len(saved.ranks_of("opt")) == count


def test_sharded_averages_equal_replicated_ones(root):
    torch.testing.assert_close(*(sl.read_run(root / name).load()["ema"] for name in ("ddp", "fsdp")))


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_evaluation_sees_the_averages_that_one_process_loads_and_then_the_trained_weights(root, name):
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))
    model.register_parameter("unused", nn.Parameter(torch.zeros(3)))
    sl.load(root / name, ema=model)
    expected = pytest.approx(model(torch.linspace(-1, 1, 32).view(8, 4)).square().mean().item(), rel=1e-4)
    row = sl.read_run(root / name).history[-1]
    assert row["applied/loss"] == expected
    assert row["before/loss"] == row["after/loss"] != expected
    assert row.get("module/loss") == (expected if name == "ddp" else None)
