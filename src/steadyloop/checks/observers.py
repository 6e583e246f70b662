"""The internal interface through which verify, sweeps and the checks watch a run, and make requests of it."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from steadyloop.data.pieces import Deal
    from steadyloop.distributed.group import Group
    from steadyloop.state.registry import Registry


class Request(enum.Enum):
    """What an observer can ask for. Every rank must make the same request at the same step."""

    SAVE = enum.auto()  # Take a checkpoint after this step.
    END_LOOP = enum.auto()  # End the outermost loop after this step.
    FLUSH = enum.auto()  # Finish the pending checkpoint and write the rows, then call `flushed`.
    PRUNE = enum.auto()  # End the run at once, by raising `Pruned`.


class Pruned(BaseException):
    """An observer ended the run. Raised on all ranks, and not an Exception, so that the script lets it pass."""


class Position(Protocol):
    """The part of the run's cursor that an observer may read."""

    @property
    def step(self) -> int: ...
    @property
    def replaying(self) -> bool: ...
    @property
    def in_loop(self) -> bool: ...
    @property
    def in_steps(self) -> bool: ...
    @property
    def place(self) -> object: ...


@dataclass(frozen=True)
class ObservedRun:
    """What an observer may look at. It changes the run only through requests."""

    folder: Path
    seed: int
    device: torch.device
    group: Group
    position: Position
    tracked: Registry
    warn: Callable[[str], None]
    indices: Callable[[], list[Any] | None]  # of this rank's batch, within a step
    deal: Callable[[], Deal | None]  # that batch's pieces, if it has any


class Observer:
    """Override the events that you need. They come on every rank, on the training thread, in this order."""

    run: ObservedRun  # from `opened` on
    watches_steps = False  # Only then are the two step events sent, so that a step pays nothing for the others.

    def configured(self, watched: str | None, maximize: bool) -> None:
        """The run's arguments are known. An error here leaves the folder untouched."""

    def opened(self) -> None:
        """The script's `with` block is about to begin."""

    def before_loop(self) -> None:
        """The script has reached `epochs`, `batches` or `steps`."""

    def before_step(self, batch: Any) -> Request | None:
        """The script is about to get this batch, unless the step is skipped. It will end with `position.step + 1`."""
        return None

    def watched_value(self, index: int, value: float) -> Request | None:
        """The name given to `maximize` or `minimize` was logged. A resume repeats the values since its checkpoint."""
        return None

    def after_step(self, loop: tuple[int, ...]) -> Request | None:
        """The script has come back for the next batch. `position.step` does not count this step yet."""
        return None

    def flushed(self) -> None:
        """This observer's `Request.FLUSH` has been carried out."""

    def after_stage(self, stage: int, skipped: bool) -> None:
        """An outermost loop has ended, or was skipped on the way to a checkpoint."""

    def finished(self) -> None:
        """The script has ended, and its last checkpoint is on the disk."""

    def close(self) -> None:
        """The run is over, however it ended."""


# A sweep's `train(params, folder)` builds its own Run, on any thread, so the folder is all that the two share.
_attached: dict[Path, Observer] = {}


@contextlib.contextmanager
def observing(folder: Path, observer: Observer) -> Iterator[None]:
    """Attach an observer to any run that this process opens on a folder within the block. All ranks must do so."""
    key = Path(folder).resolve()
    _attached[key] = observer
    try:
        yield
    finally:
        del _attached[key]


def attached_to(folder: Path) -> list[Observer]:
    return [_attached[key]] if (key := folder.resolve()) in _attached else []
