import hashlib
import random

import numpy as np
import pytest
import torch

from steadyloop.errors import UsageError
from steadyloop.randomness import derive, forked, get_state, seed_all, seed_cpu, set_state


def draws():
    return [
        *(random.random(), random.gauss(0, 1)),
        *(np.random.rand(), np.random.randn()),
        *(torch.rand(()).item(), torch.randn((), dtype=torch.float64).item()),
    ]


def test_keys_stay_the_same_across_releases():
    digest = hashlib.blake2b(b"i-7;s2:\xc3\xa9n", digest_size=8, key=b"steadyloop").digest()
    assert derive(-7, "é", None) == int.from_bytes(digest, "little")
    assert derive(0, "epoch", 1) == 3199395008736996509


def test_different_parts_give_different_keys():
    cases = [(), (None,), ("",), ("", ""), (0,), ("0",), ("n",), (1, 23), (12, 3), (123,), ("ab", "c")]
    cases += [("a", "bc"), (-1,), (2**64 - 1,), (2**64,), (0, 1), (1, 0), ("i0;",), ("\ud800",)]
    assert len({derive(*parts) for parts in cases}) == len(cases)
    assert derive(np.int64(3)) == derive(3)
    with pytest.raises(UsageError, match=r"0\.5"):
        derive(0.5)


@pytest.mark.parametrize("seed", [seed_all, seed_cpu])
def test_seeding_repeats_and_the_libraries_do_not_echo_each_other(seed):
    seed(2**64 - 1)
    first = draws()
    seed(2**64 - 1)
    assert draws() == first
    for key in (5, 2**40 + 5):
        seed(key)
        assert random.random() != np.random.rand()


def test_the_high_bits_of_a_key_count():
    seed_all(5)
    low = random.random(), np.random.rand()
    seed_all(2**63 + 5)
    assert random.random() != low[0] and np.random.rand() != low[1]
    assert torch.initial_seed() == 2**63 + 5


def test_a_restored_state_continues_every_generator_even_between_a_pair_of_normals():
    seed_all(1)
    draws()
    state = get_state()
    expected = draws()
    seed_all(2)
    set_state(state)
    assert draws() == expected


def test_the_state_holds_only_what_a_checkpoint_can_store():
    def storable(value):
        if isinstance(value, dict):
            return all(isinstance(name, str) and storable(item) for name, item in value.items())
        return value is None or isinstance(value, (int, float, str, np.ndarray, torch.Tensor))

    assert storable(get_state())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_state_from_a_gpu_machine_loads_without_one():
    state = {**get_state(), "accelerator": {"type": "cuda", "state": torch.zeros(16, dtype=torch.uint8)}}
    expected = draws()
    set_state(state)
    assert draws() == expected


@pytest.mark.parametrize("key", [None, 9])
def test_a_forked_block_leaves_no_trace_even_when_it_raises(key):
    seed_all(1)
    expected = [draws(), draws()]
    seed_all(9)
    seeded = draws()
    seed_all(1)
    draws()
    with pytest.raises(KeyError), forked(key):
        inside = draws()
        raise KeyError
    assert inside == (expected[1] if key is None else seeded)
    assert draws() == expected[1]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_generator_is_saved_and_forked():
    torch.rand(1, device="cuda")
    state = get_state()
    expected = torch.rand(4, device="cuda")
    set_state(state)
    with forked(3):
        torch.rand(4, device="cuda")
    assert torch.equal(torch.rand(4, device="cuda"), expected)
