from itertools import islice

import pytest
import torch
from support.classic_cases import assert_matches, cases
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

from steadyloop import Loader
from steadyloop.classic.batches import DataIterator, evaluate, tocuda

BATCHES = [(torch.eye(2), torch.tensor([[0], [0]])), (torch.eye(2)[:1], torch.tensor([0]))]


@cases("tocuda")
def test_moving_meets_the_contract(case):
    data = [torch.tensor(item["tensor"]) for item in case["inputs"]["data"]]
    assert_matches(tocuda(case["inputs"]["rank"], data), case["expected"])


@cases("evaluate")
def test_evaluation_meets_the_contract(case):
    given = case["inputs"]
    model = nn.ModuleDict({"module": nn.Identity()}) if given["wrapped"] else nn.Identity()
    batches = [list(map(torch.tensor, batch)) for batch in given["batches"]]
    if case["expected"] == {"raises": "ValueError"}:
        with pytest.raises(ValueError, match="no labelled sample"):
            evaluate(given["rank"], model, batches)
    else:
        found = {"accuracy": evaluate(given["rank"], model, batches)}
        assert_matches(found | {"training_after": all(layer.training for layer in model.modules())}, case["expected"])


@cases("DataIterator")
def test_endless_batches_meet_the_contract(case):
    given = case["inputs"]
    data = TensorDataset(*map(torch.tensor, given["columns"]))
    sampler = DistributedSampler(data, **given["DistributedSampler"]) if "DistributedSampler" in given else None
    batches = DataIterator(DataLoader(data, given["batch_size"], sampler=sampler))
    if case["expected"] == {"raises": "ValueError"}:
        with pytest.raises(ValueError, match="no batch"):
            next(batches)
    else:
        assert_matches([next(batches) for _ in range(given["draws"])], case["expected"])


def test_nested_containers_move_and_a_lone_item_is_unwrapped():
    moved = tocuda("meta", [{"x": (torch.ones(1), [torch.ones(1)]), "name": "a"}])
    assert (moved["x"][0].is_meta, moved["x"][1][0].is_meta, moved["name"]) == (True, True, "a")


def test_accuracy_is_per_sample_and_each_layer_keeps_its_mode():
    model = nn.Sequential(nn.Dropout(1.0), nn.Identity().eval(), nn.BatchNorm1d(2))
    assert evaluate("cpu", model, BATCHES) == 2 / 3
    with pytest.raises(RuntimeError):
        evaluate("cpu", model, [(torch.eye(3), torch.zeros(3))])
    assert [layer.training for layer in model] == [True, False, True]
    assert model[2].num_batches_tracked == 0


def test_several_inputs_reach_the_model_as_one_list_even_if_it_has_a_child_named_module():
    class Difference(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = nn.Identity()

        def forward(self, pair):
            return self.module(pair[0] - pair[1])

    assert evaluate("cpu", Difference(), [(torch.zeros(2, 2), torch.eye(2), torch.tensor([1, 0]))]) == 1


@pytest.mark.parametrize("batched", [False, True])
def test_each_pass_takes_the_samplers_next_epoch(batched):
    sampler, reference = (DistributedSampler(range(16), num_replicas=2, rank=1) for _ in range(2))
    sampler.set_epoch(5)
    options = {"batch_sampler": BatchSampler(sampler, 8, False)} if batched else {"sampler": sampler, "batch_size": 8}
    for epoch, batch in zip(range(5, 8), DataIterator(DataLoader(range(16), **options)), strict=False):
        reference.set_epoch(epoch)
        assert batch.tolist() == list(reference)


@pytest.mark.parametrize("kind", [DataLoader, Loader])
def test_batches_of_any_shape_come_without_end(kind):
    batches = DataIterator(kind([{"x": 0}, {"x": 1}, {"x": 2}], batch_size=2))
    assert [batch["x"].tolist() for batch in islice(batches, 3)] == [[0, 1], [2], [0, 1]]


def test_empty_loaders_and_other_iterables_are_refused():
    empty = DataLoader(range(1), batch_size=2, drop_last=True)
    with pytest.raises(ValueError, match="drop_last"):
        next(DataIterator(empty))
    with pytest.raises(ValueError, match="drop_last"):
        evaluate("cpu", nn.Identity(), empty)
    with pytest.raises(AssertionError, match="got a list"):
        DataIterator([1])
