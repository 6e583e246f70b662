"""What a tracker must offer, and what it is told about a run."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from steadyloop.errors import FolderError
from steadyloop.folder.media import media_path

Row = Mapping[str, Any]
PLACE = ("step", "epoch", "time")
"""The names in a row that were not logged."""


@dataclass(frozen=True)
class RunInfo:
    """A run, as it starts or resumes."""

    id: str
    """The same after a resume, and new after `fresh=True`."""
    folder: Path
    directory: Path
    """A folder within the run's, for this tracker's own files."""
    config: dict[str, Any]
    seed: int
    starts: list[dict[str, Any]]
    """The command, versions, host and commit of each start, with the present one last."""
    step: int
    """The step that the run continues from. Whatever a tracker has of later steps is void."""
    rows: int
    """The length of the history at that point."""
    sent: int
    """How many of those rows this tracker's `log` has taken before."""
    warn: Callable[[str], None]

    @property
    def name(self) -> str:
        """The name of the run's folder."""
        return self.folder.name

    def path(self, media: Mapping[str, Any]) -> Path:
        """The file of a media value."""
        path = media_path(self.folder, dict(media))
        if not path.is_file():
            raise FolderError(f"{path} is missing.")
        return path


@runtime_checkable
class Tracker(Protocol):
    """Any object with these three methods. They are called on one thread, which is not the training thread.

    They must not draw from the global generators of `random`, NumPy or torch, since those belong to the run. A call
    of `start` or `log` that raises is repeated later with the same arguments.
    """

    def start(self, run: RunInfo, /) -> int | None:
        """Open or continue the run. `log` goes on after `run.sent` rows, or after as many as this returns."""

    def log(self, rows: Sequence[Row], /) -> None:
        """Take the next rows of the history, without changing them. Two rows can share a step."""

    def close(self, status: str, /) -> None:
        """End the run as "finished", "stopped" or "failed"."""


def numbers(row: Row) -> Iterator[tuple[str, float]]:
    return ((name, value) for name, value in row.items() if name not in PLACE and not isinstance(value, dict))


def media(row: Row) -> Iterator[tuple[str, dict[str, Any]]]:
    return ((name, value) for name, value in row.items() if isinstance(value, dict))


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """
    >>> flatten({"opt": {"lr": 0.1}, "sizes": [1, 2]})
    {'opt.lr': 0.1, 'sizes': [1, 2]}
    """
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) and value else {prefix + name: value}
    return flat


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def explain(error: BaseException) -> str:
    """An error's text, without the credentials of any URL in it."""
    return re.sub(r"(?<=://)[^/\s]*@", "***@", f"{type(error).__name__}: {error}"[:5000])[:500]


@contextlib.contextmanager
def skipping(run: RunInfo, name: str) -> Iterator[None]:
    """For a file that cannot be sent, which must not hold up the rows after it."""
    try:
        yield
    except Exception as error:
        run.warn(f"left out {name!r} ({explain(error)})")
