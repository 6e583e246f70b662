"""What profiling reports, what it leaves alone, and what it refuses."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from steadyloop.errors import UsageError
from steadyloop.profiling.parameters import count_parameters
from steadyloop.profiling.profile import profile


class Restless(nn.Module):
    def __init__(self, fail=False):
        super().__init__()
        self.embed = nn.Embedding(4, 4, max_norm=0.1)
        self.rest = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4).eval())
        self.calls, self.seen, self.fail = 0, [], fail

    def forward(self, tokens):
        self.calls += 1
        self.seen.append(random.random())
        result = self.rest(self.embed(tokens.add_(1)))
        if self.fail:
            raise KeyError("from the model")
        return result


@pytest.mark.parametrize("fail", [False, True])
def test_the_model_its_inputs_and_the_generators_are_left_as_found(fail):
    model, tokens = Restless(fail), torch.arange(3)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), random.getstate()
    if fail:
        with pytest.raises(KeyError, match="from the model"):
            profile(model, tokens)
    else:
        assert profile(model, tokens, backward=True, latency=True, memory=True).latency > 0
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before[:2], rtol=0, atol=0)
    assert (random.getstate(), model.calls, model.seen, tokens.tolist()) == (before[2], 0, [], [0, 1, 2])
    assert [module.training for module in model.rest] == [True, True, False]
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_profiling_between_forward_and_backward_does_not_change_the_gradients():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(3, 4)
    twin = copy.deepcopy(model)
    result = model(x)
    profile(model, result, backward=True)
    result.exp().sum().backward()
    twin(x).exp().sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


class Blocks(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(2, 3), nn.Linear(3, 5)])
        self.call = call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x).relu()
        return {"gram": x @ x.T}


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel, torch.compile])
def test_each_module_is_charged_its_own_work_under_its_plain_name(wrap):
    with torch.inference_mode():
        x = torch.ones(1, 2)
    cost = profile(wrap(Blocks()), x, backward=True)
    rows = {name: (row.params, row.macs, row.backward_macs) for name, row in cost.modules.items()}
    assert rows == {"": (29, 26, 46), "blocks": (29, 21, 36), "blocks.0": (9, 6, 6), "blocks.1": (20, 15, 30)}
    assert "1 (Linear)" in str(cost) and "Linear" not in cost.table(depth=1)


def test_recomputed_activations_are_part_of_the_backward_cost():
    model = Blocks(lambda block, x: checkpoint(lambda x: block(x).tanh(), x, use_reentrant=False))
    cost = profile(model, torch.ones(1, 2), backward=True)
    assert (cost.macs, cost.backward_macs) == (26, 46 + 21)


def test_tied_weights_count_once_and_a_reused_layer_at_each_call():
    layer, tied = nn.Linear(4, 4), nn.Linear(4, 4)
    tied.weight = layer.weight
    tied.bias.requires_grad_(False)
    model = nn.DataParallel(nn.Sequential(layer, nn.Sequential(layer), tied))
    cost = profile(model, torch.ones(1, 4))
    assert (count_parameters(model), count_parameters(model, trainable_only=True)) == (24, 20)
    assert (cost.params, cost.trainable, cost.macs) == (24, 20, 48)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_peak_memory_is_that_of_the_tensors_alive_together(device):
    model = nn.Sequential(*(nn.Linear(8, 8, bias=False, device=device) for _ in range(6)))
    x = torch.ones(100, 8, device=device)
    assert profile(model, x, memory=True).peak_memory == 2 * x.nbytes
    assert 7 * x.nbytes < profile(model, x, memory=True, backward=True).peak_memory < 10 * x.nbytes


def test_an_input_named_like_an_option_goes_in_kwargs():
    model, x = nn.TransformerDecoderLayer(8, 2, 16), torch.ones(3, 1, 8)
    with pytest.raises(UsageError, match=r"kwargs=\{'memory'"):
        profile(model, x, memory=x)
    assert profile(model, x, kwargs={"memory": x}).macs == 3 * (8 * 8 * 8 + 2 * 8 * 16 + 4 * 3 * 8)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear, {}, "the class Linear"),
        (nn.LazyLinear(2), {}, "'weight' is lazy"),
        (nn.Linear(2, 2, device="meta"), {"latency": True}, "meta device"),
        (nn.Linear(2, 2).requires_grad_(False), {"backward": True}, "Unfreeze"),
        (nn.ReLU(), {"repeats": 0}, "repeats must be"),
        (nn.ReLU(), {"kwargs": [1]}, "must be a dict"),
        (nn.ReLU(), {"kwargs": {"a": 1}, "a": 2}, "Give each once"),
    ],
)
def test_a_request_that_cannot_work_says_what_to_change(model, options, message):
    with pytest.raises(UsageError, match=message):
        profile(model, torch.ones(1, 2), **options)
