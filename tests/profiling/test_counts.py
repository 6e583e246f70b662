"""The counts, against formulas worked out by hand and against decomposed implementations."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.flop_counter import FlopCounterMode

from steadyloop.profiling.profile import profile


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture(params=["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


def ones(device, *shapes, grad=False):
    return [torch.ones(shape, device=device, requires_grad=grad) for shape in shapes]


def test_macs_and_flops_are_each_labelled():
    cost = profile(nn.Linear(10, 20, bias=False), torch.ones(1, 10))
    header, total = (line.split() for line in str(cost).splitlines()[:2])
    assert (cost.macs, cost.flops) == (200, 400)
    assert (header[-2:], total[-2:]) == (["MACs", "FLOPs"], ["200", "400"])


@pytest.mark.parametrize(
    ("function", "shapes", "macs"),
    [
        (F.scaled_dot_product_attention, [(2, 4, 16, 8)] * 3, 65_536 // 2),
        (torch.matmul, [(3, 5), (5,)], 15),
        (torch.matmul, [(2, 1, 3, 5), (4, 5, 7)], 8 * 105),
        (torch.dot, [(5,), (5,)], 5),
        (torch.addmv, [(3,), (3, 5), (5,)], 15),
        (torch.addbmm, [(3, 7), (2, 3, 5), (2, 5, 7)], 210),
        (torch.Tensor.addmm_, [(3, 7), (3, 5), (5, 7)], 105),
        (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(2, 3, 5), (2, 7, 5)], 210),
        (F.bilinear, [(2, 3), (2, 5), (7, 3, 5)], 2 * 7 * 3 * 5 + 2 * 7 * 5),
        (torch.cdist, [(2, 4, 3), (5, 3)], 2 * 4 * 5 * 3),
        (torch.cdist, [(2, 40, 3), (1, 50, 3)], 2 * 40 * 50 * 3),
        (lambda a, b: torch.cdist(a, b, p=1), [(40, 3), (50, 3)], 40 * 50 * 3),
        (torch.pdist, [(5, 3)], 10 * 3),
    ],
)
def test_products_cost_what_their_definitions_say(device, function, shapes, macs):
    cost = profile(Call(function), *ones(device, *shapes))
    assert (cost.macs, cost.uncounted) == (macs, {})


@pytest.mark.parametrize("points", [4, 40])
def test_the_gradients_of_distances_cost_twice_the_distances(device, points):
    cost = profile(Call(torch.cdist), *ones(device, (2, points, 3), (2, 5, 3), grad=True), backward=True)
    assert (cost.backward_macs, cost.uncounted) == (2 * 2 * points * 5 * 3, {})


@pytest.mark.parametrize("wanted", ["qkv", "q", "k", "v"])
def test_grouped_query_attention_costs_the_same_as_writing_it_out(device, wanted):
    shapes = {"q": (2, 4, 6, 8), "k": (2, 2, 10, 8), "v": (2, 2, 10, 8)}
    q, k, v = (torch.ones(shape, device=device, requires_grad=name in wanted) for name, shape in shapes.items())
    with FlopCounterMode(display=False) as written_out:
        result = (q @ k.repeat_interleave(2, 1).mT).softmax(-1) @ v.repeat_interleave(2, 1)
        forward = written_out.get_total_flops()
        result.sum().backward()
    cost = profile(Call(F.scaled_dot_product_attention), q, k, v, enable_gqa=True, backward=True)
    assert (cost.flops, cost.backward_flops, cost.uncounted) == (forward, written_out.get_total_flops() - forward, {})


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("backward", [True, False])
def test_a_transformer_costs_the_same_whether_or_not_its_fast_path_applies(device, training, backward):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device)
    model = nn.TransformerEncoder(layer, 2).train(training)
    padding = (torch.arange(5) >= torch.tensor([[5], [3], [2]])).to(device)
    inputs = ones(device, (3, 5, 16), grad=True)
    cost = profile(model, *inputs, src_key_padding_mask=padding, backward=backward)
    macs = 2 * 15 * (4 * 16 * 16 + 2 * 16 * 32 + 2 * 5 * 16)
    assert (cost.macs, cost.backward_macs, cost.uncounted) == (macs, 2 * macs if backward else None, {})
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(
    ("kind", "gates", "projection"), [(nn.RNN, 1, 0), (nn.GRU, 3, 0), (nn.LSTM, 4, 0), (nn.LSTM, 4, 3)]
)
def test_recurrent_layers_cost_their_gates_for_each_real_token(device, kind, gates, projection, directions, packed):
    options = {"proj_size": projection} if projection else {}
    model = kind(5, 7, 2, bidirectional=directions == 2, device=device, **options)
    width = projection or 7
    x, h, c = ones(device, (3, 2, 5), (2 * directions, 2, width), (2 * directions, 2, 7), grad=True)
    inputs = (pack_padded_sequence(x, [3, 1]) if packed else x, (h, c) if kind is nn.LSTM else h)
    per_token = sum(gates * 7 * (size + width) + 7 * projection for size in (5, directions * width))
    macs = (4 if packed else 6) * directions * per_token
    cost = profile(model, *inputs, backward=True)
    assert (cost.macs, cost.backward_macs, cost.uncounted) == (macs, 2 * macs, {})
    assert profile(model.eval(), *inputs).macs == macs
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled


@pytest.mark.parametrize("input_grad", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize(("kind", "positions"), [(nn.Conv2d, 4 * 4), (nn.ConvTranspose2d, 9 * 9)])
def test_each_gradient_of_a_convolution_costs_one_forward_pass(device, kind, positions, groups, input_grad):
    model = kind(8, 16, 3, stride=2, groups=groups, device=device)
    cost = profile(model, *ones(device, (2, 8, 9, 9), grad=input_grad), backward=True)
    macs = 2 * positions * 9 * 8 * 16 // groups
    assert (cost.macs, cost.backward_macs, cost.uncounted) == (macs, macs * (1 + input_grad), {})


@pytest.mark.parametrize(("family", "gmacs", "params"), [("ResNet", 4.089, 25_557_032), ("ViT", 17.564, 86_567_656)])
def test_well_known_models_have_their_published_costs(family, gmacs, params):
    import transformers

    config = getattr(transformers, f"{family}Config")(num_labels=1000)
    with torch.device("meta"):
        model = getattr(transformers, f"{family}ForImageClassification")(config)
    cost = profile(model, pixel_values=torch.ones(1, 3, 224, 224, device="meta"))
    assert (round(cost.macs / 1e9, 3), cost.params, cost.uncounted) == (gmacs, params, {})


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.fft.rfft, "aten._fft_r2c"),
        (torch.linalg.inv, "aten.linalg_inv_ex"),
        (lambda x: x.to_sparse() @ x, "aten.mm"),
    ],
)
def test_an_operation_of_unknown_cost_is_listed(function, name):
    cost = profile(Call(lambda x: function(x.relu())), torch.eye(4))
    assert (cost.macs, cost.uncounted[name], cost.elementwise) == (0, 1, {"aten.relu": 1})
    assert name in str(cost).splitlines()[-1]


def test_a_custom_operator_is_listed_until_it_has_a_formula():
    @torch.library.custom_op("profiled::square", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    assert profile(Call(square), torch.eye(4)).uncounted == {"profiled.square": 1}
    torch.utils.flop_counter.register_flop_formula(torch.ops.profiled.square)(lambda x, **_: 2 * x[0] ** 3)
    cost = profile(Call(square), torch.eye(4))
    assert (cost.macs, cost.uncounted) == (64, {})
