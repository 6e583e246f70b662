"""What a script meets that was written for another library."""

import pytest
import safetensors.torch
import torch
from support.processes import command
from torch import nn

import steadyloop as sl
from steadyloop.errors import CheckpointError


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("early-model", "build the model inside that block"),
        (
            "prefetch",
            "`ahead` (Tensor) changes during training but is not tracked. Pass it to run.track, or keep it in",
        ),
        ("metric", "The metric `metric` (MeanMetric) changes during training but is not tracked"),
    ],
)
def test_verify_names_the_mistake_of_a_first_port(mistake, cause, preloaded):
    verdict = sl.verify(command("first_ports.py", mistake))
    assert not verdict
    assert cause in verdict.causes[0], verdict


def language_model(tied):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    if tied:
        model[1].weight = model[0].weight
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("strict", [True, False])
def test_a_file_that_holds_a_tied_weight_once_loads_whole(tmp_path, strict):
    saved, loaded, path = language_model(tied=True), language_model(tied=True), tmp_path / "model.safetensors"
    safetensors.torch.save_file({"0.weight": saved[0].weight, "1.bias": saved[1].bias}, path)  # as save_pretrained
    sl.load(path, strict=strict, model=loaded)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    with pytest.raises(CheckpointError, match=r"not saved: 1\.weight"):
        sl.load(path, model=language_model(tied=False))
