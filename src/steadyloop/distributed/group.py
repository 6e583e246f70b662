"""The processes of a job, and one exchange of Python values among them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from steadyloop.errors import SteadyloopError

T = TypeVar("T")


class Group:
    """The group of one process, and the interface of a larger one."""

    rank = 0
    world_size = 1

    def exchange(self, value: T, purpose: str) -> list[T]:
        """Every rank's value, by rank. All ranks must call this with the same `purpose`."""
        return [value]

    def broadcast(self, value: T, purpose: str, source: int = 0) -> T:
        """One rank's value, for values too large to exchange."""
        return value

    def unanimous(self, step: int) -> bool:
        """Whether every rank asks this after this step. Unlike `exchange`, any rank may call it alone."""
        return True

    def attempt(self, action: Callable[[], T], purpose: str) -> list[T]:
        """Every rank's result of `action`. If it raises one of our errors on any rank, all ranks raise that."""
        outcome: tuple[Any, SteadyloopError | None]
        try:
            outcome = (action(), None)
        except SteadyloopError as error:
            outcome = (None, error)
        outcomes = self.exchange(outcome, purpose)
        for _, failure in [outcome, *outcomes]:
            if failure is not None:
                raise failure
        return [cast(T, result) for result, _ in outcomes]

    def from_main(self, action: Callable[[], T], purpose: str) -> T:
        """The result of `action`, which runs on rank 0 alone."""
        return cast(T, self.attempt(lambda: action() if self.rank == 0 else None, purpose)[0])
