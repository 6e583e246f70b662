"""Let a sweep follow the watched value of the run that a trial opens, with nothing for the trial's code to pass on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol


class Listener(Protocol):
    def opened(self, name: str | None, maximize: bool) -> None:
        """The run has started, and watches this name."""

    def report(self, index: int, value: float) -> bool:
        """Take the `index`-th watched value, on rank 0, and say whether to end the run.

        After a resume, the values since the checkpoint come again.
        """


class Dismissed(BaseException):
    """The listener ended the run. Raised on all ranks, and not an Exception, so that the script lets it pass."""


_listeners: dict[Path, Listener] = {}


@contextlib.contextmanager
def listening(folder: Path, listener: Listener) -> Iterator[None]:
    """Attach to any run that this process opens on a folder. All ranks must do so."""
    key = Path(folder).resolve()
    _listeners[key] = listener
    try:
        yield
    finally:
        del _listeners[key]


def listener_of(folder: Path) -> Listener | None:
    return _listeners.get(folder.resolve())
