import pytest
import torch
from torch import nn

import steadyloop as sl
from steadyloop.errors import UsageError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = nn.Parameter(torch.ones(1, 2, 2))
        self.embedding, self.head = nn.Embedding(2, 2), nn.Linear(2, 2)
        self.head.weight = self.embedding.weight
        self.norm, self.attention = nn.LayerNorm((2, 2)), nn.MultiheadAttention(2, 1, add_bias_kv=True)

    def no_weight_decay(self):
        return {"position", "absent_in_this_variant"}


def shrunk(plain, model, **options):
    for parameter in plain.parameters():
        nn.init.ones_(parameter)
        parameter.grad = torch.zeros_like(parameter)
    groups = sl.decay_groups(model, 0.5, **options)
    assert sorted(id(x) for group in groups for x in group["params"]) == sorted(map(id, plain.parameters()))
    torch.optim.AdamW(groups, lr=1.0).step()
    return {name for name, parameter in plain.named_parameters() if (parameter != 1).any()}


@pytest.mark.parametrize("wrap", [lambda x: x, nn.DataParallel, lambda x: nn.Sequential(nn.DataParallel(x))])
def test_biases_norms_and_declared_names_do_not_shrink(wrap):
    model = Net()
    assert shrunk(model, wrap(model)) == {"embedding.weight", "attention.in_proj_weight", "attention.out_proj.weight"}


def test_submodules_patterns_and_either_name_of_a_tied_weight_can_be_spared():
    model = Net()
    assert shrunk(model, nn.DataParallel(model), spare=["head", "*.out_proj"]) == {"attention.in_proj_weight"}


@pytest.mark.parametrize(
    ("change", "match"),
    [
        ({"model": []}, "the model itself"),
        ({"model": nn.LazyLinear(2)}, "forward pass"),
        ({"weight_decay": -1}, "at least 0"),
        ({"spare": "haed"}, "'haed', which names no parameter"),
    ],
)
def test_mistakes_name_their_remedy(change, match):
    with pytest.raises(UsageError, match=match):
        sl.decay_groups(**{"model": Net(), "weight_decay": 0.1} | change)
