"""Derive keys from positions, and seed, save and restore the global random number generators."""

from __future__ import annotations

import hashlib
import operator
import random
import struct
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

from steadyloop import lazy_numpy
from steadyloop.errors import UsageError

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_MASK = (1 << 64) - 1


def derive(*parts: int | str | None) -> int:
    """Hash the parts into a 64-bit key that is the same on every machine and in every release.

    Types and boundaries count, so `(1, 23)`, `(12, 3)` and `("1", 23)` give unrelated keys.

    >>> derive(0, "epoch", 1) == derive(1, "epoch", 0)
    False
    """
    return int.from_bytes(_hashed(parts).digest(), "little")


def derive_each(key: int, numbers: range) -> list[int]:
    """`derive(key, number)` for each number, in a third of the time.

    >>> derive_each(7, range(2, 4)) == [derive(7, 2), derive(7, 3)]
    True
    """
    start, digests = _hashed((key,)), []
    for number in numbers:
        hashed = start.copy()
        hashed.update(b"i%d;" % number)
        digests.append(hashed.digest())
    return list(struct.unpack(f"<{len(digests)}Q", b"".join(digests)))


def _hashed(parts: tuple[int | str | None, ...]) -> hashlib.blake2b:
    encoded = []
    for part in parts:
        if part is None:
            encoded.append(b"n")
        elif isinstance(part, str):
            text = part.encode("utf-8", "surrogatepass")
            encoded.append(b"s%d:%b" % (len(text), text))
        else:
            try:
                encoded.append(b"i%d;" % operator.index(part))
            except TypeError:
                raise UsageError(
                    f"A key is made of integers, strings and None, but got {part!r}. Convert it with int() or str()."
                ) from None
    return hashlib.blake2b(b"".join(encoded), digest_size=8, key=b"steadyloop")


def seed_cpu(key: int) -> None:
    """Seed Python, NumPy and torch's CPU generator only, which is cheap enough to do for each sample.

    `key` is in `range(2**64)`. torch's CPU generator accepts all of it but uses the low 32 bits.
    """
    random.seed(key)
    # Python and NumPy expand seed words in the same way: without a word of its own, NumPy would
    # repeat Python's numbers.
    lazy_numpy.seed((key & 0xFFFFFFFF, key >> 32, 0x6E756D70))
    torch.default_generator.manual_seed(key)


def seed_accelerator(key: int) -> None:
    """Seed the current accelerator device, if it is initialised."""
    if kind := _active_accelerator():
        getattr(torch, kind).manual_seed(key)


def seed_all(key: int) -> None:
    """Seed Python, NumPy and torch on the CPU and on every accelerator, without initialising one."""
    key = operator.index(key) & _MASK
    torch.manual_seed(key)
    seed_cpu(key)


def get_state() -> dict[str, Any]:
    """The state of Python's, NumPy's and torch's generators, as plain values, arrays and tensors.

    The current accelerator device is included once it has been initialised.
    """
    version, words, gauss = random.getstate()
    state = {
        "python": {"version": version, "words": np.array(words, dtype=np.uint32), "gauss": gauss},
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if kind := _active_accelerator():
        state["accelerator"] = {"type": kind, "state": getattr(torch, kind).get_rng_state()}
    return state


def set_state(state: Mapping[str, Any]) -> None:
    """Put back what `get_state` returned. An accelerator that this machine lacks is skipped."""
    python = state["python"]
    random.setstate((python["version"], tuple(python["words"].tolist()), python["gauss"]))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"].cpu())
    if saved := state.get("accelerator"):
        module = getattr(torch, saved["type"], None)
        if module is not None and module.is_available():
            # Before initialisation torch only queues the call, and runs any queued seeding after it.
            if hasattr(module, "init"):
                module.init()
            module.set_rng_state(saved["state"].cpu())


def reset_rnn_dropout() -> None:
    """Make the next dropout in cuDNN's LSTM, GRU or RNN follow from the GPU's generator, which is left as it is.

    cuDNN keeps a state of its own that cannot be read, and that any seeding or restoring discards. So it is discarded
    at every batch: then neither a resume nor the number of loader workers changes what is drawn.
    """
    if torch.cuda.is_initialized():
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        generator.set_state(generator.get_state())


@contextmanager
def forked(key: int | None = None) -> Iterator[None]:
    """Run a block, seeded from `key` if given, and leave the generators as they were, also on an error.

    Of the accelerators, this covers the current device if it is initialised on entry.

    >>> before = torch.get_rng_state()
    >>> with forked(7):
    ...     noise = torch.rand(3)
    >>> torch.equal(before, torch.get_rng_state())
    True
    """
    with _forked(key, lazy_numpy.restored()):
        yield


def lent(key: int | None = None) -> AbstractContextManager[None]:
    """`forked` for reading data. It is cheaper, as is `seed_cpu` within it, until NumPy's generator is used.

    The block must seed before it draws.
    """
    return _forked(key, lazy_numpy.lent())


@contextmanager
def _forked(key: int | None, numpy: AbstractContextManager[None]) -> Iterator[None]:
    python, cpu = random.getstate(), torch.get_rng_state()
    kind = _active_accelerator()
    module = getattr(torch, kind) if kind else None
    if module:
        where = (module.current_device(),) if hasattr(module, "current_device") else ()
        device = module.get_rng_state(*where)
    try:
        with numpy:
            if key is not None:
                key = operator.index(key) & _MASK
                seed_cpu(key)
                seed_accelerator(key)
            yield
    finally:
        random.setstate(python)
        torch.set_rng_state(cpu)
        if module:
            module.set_rng_state(device, *where)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def divert(generator: Any, number: int) -> None:
    """Seed a generator from its own next draw and a number. Two that were alike stay so, and others stay apart."""
    if isinstance(generator, torch.Generator):
        drawn = torch.randint(1 << 62, (), generator=generator, device=generator.device)
        generator.manual_seed(derive("divert", int(drawn), number))
        return
    key = derive("divert", repr(float(generator.random())), number)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = generator.bit_generator.__class__(key).state
    else:
        generator.seed(key & 0xFFFFFFFF)


def _active_accelerator() -> str | None:
    if torch.cuda.is_initialized():
        return "cuda"
    if torch.xpu.is_initialized():
        return "xpu"
    return "mps" if torch.backends.mps.is_available() else None
