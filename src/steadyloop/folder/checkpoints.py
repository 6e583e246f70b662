"""Name, list and choose the checkpoints of a run folder."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadyloop.checkpoint.reading import Checkpoint, damage
from steadyloop.checkpoint.schema import Each, check
from steadyloop.checkpoint.store import discard, sweep
from steadyloop.errors import CheckpointError, DamagedCheckpointError
from steadyloop.folder import metadata

if TYPE_CHECKING:
    from steadyloop.checkpoint.shards import Layout

NAME = "checkpoints"
# When the script changes nothing after its last loop, its end is recorded inside that loop's checkpoint,
# under this name, and the weights are not written twice.
ENDING = "ending"
FINGERPRINTS = "fingerprints.jsonl"  # in the run folder: of the steps after the last checkpoints
REST = "@run"  # the part with what a resume needs besides the tracked objects
STAGES_KEPT = 4
FOLDER_PATTERN = r"([0-9]{6,18})-step-[0-9]{1,18}(-best)?"
_FOLDER = re.compile(rf"{FOLDER_PATTERN}(\.damaged)?")


def part_name(name: str, rank: int) -> str:
    """The part of a checkpoint that holds one rank's state of an object."""
    return f"{name}@{rank}" if rank else name


def step_in_name(name: str) -> int:
    return int(name.partition(".")[0].split("-")[2])


@dataclass(frozen=True)
class SavedCheckpoint:
    """One checkpoint of a run."""

    path: Path
    serial: int
    step: int
    epoch: int
    names: tuple[str, ...]  # given to `run.save`
    best: bool  # taken because the watched value improved
    resumable: bool  # taken at a place that a script can return to
    files: Checkpoint = field(repr=False, compare=False)

    @classmethod
    def open(cls, path: Path) -> SavedCheckpoint:
        files = Checkpoint.open(path)
        meta = files.meta
        with _expecting(path, "a checkpoint of a run"):
            metadata.check_meta(meta)
        numbers = meta["serial"], meta["step"], meta["epoch"]
        return cls(path, *numbers, tuple(meta["names"]), meta["best"], "place" in meta, files)

    @property
    def meta(self) -> dict[str, Any]:
        return self.files.meta

    def read(
        self, name: str, rank: int = 0, layout: Layout = lambda path: None, devices: bool = False, whole: bool = True
    ) -> Any:
        """A rank's state of one object, or rank 0's if it has none of its own. Sharded tensors follow `layout`.

        `whole` adds the other ranks' entries to the state of a ZeRO optimizer.
        """
        # Listing checkpoints needs no torch.
        from steadyloop.checkpoint.optimizers import PARTIAL
        from steadyloop.checkpoint.shards import MalformedPiecesError, from_pieces

        saved = self.ranks_of(name)
        own = part_name(name, rank) if part_name(name, rank) in saved else name
        others = (self.files.read(part) for part in saved if part != own)
        state = self.files.read(own, devices=devices)
        if isinstance(state, dict) and state.pop(PARTIAL, False) and whole:
            with _expecting(self.path, f"an optimizer's state, in {name!r}"):
                shares = [state, *others]
                check(shares, [{"state": Each(int, dict)}], "it")
            state["state"] = dict(sorted({n: x for share in shares for n, x in share["state"].items()}.items()))
        try:
            return from_pieces(state, others, layout, sum(map(self.files.size_of, saved)))
        except MalformedPiecesError as error:
            raise damage(self.path, f"in {name!r}, {error}") from None

    def read_rest(self, rank: int = 0, devices: bool = False) -> dict[str, Any]:
        """What a resume needs besides the objects. Only a `resumable` checkpoint has it."""
        rest: dict[str, Any] = self.read(REST, rank, devices=devices)
        with _expecting(self.path, f"as a run leaves it, in its part {REST!r}"):
            metadata.check_rest(rest, self.meta)
        return rest

    def ending(self) -> SavedCheckpoint | None:
        """The end of the script, if that is recorded within this checkpoint."""
        if not os.path.lexists(path := self.path / ENDING):
            return None
        ending = _open_in_place(path)
        if not ending.resumable:
            raise damage(path, "it has no place")
        return ending

    def ranks_of(self, name: str) -> list[str]:
        """The parts that hold an object."""
        return [part for part in self.files.parts if part == name or part.rpartition("@")[0] == name]

    @property
    def ends_stage(self) -> int | None:
        """The outermost loop at whose end it was taken."""
        place = self.meta.get("place")
        return int(place["stage"]) if place and place["after"] == "loop" else None


@contextmanager
def _expecting(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise damage(path, f"it is not {what} ({error})") from None


def _open_in_place(path: Path) -> SavedCheckpoint:
    """Open what a run folder holds, as opposed to what the user has named."""
    if path.is_symlink():
        raise damage(path, "it is a link")
    return SavedCheckpoint.open(path)


class CheckpointDirectory:
    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / NAME

    def path_for(self, serial: int, step: int, best: bool) -> Path:
        return self.path / f"{serial:06d}-step-{step}{'-best' if best else ''}"

    def _folders(self) -> list[tuple[int, Path]]:
        try:
            paths = list(self.path.iterdir())
        except FileNotFoundError:
            return []
        except OSError as error:
            raise CheckpointError(f"Cannot list {self.path}: {error.strerror}. Check its permissions.") from error
        return sorted((int(match[1]), path) for path in paths if (match := _FOLDER.fullmatch(path.name)))

    def steps(self) -> set[int]:
        """Those of all but the best checkpoints, by their names alone."""
        return {step_in_name(path.name) for _, path in self._folders() if path.name[-1].isdecimal()}

    def next_serial(self) -> int:
        return max((serial for serial, _ in self._folders()), default=0) + 1

    def newest_first(self, on_damage: Callable[[Path, Exception], None]) -> Iterator[SavedCheckpoint]:
        """The checkpoints whose manifest can be read. Their other files are not checked."""
        for _, path in reversed(self._folders()):
            if path.suffix != ".damaged":
                try:
                    yield _open_in_place(path)
                except DamagedCheckpointError as error:
                    on_damage(path, error)

    def all(self) -> list[SavedCheckpoint]:
        """Oldest first."""
        return list(self.newest_first(lambda path, error: None))[::-1]

    def choose(self) -> tuple[SavedCheckpoint | None, dict[Path, str]]:
        """The newest whole checkpoint to resume from, and the damaged ones passed over, with the reasons."""
        damaged: dict[Path, str] = {}

        def pass_over(path: Path, error: Exception) -> None:
            if not path.name.endswith("-best"):
                damaged[path] = str(error)

        for saved in self.newest_first(pass_over):
            if saved.resumable:
                try:
                    saved.files.verify()
                except DamagedCheckpointError as error:
                    pass_over(saved.path, error)
                else:
                    return saved, damaged
        if damaged:
            raise DamagedCheckpointError(
                f"Every checkpoint in {self.path} is damaged, and the run will not start afresh by itself. "
                "Restore one from a copy, or pass fresh=True to move this run aside.\n"
                + "\n".join(f"  {reason}" for reason in damaged.values())
            )
        return None, damaged

    def stage_ends(self, up_to: int) -> dict[int, Path]:
        """The checkpoint at the end of each outermost loop, among the serial numbers up to `up_to`."""
        earlier = [saved for saved in self.all() if saved.serial <= up_to]
        return {saved.ends_stage: saved.path for saved in earlier if saved.ends_stage is not None}

    def cut_back(self, serial: int, damaged: Sequence[Path]) -> None:
        """Forget what came after a checkpoint. Damaged and named checkpoints stay on the disk."""
        self.path.mkdir(exist_ok=True)
        sweep(self.path)
        for path in damaged:
            path.rename(path.with_name(path.name + ".damaged"))
        for saved in reversed(self.all()):
            if saved.serial > serial and not saved.names:
                discard(saved.path)
            elif saved.serial == serial:
                discard(saved.path / ENDING)
