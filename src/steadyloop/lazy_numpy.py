"""Put off seeding, saving and restoring NumPy's global generator until something uses it.

Those three cost more than reading a cheap sample, and most datasets never draw from NumPy. Every function of
`numpy.random` either takes the bit generator's lock or asks it for an attribute. So while it is lent, a stand-in with
the same state has its place, and either of the two first does what was put off. No code runs twice, and none can see a
state that seeding at once would not have given.
"""

from __future__ import annotations

import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.random import MT19937, RandomState
from numpy.random.mtrand import get_bit_generator, set_bit_generator

Words = tuple[int, ...]

_seeder = RandomState(0)


def seed(words: Words) -> None:
    """`numpy.random.seed`, which waits for the first use inside `lent`."""
    current: Any = get_bit_generator()
    if type(current) is _StandIn:
        loan = _own(current, "loan")
        if loan.waiting:
            loan.words = words
            return
        set_bit_generator(loan.real)
    np.random.seed(words)


def lent() -> AbstractContextManager[None]:
    """Like `restored`, but nearly free for a block that only seeds the generator."""
    is_main = threading.current_thread() is threading.main_thread()  # So there is one loan at a time.
    return _lazily_restored() if is_main and _is_unshared() and _stand_in_works() else restored()


@contextmanager
def restored() -> Iterator[None]:
    """Leave the generator as it was, also on an error."""
    state = _quick_to_set(np.random.get_state(legacy=False))
    kind = get_bit_generator().__class__
    try:
        yield
    finally:
        if get_bit_generator().__class__ is not kind:
            set_bit_generator(kind())
        np.random.set_state(state)


@contextmanager
def _lazily_restored() -> Iterator[None]:
    loan = _Loan(get_bit_generator())
    stand_in: Any = _StandIn(loan=loan)
    shared: Any = np.random.mtrand._rand
    normal: Any = {}
    try:
        # `set_bit_generator` drops the spare normal variate. Only `get_state` tells it, and takes long over the words.
        shared._bit_generator = stand_in
        normal = np.random.get_state(legacy=False)
        set_bit_generator(stand_in)
        loan.installer = None
        yield
    finally:
        current: Any = get_bit_generator()
        saved = loan.end(must_save=normal.get("has_gauss") or (current is not stand_in and current is not loan.real))
        if current is stand_in or not isinstance(current, MT19937):
            set_bit_generator(loan.real)
        if saved is not None:
            np.random.set_state(normal | saved)


class _Latch:
    """A lock whose methods can be swapped, so that only the first draw runs any Python."""

    __slots__ = ("__enter__", "__exit__")
    __enter__: Any
    __exit__: Any


class _Loan:
    """What is owed to the real bit generator. While `waiting`, it still has the state from before the loan."""

    def __init__(self, real: Any) -> None:
        self.real, self.waiting = real, True
        self.words: Words | None = None
        self.installer: int | None = threading.get_ident()
        self.latch = _Latch()
        self.latch.__enter__, self.latch.__exit__ = self._acquire, real.lock.__exit__
        self._saved: dict[str, Any] | None = None
        self._turn = threading.RLock()  # A dataset may draw on several threads.

    def catch_up(self) -> None:
        with self._turn:
            if self.waiting:
                self._saved = self._saved or _quick_to_set(self.real.state)
                if self.words is not None:  # Without the real lock, which a thread that waits for its turn may hold.
                    _seeder.seed(self.words)
                    self.real.state = _quick_to_set(_seeder.get_state(legacy=False))
                self.latch.__enter__, self.waiting = self.real.lock.__enter__, False

    def end(self, must_save: bool) -> dict[str, Any] | None:
        """The state to put back, if any. A stand-in that somebody has kept is only an alias from here on."""
        with self._turn:
            self.words = self.installer = None
            if must_save:
                self.catch_up()
            self.latch.__enter__, self.waiting = self.real.lock.__enter__, False
        return self._saved

    def _acquire(self) -> Any:
        if self.installer != threading.get_ident():
            self.catch_up()
        return self.real.lock.__enter__()


class _StandIn:
    """Passes every attribute on to the real bit generator, even `__class__`, once that has caught up."""

    def __new__(cls, *seed: Any, loan: _Loan | None = None, **options: Any) -> Any:
        if loan is None:  # Somebody has taken it for the bit generator's type.
            return MT19937(*seed, **options)
        object.__setattr__(made := object.__new__(cls), "loan", loan)
        return made

    def __getattribute__(self, name: str) -> Any:
        loan = _own(self, "loan")
        if loan.installer != threading.get_ident():
            loan.catch_up()
        elif name == "lock":
            return loan.latch
        elif name == "state":
            return {"bit_generator": "MT19937"}
        return getattr(loan.real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        loan = _own(self, "loan")
        loan.catch_up()
        setattr(loan.real, name, value)


_own = object.__getattribute__


def _is_unshared() -> bool:
    """Whoever else holds the bit generator, as SciPy's samplers do, would draw from it past a stand-in.

    So would compiled code that has its `capsule`, or its `ctypes` or `cffi` tuple, which it keeps once made.
    """
    return (
        type(get_bit_generator()) is MT19937
        and sys.getrefcount(get_bit_generator()) == sys.getrefcount(get_bit_generator().capsule) == 2
        and not any(isinstance(part, tuple) for part in gc.get_referents(get_bit_generator()))
    )


@functools.cache
def _stand_in_works() -> bool:
    """NumPy does not promise how it uses a bit generator, and a change in that must cost time, never bits."""

    def results(keeping: Callable[[], AbstractContextManager[None]]) -> list[Any]:
        found: list[Any] = []
        np.random.seed(0)
        for use in (np.random.randn, np.random.get_state, lambda: np.random.seed(3)):
            with keeping():
                seed((1, 2))
                use()
                found.append(np.random.randn())
            found.append(np.random.randn())
        return found

    with restored():
        try:
            return results(_lazily_restored) == results(restored)
        except (AttributeError, KeyError, TypeError, ValueError):
            return False


def _quick_to_set(state: Any) -> Any:
    """NumPy reads the words back one by one, which is many times faster from a list."""
    if state["bit_generator"] == "MT19937":
        state["state"]["key"] = state["state"]["key"].tolist()
    return state
