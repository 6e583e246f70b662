"""The arguments of a `Run`, checked once and frozen."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch

from steadyloop.checks.stalls import StallLimits
from steadyloop.config.durations import parse_duration
from steadyloop.config.references import unresolved_spellings
from steadyloop.distributed.group import Group
from steadyloop.errors import UsageError, whole_number
from steadyloop.folder import record
from steadyloop.folder.forking import ForkFrom
from steadyloop.folder.rotation import Keep
from steadyloop.folder.skips import Skips


@dataclass(frozen=True)
class SaveInterval:
    """`save_every`, in steps or in seconds, and `keep_every`. With none, only the ends of loops are saved."""

    steps: int | None = None
    seconds: float = math.inf
    kept: int | None = None
    once: int | None = None  # a single step, at which a replay wants a checkpoint

    @classmethod
    def parse(cls, every: int | str | timedelta | None, keep_every: int | None = None) -> SaveInterval:
        kept = None if keep_every is None else whole_number("keep_every", keep_every, 1)
        if isinstance(every, (str, timedelta)):
            return cls(seconds=parse_duration(every), kept=kept)
        name = "save_every, unless it is a duration such as '5min',"
        return cls(None if every is None else whole_number(name, every, 1), kept=kept)

    def keeps(self, step: int) -> bool:
        return step == self.once or (self.kept is not None and step > 0 and step % self.kept == 0)


@dataclass(frozen=True)
class Watched:
    """The logged name whose best value is kept, from `maximize`, `minimize` and `patience`."""

    name: str | None = None
    maximize: bool = False
    patience: int | None = None

    @classmethod
    def parse(cls, maximize: str | None, minimize: str | None, patience: int | None) -> Watched:
        if maximize is not None and minimize is not None:
            raise UsageError(f"Pass maximize={maximize!r} or minimize={minimize!r}, not both.")
        name = minimize if maximize is None else maximize
        if name is not None and not (isinstance(name, str) and name):
            raise UsageError(f"maximize and minimize take a logged name such as 'val/acc', not {name!r}.")
        if patience is not None and name is None:
            raise UsageError("patience needs a value to watch: also pass maximize='val/acc' or minimize=...")
        return cls(name, maximize is not None, None if patience is None else whole_number("patience", patience, 1))


@dataclass(frozen=True)
class RunOptions:
    """See `Run` for the meaning of each."""

    folder: Path
    config: dict[str, Any]
    seed: int
    keep: Keep
    save_every: SaveInterval
    watched: Watched
    allow_nonfinite: int
    allow_change: Sequence[str]
    fresh: bool
    deterministic: bool | Literal["warn"]
    trackers: Sequence[Any]
    mirror: str | None
    device: torch.device | str | int | None
    require_exact: bool = False
    time_limit: float = math.inf
    stalls: StallLimits = field(default_factory=StallLimits)
    requeue: bool = True
    tensor_parallel: int = 1
    skips: Skips = field(default_factory=Skips)
    fork_from: ForkFrom | None = None
    reseed: bool = True
    pauses: bool = True  # A replay goes on where the original paused.
    stands_in_for: Path | None = None  # the run that a scratch folder begins as

    def in_scratch(self, folder: Path) -> RunOptions:
        """The options for a scratch folder, without whatever reaches outside it or depends on the clock."""
        off: dict[str, Any] = {"fresh": False, "trackers": (), "mirror": None, "requeue": False}
        off |= {"time_limit": math.inf, "stalls": StallLimits(), "require_exact": False}
        return replace(self, folder=folder, save_every=SaveInterval(), **off)

    def agreed(self, group: Group, restarted: bool) -> RunOptions:
        """The options that all ranks use. Rank 0's folder and config count: another's may hold a time stamp."""
        # An automatic restart repeats the command, and must not discard what the first attempt did.
        restarted = any(group.exchange(restarted, "the start"))
        own: dict[str, Any] = {
            "seed": self.seed,
            "save_every": self.save_every.steps,
            "the watched name": self.watched.name,
        }
        own |= {"keep_every": self.save_every.kept, "skip_steps": str(self.skips), "reseed": self.reseed}
        for rank, theirs in enumerate(everyone := group.exchange(own, "the start")):
            if differing := [name for name in own if theirs[name] != everyone[0][name]]:
                raise UsageError(
                    f"{differing[0]} is {everyone[0][differing[0]]!r} on rank 0 and {theirs[differing[0]]!r} on rank "
                    f"{rank}. Give Run the same arguments on all ranks; inside its loops each rank draws differently."
                )
        folder, config = group.broadcast((self.folder, self.config), "the start")
        return replace(self, folder=folder, config=config, fresh=self.fresh and not restarted)


def run_folder(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, (str, os.PathLike)):
        raise UsageError(f"folder is {folder!r}. Pass a path such as 'runs/first'.")
    for earlier in unresolved_spellings(os.fspath(folder)):
        if Path(earlier, record.NAME).exists() and not Path(folder, record.NAME).exists():
            warnings.warn(
                f"Using {earlier}, which a run made before its config's references were resolved.", stacklevel=3
            )
            return Path(earlier).absolute()
    return Path(folder).expanduser().absolute()  # The script may change its directory.
