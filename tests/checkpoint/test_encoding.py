"""What was saved comes back with the same values, types and strides, or is refused by name."""

import argparse
import dataclasses
import datetime
import enum
import pathlib
import random
import re
import types
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from support.stored import assert_same, round_trip, save

from steadyloop.checkpoint import encoding
from steadyloop.checkpoint.encoding import check_storable, copy_value, tensor_bytes
from steadyloop.errors import CheckpointError, DamagedCheckpointError, UnstorableError

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|beta|deprecated|prototype|invariant)")

Pair = namedtuple("Pair", "left right")


class Colour(enum.IntFlag):
    RED = 1
    BLUE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


@dataclasses.dataclass
class Doubled:
    value: int

    def __post_init__(self):
        self.value *= 2


@dataclasses.dataclass
class Output(dict):
    value: int = 0


def grid():
    return torch.arange(120.0).reshape(2, 3, 4, 5)


def per_channel():
    return torch.quantize_per_channel(grid(), torch.tensor([1.0, 2, 3]), torch.tensor([0, 1, 2]), 1, torch.qint8)


PADDED = np.dtype([("a", "u1"), (("title", "b"), ">f8", (2,))], align=True)
ZONE = datetime.timezone(datetime.timedelta(hours=2), "east")
VALUES = {
    "numbers": lambda: [
        None,
        True,
        1,
        -(7**9000),
        2**53 + 1,
        -0.0,
        float("nan"),
        -float("inf"),
        complex(-0.0, 1),
    ],
    "text": lambda: ["", "é😀", "\ud83d\ude00", "\udc80", b"\0\xff", bytearray(b"a")],
    "containers": lambda: [
        (),
        {1, "a", (2,)},
        frozenset({1.5}),
        range(1, 9, 2),
        slice(None, 3),
        deque([1], 4),
    ],
    "keys": lambda: {2: "a", "2": "b", (1, None): {"$": "tuple", "items": []}, "\ud800": torch.ones(1)},
    "clashing names": lambda: {"a.b": grid(), "a": {"b": -grid()}, "__metadata__": torch.ones(2)},
    "dict kinds": lambda: [
        Counter({3: 2, 1: 0}),
        defaultdict(list, a=[1]),
        defaultdict(None),
        OrderedDict(b=1),
    ],
    "state dict": lambda: torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict(),
    "paths": lambda: [pathlib.Path("a/b"), pathlib.PureWindowsPath("C:/x"), pathlib.PurePosixPath("\udcff")],
    "namespaces": lambda: [argparse.Namespace(lr=0.1, out=pathlib.Path()), types.SimpleNamespace(w=grid())],
    "times": lambda: [
        datetime.datetime(2020, 1, 2, 3, 4, 5, 6, ZONE, fold=1),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        datetime.date(2020, 1, 2),
        datetime.time(1, 2),
        datetime.timedelta(-1, 2, 3),
    ],
    "classes": lambda: [Pair(1, grid()), {Pair(1, 2): Colour.RED}, Slotted(grid()), Doubled(2)],
    "torch names": lambda: [torch.Size([1, 2]), torch.bfloat16, torch.device("cuda:1"), torch.strided],
    "numpy scalars": lambda: [np.dtype(code).type(1) for code in "?bBhHiIlLqQefdFD"],
    "numpy others": lambda: [
        np.str_("a\0"),
        np.bytes_(b""),
        np.datetime64("2020-01"),
        PADDED,
        np.ones(1, PADDED)[0],
    ],
    "arrays": lambda: [
        np.ones(3, PADDED),
        np.array(2.0),
        np.empty((0, 2)),
        np.ones(2, "g"),
        np.ones(2, "V0"),
    ],
    "array views": lambda: [
        grid().numpy().T,
        grid().numpy()[::-1, 1, ::2],
        np.broadcast_to(np.arange(3), (2, 3)),
    ],
    "small tensors": lambda: [torch.tensor(1.5), torch.empty(0, 3), torch.empty(3, 0).T, torch.ones(1, 4).T],
    "views": lambda: [grid().mT, grid()[:, 1, ::2], grid().flatten().unfold(0, 4, 2), grid()[0, 0, :1, 1]],
    "channels last": lambda: [t.to(memory_format=torch.channels_last) for t in (grid(), torch.ones(4, 3, 1, 1))],
    "expanded": lambda: [torch.arange(3).expand(2, 3), torch.tensor(1.0).expand(1, 4)],
    "lazy views": lambda: [z := torch.complex(grid(), grid() + 1), z.conj(), z.conj().imag, z.imag],
    "gradients": lambda: [
        torch.nn.Parameter(grid()),
        torch.nn.Parameter(grid().long(), requires_grad=False),
        grid().requires_grad_() * 2,
    ],
    "sparse": lambda: [
        torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2, 3], [4]),
        torch.nn.Parameter(torch.eye(3).to_sparse()),
        torch.zeros(2, 2).to_sparse(),
        *(torch.eye(4).to_sparse(layout=kind) for kind in (torch.sparse_csr, torch.sparse_csc)),
        *(torch.eye(4).to_sparse(layout=kind, blocksize=(2, 2)) for kind in (torch.sparse_bsr, torch.sparse_bsc)),
    ],
    "quantized": lambda: [
        torch.quantize_per_tensor(grid(), 0.7, 3, torch.quint8)[1].mT,
        torch.quantize_per_tensor(grid(), 0.1, 0, torch.qint32),
        per_channel(),
        per_channel().contiguous(memory_format=torch.channels_last),
    ],
}


@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_the_same(name, tmp_path):
    value = VALUES[name]()
    assert_same(round_trip(value, tmp_path / "c"), value)
    assert_same(copy_value(value, "value"), value)


def test_tensors_of_every_dtype_keep_their_bits_in_a_file_that_safetensors_reads(tmp_path):
    from safetensors.torch import load_file

    noise = torch.arange(192, dtype=torch.uint8).mul(37).reshape(3, 64)
    dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype) and ".q" not in str(d)}
    value = {str(d): (noise % 2 if d == torch.bool else noise).view(d).T for d in dtypes}
    assert_same(round_trip(value, tmp_path / "c"), value)
    assert_same(copy_value(value, "value"), value)
    assert load_file(tmp_path / "c" / "part.safetensors").keys() == value.keys()


def test_random_generators_continue_after_a_round_trip(tmp_path):
    python, legacy, cpu = random.Random(1), np.random.RandomState(1), torch.Generator().manual_seed(1)
    kinds = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
    modern = [kind(1) for kind in kinds]

    def draw():
        own = [python.gauss(0, 1), legacy.randn(), torch.rand(1, generator=cpu).item()]
        return own + [bits.random_raw() for bits in modern]

    draw()
    states = [python.getstate(), legacy.get_state(), cpu.get_state(), *(bits.state for bits in modern)]
    states, expected = round_trip(states, tmp_path / "c"), draw()
    python.setstate(states[0])
    legacy.set_state(states[1])
    cpu.set_state(states[2])
    for bits, state in zip(modern, states[3:], strict=True):
        bits.state = state
    assert draw() == expected


def test_tied_weights_are_stored_once_and_come_back_as_one(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(100, 100, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    checkpoint = save(tmp_path / "c", {"model": model.state_dict()})
    state = checkpoint.read("model")
    assert state["0.weight"] is state["1.weight"]
    assert tensor_bytes(model.state_dict()) == 40_000 < checkpoint.size < 41_000


def test_a_vast_expanded_tensor_costs_only_its_data(tmp_path):
    value = torch.arange(3.0).expand(10**12, 3)
    back = round_trip(value, tmp_path / "c")
    assert (back.shape, back.stride(), back[-1].tolist()) == (value.shape, (0, 1), [0, 1, 2])
    assert tensor_bytes(value) == 12


def test_a_thin_slice_of_a_vast_tensor_comes_back_dense(tmp_path):
    column = torch.empty(3, 200 << 20, dtype=torch.uint8)[:, 0].copy_(torch.arange(3))
    for value in (column, column.numpy()):
        back = copy_value(value, "column")
        assert back.tolist() == [0, 1, 2]
        assert np.asarray(back).strides == (1,)


def test_a_copy_is_independent():
    value = {"t": torch.zeros(2), "a": np.zeros(2), "l": [[0]], "s": torch.ones(1).to_sparse()}
    copy = copy_value(value, "state")
    value["t"] += 1
    value["a"] += 1
    value["s"].values().add_(1)
    value["l"][0].append(1)
    assert (copy["t"].sum(), copy["a"].sum(), copy["l"], copy["s"].sum()) == (0, 0, [[0]], 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda: 0,
        object,
        Output,
        lambda: torch.nn.Linear(1, 1),
        lambda: np.array([None]),
        lambda: np.ma.array([1]),
        lambda: type("Sub", (list,), {})(),
        lambda: namedtuple("Local", "a")(1),
        lambda: Colour.RED | Colour.BLUE,
        lambda: {Slotted(1): 1},
        lambda: defaultdict(lambda: 0),
        lambda: torch.empty(1, device="meta"),
        lambda: torch.nn.LazyLinear(1).weight,
        lambda: torch.ones(1).as_subclass(type("Sub", (torch.Tensor,), {})),
    ],
)
def test_what_cannot_be_stored_is_named(make):
    with pytest.raises(UnstorableError, match=re.escape("sched['fn'][0]") + r".*, of type \w+.*: .+\. \w+"):
        check_storable({"fn": [make()]}, "sched")


def test_cycles_and_values_past_the_limits_are_refused(tmp_path, monkeypatch):
    cycle = []
    cycle.append({"again": cycle})
    with pytest.raises(UnstorableError, match=r"state\[0\]\['again'\].*contains itself"):
        check_storable(cycle, "state")
    deep = torch.ones(1)
    for _ in range(64):
        deep = {1: deep}
    assert_same(round_trip(deep, tmp_path / "c"), deep)
    with pytest.raises(UnstorableError, match="more than 64 levels"):
        check_storable([deep], "state")
    monkeypatch.setattr(encoding, "MAX_OBJECTS", 1000)
    shared = []
    for _ in range(60):
        shared = [shared, shared]
    with pytest.raises(UnstorableError, match="over 1,000 objects"):
        check_storable(shared, "state")


def test_a_class_that_is_gone_is_named_and_is_not_damage(tmp_path, monkeypatch):
    checkpoint = save(tmp_path / "c", {"part": Pair(1, 2)})
    monkeypatch.delitem(globals(), "Pair")
    with pytest.raises(CheckpointError, match=r"Pair.*Import or define") as caught:
        checkpoint.read("part")
    assert not isinstance(caught.value, DamagedCheckpointError)


@st.composite
def strided_tensors(draw):
    layout = draw(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 9)), max_size=4))
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex128]))
    base = torch.arange(100).to(dtype)
    return base.as_strided([n for n, _ in layout], [step for _, step in layout], draw(st.integers(0, 9)))


texts = st.text(st.characters(exclude_categories=()), max_size=4)
keys = st.none() | st.booleans() | st.integers() | texts | st.binary(max_size=4) | st.tuples(st.integers(), texts)
arrays = hnp.arrays(hnp.scalar_dtypes() | hnp.array_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
leaves = keys | st.floats() | st.complex_numbers() | st.sets(keys, max_size=3) | st.datetimes()
values = st.recursive(
    st.one_of(leaves.map(lambda leaf: [leaf]), strided_tensors(), arrays, arrays.map(np.transpose)),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(deque),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(texts, inner, max_size=3).map(OrderedDict),
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(value=values)
def test_any_value_comes_back_the_same(value, tmp_path_factory):
    assert_same(round_trip(value, tmp_path_factory.mktemp("any") / "c"), value)
    assert_same(copy_value(value, "value"), value)
