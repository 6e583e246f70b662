from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import pytest
import torch
from support.data_sources import plain

from steadyloop.data.batches import batch_size, concatenate, to_device
from steadyloop.data.loader import Loader
from steadyloop.errors import UsageError

X = torch.ones(3, 2)
Pair = namedtuple("Pair", "x name")


@dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


class Graph:
    num_graphs = 7

    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Graph(self.x.to(device))


@pytest.mark.parametrize(
    ("batch", "find"),
    [
        (X, lambda b: b),
        ([X, "a"], lambda b: b[0]),
        ((1, [X]), lambda b: b[1][0]),
        (Pair(X, "a"), lambda b: b.x),
        (Frozen(X), lambda b: b.x),
        (Graph(X), lambda b: b.x),
        (torch.nn.utils.rnn.pack_sequence([X]), lambda b: b.data),
        *[(kind({"x": X}), lambda b: b["x"]) for kind in (dict, OrderedDict, UserDict, MappingProxyType)],
        (defaultdict(list, x=X), lambda b: b["x"]),
    ],
)
def test_a_moved_batch_keeps_its_type_and_the_original_stays(batch, find):
    moved = to_device(batch, "meta")
    assert type(moved) is type(batch) and find(moved).is_meta and find(batch).is_cpu


def test_what_need_not_move_is_returned_as_it_is():
    for batch in ([X, X], {"x": X, "to": "b"}, np.ones(2), "text", None, Frozen):
        assert to_device(batch, torch.device("cpu")) is batch


def test_a_batch_that_contains_itself_is_refused():
    batch = []
    batch.append(batch)
    with pytest.raises(UsageError, match="contains itself"):
        to_device(batch, "cpu")


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ([X, X], 3),
        ({"lr": torch.tensor(1.0), "x": np.ones((4, 1))}, 4),
        ([("a", "b"), X], 2),
        (Frozen(X), 3),
        (Graph(X), 7),
        (5, None),
        ("text", None),
    ],
)
def test_the_size_of_a_batch_is_found(batch, size):
    assert batch_size(batch) == size


def test_outputs_join_by_sample():
    def output(*numbers):
        names = [str(n) for n in numbers]
        return Pair(torch.tensor(numbers), {"array": np.array(numbers), "list": names, "tuple": tuple(names)})

    joined = concatenate([output(1, 2), output(3)])
    assert type(joined) is Pair and plain(joined) == plain(output(1, 2, 3))


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([], "no outputs"),
        ([{"loss": torch.tensor(1.0)}], r"\['loss'\].*no entry per sample"),
        ([X, X.T], "different shapes"),
        ([{"a": X}, {"b": X}], "same entries"),
        ([X, [1]], "changes type"),
    ],
)
def test_outputs_that_cannot_be_joined_are_named(outputs, message):
    with pytest.raises(UsageError, match=message):
        concatenate(outputs)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("dataset", "workers"), [(X, 0), (list(X), 0), (list(X), 1)])
def test_pinned_batches_reach_the_gpu(dataset, workers):
    (batch,) = Loader(dataset, 3, num_workers=workers, pin_memory=True)
    assert batch.is_pinned() and torch.equal(to_device(batch, "cuda").cpu(), X)
