"""A sample's draws are those of seeding all three generators before it, whatever the dataset does with them."""

import copy
import ctypes
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.data_sources import plain
from torch.utils.data import IterableDataset

from steadyloop import lazy_numpy
from steadyloop.data.feed import Feed
from steadyloop.data.loader import Loader
from steadyloop.data.plan import Share
from steadyloop.data.samples import SampleReader, Task
from steadyloop.randomness import derive, forked, get_state, seed_all


@pytest.fixture(autouse=True)
def unshared_bit_generator():
    """One that an earlier test has left a reference to would be seeded at once."""
    np.random.set_bit_generator(np.random.MT19937(0))
    yield
    np.random.set_bit_generator(np.random.MT19937(0))


def numpy_state():
    state = np.random.get_state(legacy=False)
    return [state["state"]["key"][::89].tolist(), state["state"]["pos"], state["has_gauss"], state["gauss"]]


def saved_and_restored():
    state, drawn = np.random.get_state(), np.random.randn()
    np.random.set_state(state)
    return drawn


def given_a_state():
    other = np.random.RandomState(5)
    other.randn()  # It now holds a spare normal variate.
    np.random.set_state(other.get_state())


def with_another_bit_generator():
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    drawn = np.random.rand()
    np.random.set_bit_generator(before)
    return drawn


def on_threads():
    with ThreadPoolExecutor(3) as pool:
        return sorted(pool.map(lambda _: np.random.rand(), range(3)))


def in_a_fork():
    with forked(3):
        return np.random.rand()


class Acting:
    """Each sample does what its list says."""

    def __init__(self, actions):
        # In a closure, since a generator that attributes lead to would get a key of its own.
        self.actions, self.reads = lambda: actions, 0

    def __len__(self):
        return len(self.actions())

    def __getitem__(self, index):
        self.reads += 1
        return [self.reads, *(action() for action in self.actions()[index])]


ACTIONS = [
    random.random,
    random.getstate,
    lambda: random.gauss(0, 1),
    lambda: random.seed(1),
    lambda: torch.randn(()).item(),
    torch.initial_seed,
    lambda: torch.default_generator.manual_seed(2).initial_seed(),
    np.random.rand,
    np.random.randn,
    lambda: np.random.seed(3),
    lambda: np.random.permutation(4).tolist(),
    numpy_state,
    saved_and_restored,
    given_a_state,
    with_another_bit_generator,
    on_threads,
    in_a_fork,
    lambda: int(np.random.get_bit_generator().random_raw()),
    lambda: isinstance(np.random.get_bit_generator(), np.random.MT19937),
    lambda: setattr(np.random.get_bit_generator(), "state", np.random.MT19937(4).state),
    lambda: np.random.default_rng(np.random.get_bit_generator()).random(),
    lambda: copy.deepcopy(np.random.mtrand._rand).randn(),
    lambda: pickle.loads(pickle.dumps(np.random.mtrand._rand)).randn(),
    lambda: list(Loader(Acting([[], [np.random.rand], []]), 2, seed=0, collate_fn=list)),
]


def seed_plainly(key):
    random.seed(key)
    np.random.seed([key % 2**32, key // 2**32, 0x6E756D70])
    torch.default_generator.manual_seed(key)


def read_plainly(dataset, collate, key, size):
    batches = []
    for low in range(0, len(dataset), size):
        samples = []
        for index in range(low, min(low + size, len(dataset))):
            seed_plainly(derive(key, index))
            samples.append(dataset[index])
        seed_plainly(derive(key, "collate", low))
        batches.append(collate(samples))
    return batches


def read(dataset, collate, key, size, method="read_here"):
    reader, indices = SampleReader(dataset, collate, True, "sample"), list(range(len(dataset)))
    return [getattr(reader, method)(Task(key, low, indices[low : low + size], Share()))[0] for low in indices[::size]]


@pytest.mark.parametrize("method", ["read_here", "__getitem__"])
def test_any_use_of_the_generators_gives_what_plain_seeding_gives_and_no_sample_is_read_twice(method):
    chance = random.Random(0)
    for case in range(150):
        counts = [0] * chance.choice([0, 3, 12]) + [1, 2, 3]
        actions = [chance.choices(ACTIONS, k=chance.choice(counts)) for _ in range(9)]
        last, key, size = chance.choice([int, *ACTIONS]), chance.getrandbits(64), chance.randint(1, 5)

        def collate(samples, last=last):
            return [[*sample, drawn] for drawn in [last()] for sample in samples]

        expected = read_plainly(Acting(actions), collate, key, size)
        np.random.randn(case % 2)
        before = plain(get_state())
        assert read(Acting(actions), collate, key, size, method) == expected, case
        assert method != "read_here" or plain(get_state()) == before, case
        assert type(np.random.get_bit_generator()) is np.random.MT19937


ARGUMENTS = {
    "bytes": (5,),
    "choice": (99,),
    "dirichlet": ([1, 2],),
    "hypergeometric": (50, 50, 20),
    "multinomial": (99, [0.5, 0.5]),
    "multivariate_normal": ([0, 0], np.eye(2)),
    "permutation": (9,),
    "randint": (99,),
    "random_integers": (99,),
    "triangular": (0, 1, 2),
    "noncentral_f": (1, 2, 3),
    "zipf": (1.1,),
    **dict.fromkeys(["binomial", "negative_binomial"], (99, 0.5)),
    **dict.fromkeys(["beta", "f", "noncentral_chisquare", "vonmises", "wald"], (1, 2)),
    **dict.fromkeys(["chisquare", "gamma", "geometric", "logseries", "pareto", "power"], (0.9,)),
    **dict.fromkeys(["standard_gamma", "standard_t", "weibull"], (0.9,)),
}


@pytest.mark.filterwarnings("ignore:This function is deprecated")
@pytest.mark.parametrize("size", [{}, {"size": 3}])
def test_every_function_of_numpy_finds_its_generator_seeded(size):
    names = {name for name in dir(np.random.RandomState) if name[0] != "_"} - {"seed", "get_state", "set_state"}
    for name in sorted(names):
        results = []
        for generator in (np.random.RandomState((1, 2)), np.random.mtrand._rand):
            with lazy_numpy.lent():
                lazy_numpy.seed((1, 2))
                if name == "shuffle":
                    generator.shuffle(drawn := np.arange(9) if size else list(range(9)))
                else:
                    options = {} if name in ("bytes", "permutation", "rand", "randn") else size
                    drawn = getattr(generator, name)(*ARGUMENTS.get(name, ()), **options)
                results.append([np.asarray(drawn).tolist(), generator.randn()])
        assert results[0] == results[1], name


@pytest.mark.parametrize("made_at", [None, 0, 1, 4])
def test_a_generator_that_shares_numpys_bit_generator_is_seeded_with_it(made_at):
    def samples(reading):
        kept = []

        def keep():
            kept.append(np.random.default_rng(np.random.get_bit_generator()))

        def draw():
            return [generator.random() for generator in kept]

        if made_at is None:
            keep()
        actions = [[keep] if index == made_at else [draw] if index % 2 else [] for index in range(12)]
        try:
            return reading(Acting(actions), list, 7, 3)
        finally:
            kept.clear()

    assert samples(read) == samples(read_plainly)


def test_compiled_code_that_has_only_the_ctypes_interface_finds_the_generator_seeded():
    interface = np.random.get_bit_generator().ctypes
    actions = [[lambda: interface.next_double(interface.state)]] * 4
    assert read(Acting(actions), list, 7, 2) == read_plainly(Acting(actions), list, 7, 2)


def test_a_numpy_that_goes_past_the_stand_in_is_seeded_at_once(monkeypatch):
    monkeypatch.setattr(lazy_numpy._Loan, "_acquire", lambda loan: loan.real.lock.__enter__())
    monkeypatch.setattr(lazy_numpy, "_stand_in_works", lazy_numpy._stand_in_works.__wrapped__)
    actions = [[np.random.rand]] * 4
    assert read(Acting(actions), list, 7, 2) == read_plainly(Acting(actions), list, 7, 2)


def test_a_dataset_that_stores_numpys_global_generator_draws_under_the_key_of_that_attribute():
    dataset = Acting([[np.random.rand]] * 2)
    dataset.rng = np.random.mtrand._rand  # as scikit-learn's check_random_state(None) gives it
    seeds = [divmod(derive(derive(7, index), "0.rng"), 2**32)[::-1] for index in range(2)]
    assert [x[1] for x in read(dataset, list, 7, 2)[0]] == [np.random.RandomState(seed).rand() for seed in seeds]


def test_a_bit_generator_that_was_only_put_aside_in_a_read_stays_the_global_one():
    kept = []
    read(Acting([[lambda: kept.append(np.random.get_bit_generator())]]), list, 7, 1)
    np.random.seed(1)
    assert np.random.RandomState(kept.pop()).rand() == np.random.RandomState(1).rand()


def test_another_kind_of_global_bit_generator_is_seeded_too():
    actions = [[], [np.random.rand], [], [np.random.randn]]
    np.random.set_bit_generator(np.random.PCG64(0))
    assert read(Acting(actions), list, 7, 2) == read_plainly(Acting(actions), list, 7, 2)


@pytest.mark.parametrize("first", [int, np.random.rand])
def test_a_read_that_fails_leaves_the_generators_as_they_were(first):
    seed_all(0)
    np.random.randn()
    before = plain(get_state())
    with pytest.raises(ZeroDivisionError):
        read(Acting([[first], [lambda: 1 / 0]]), list, 7, 2)
    assert plain(get_state()) == before
    assert type(np.random.get_bit_generator()) is np.random.MT19937


def test_rare_draws_are_the_same_with_workers_and_from_any_position():
    def batches(workers, start=0):
        dataset = Acting([[np.random.randn, random.random] if index % 7 == 5 else [] for index in range(24)])
        loader = Loader(dataset, 3, shuffle=True, num_workers=workers, collate_fn=lambda rows: [x[1:] for x in rows])
        return [batch for batch, _, _ in Feed(loader, 7, start=start)]

    whole = batches(0)
    assert whole == batches(2)
    assert whole[3:] == batches(0, 3) == batches(1, 3)


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(6))


@pytest.mark.parametrize("dataset", [Acting([[random.random]] * 6), Counting()])
def test_numpy_is_not_seeded_for_a_dataset_that_does_not_use_it(dataset):
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = pointer_in(("PyCapsule_GetPointer", ctypes.pythonapi))(
        np.random.get_bit_generator().capsule, b"BitGenerator"
    )
    address, seen = ctypes.c_void_p.from_address(pointer).value, []  # Any other look at the state would seed it.

    def collate(samples):
        seen.append(ctypes.string_at(address, 64))
        return samples

    before = ctypes.string_at(address, 64)
    list(Loader(dataset, 3, collate_fn=collate))
    assert seen == [before] * 2


class Calling:
    def __init__(self, function):
        self.function = function

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.function()


def test_a_dataset_may_make_a_bit_generator_of_the_global_kind_or_install_another():
    made = Loader(Calling(lambda: int(type(np.random.get_bit_generator())(3).random_raw())), 4)
    assert next(iter(made)).tolist() == [np.random.MT19937(3).random_raw()] * 4

    def install():
        np.random.set_bit_generator(np.random.PCG64(1))
        return np.random.rand()

    before = numpy_state()
    assert [x.item() for x in Loader(Calling(install), 1)] == [np.random.RandomState(np.random.PCG64(1)).rand()] * 4
    assert numpy_state() == before


def test_a_thread_that_reads_beside_the_main_one_never_blocks_it():
    def read():
        return sum(len(list(Loader(Calling(np.random.randn), 1))) for _ in range(150))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(read)
            assert read() == other.result() == 600
    finally:
        sys.setswitchinterval(interval)
