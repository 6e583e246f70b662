"""Compare two runs: their configs, metrics, checkpoints, code, versions and hardware."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyloop.analysis.differences import Parting, StateDifference, first_parting, tensor_differences
from steadyloop.analysis.listing import section
from steadyloop.config.snapshot import Difference, differences, is_allowed
from steadyloop.errors import CheckpointError, DamagedCheckpointError, FolderError
from steadyloop.folder.checkpoints import REST, CheckpointDirectory, SavedCheckpoint
from steadyloop.folder.lineage import Parent, shared_steps
from steadyloop.folder.links import require_regular
from steadyloop.folder.reading import RunView, read_run
from steadyloop.folder.record import read_record

_PATCH_BYTES = 8 * 1024 * 1024


@dataclass(frozen=True)
class Comparison:
    """How run B differs from run A. In each `Difference`, `old` is A's value and `new` is B's."""

    config: list[Difference]  # the settings that differ, the seed among them
    parting: Parting | None  # where the histories first differ
    steps: tuple[int | None, int | None]  # the two checkpoints' steps, which must agree for `state` to be compared
    state: list[StateDifference]
    code: list[Difference]
    versions: list[Difference]
    hardware: list[Difference]
    shared: int | None = None  # the steps that they have in common, if one is a fork of the other or of its kin
    parents: tuple[Parent | None, Parent | None] = (None, None)

    @property
    def equal(self) -> bool:
        """Whether the config, history and saved state are the same. Code, versions and hardware do not count."""
        return not (self.config or self.parting or self.state) and self.steps[0] == self.steps[1]

    @property
    def same_conditions(self) -> bool:
        """Whether the code, versions and hardware are the same."""
        return not (self.code or self.versions or self.hardware)


def diff_runs(
    a: str | os.PathLike[str], b: str | os.PathLike[str], which: str | int = "last", ignore: Sequence[str] = ()
) -> Comparison:
    """Compare two runs' configs, metrics, checkpoints, code, versions and hardware, and return what differs.

    Saved objects are compared by checksum. Only those that differ are loaded, which imports torch.

    Args:
        a: A run folder.
        b: The run folder to compare it with.
        which: The checkpoint to compare: "last", "best", a name given to `run.save`, or a step.
        ignore: Config keys that may differ, or patterns such as "opt.*".

    >>> [(change.key, change.old, change.new) for change in diff_runs("runs/a", "runs/b").config]
    [('lr', 0.1, 0.2)]
    """
    runs = read_run(a), read_run(b)
    config = differences(runs[0].config, runs[1].config)
    if (seed := Difference("seed", runs[0].seed, runs[1].seed)).old != seed.new and seed not in config:
        config.append(seed)
    one, other = (_checkpoint(run, which) for run in runs)
    ours, theirs = _conditions(runs[0], one), _conditions(runs[1], other)
    # A side that has no checkpoint has not recorded these.
    for key in ("thread count", "deterministic") if one is None or other is None else ():
        for conditions in (ours, theirs):
            conditions["hardware"].pop(key, None)
    return Comparison(
        config=[change for change in config if not is_allowed(change.key, ignore)],
        parting=first_parting(runs[0].folder, runs[1].folder),
        steps=(one.step if one else None, other.step if other else None),
        state=list(_state_differences(one, other)) if one and other and one.step == other.step else [],
        **{topic: differences(ours[topic], theirs[topic]) for topic in ours},
        shared=shared_steps(*(read_record(run.folder) for run in runs)),
        parents=(next(reversed(runs[0].lineage), None), next(reversed(runs[1].lineage), None)),
    )


def _checkpoint(run: RunView, which: str | int) -> SavedCheckpoint | None:
    def verified(saved: SavedCheckpoint) -> SavedCheckpoint:
        saved.files.verify()  # Equal manifests prove nothing about files that no longer match them.
        return saved

    try:
        return run.read(which, verified)
    except CheckpointError as error:
        none_yet = not any(saved.resumable for saved in CheckpointDirectory(run.folder).all())
        if which == "last" and none_yet and not isinstance(error, DamagedCheckpointError):
            return None
        raise


def _state_differences(a: SavedCheckpoint, b: SavedCheckpoint) -> Iterator[StateDifference]:
    for name in dict.fromkeys([*a.meta["objects"], *b.meta["objects"]]):
        if not (a.ranks_of(name) and b.ranks_of(name)):
            yield StateDifference(name, f"only in {'A' if a.ranks_of(name) else 'B'}")
        elif _digests(a, name) != _digests(b, name):
            try:
                yield from _object_differences(a, b, name)
            except DamagedCheckpointError:
                raise
            except CheckpointError as error:  # It holds a class of the user's, which is not imported here.
                yield StateDifference(name, f"the checksums differ, and it cannot be opened: {error}")
    a, b = (saved.ending() or saved for saved in (a, b))
    if a.resumable and b.resumable and a.files.digest(REST) != b.files.digest(REST):
        try:
            yield from tensor_differences(*({"run.state": x.read_rest()["state"]["values"]} for x in (a, b)))
        except DamagedCheckpointError:
            raise
        except CheckpointError as error:
            yield StateDifference("run.state", f"its part's checksums differ, and it cannot be opened: {error}")


def _digests(saved: SavedCheckpoint, name: str) -> dict[str, str]:
    return {part: saved.files.digest(part) for part in saved.ranks_of(name)}


def _object_differences(a: SavedCheckpoint, b: SavedCheckpoint, name: str) -> Iterator[StateDifference]:
    yield from tensor_differences({name: a.read(name)}, {name: b.read(name)})
    if a.meta["world_size"] == b.meta["world_size"]:
        for part in a.ranks_of(name):
            if part != name and part in b.files.parts and a.files.digest(part) != b.files.digest(part):
                found = tensor_differences({part: a.files.read(part)}, {part: b.files.read(part)})
                # Pieces of sharded tensors were compared as wholes above.
                yield from (x for x in found if not x.path.endswith(".@piece"))


def _conditions(run: RunView, saved: SavedCheckpoint | None) -> dict[str, dict[str, Any]]:
    """Each condition's value, or its values in turn if it changed from one start to another."""
    seen: dict[str, dict[str, list[Any]]] = {"code": {}, "versions": {}, "hardware": {}}
    for start in run.starts:
        found = {
            "code": {"commit": section(start, "git").get("commit"), "uncommitted": _patch(run.folder, start)},
            "versions": section(start, "versions"),
            "hardware": {
                **section(start, "machine"),
                "device": start.get("device"),
                "process count": start.get("world_size"),
            },
        }
        for topic, values in found.items():
            for key, value in values.items():
                if seen[topic].setdefault(key, [value])[-1] != value:
                    seen[topic][key].append(value)
    for key in ("thread count", "deterministic"):
        if saved is not None and key in (recorded := section(saved.meta, "conditions")):
            seen["hardware"][key] = [recorded[key]]
    return {
        topic: {key: turns[0] if len(turns) == 1 else ", then ".join(map(str, turns)) for key, turns in values.items()}
        for topic, values in seen.items()
    }


def _patch(folder: Path, start: dict[str, Any]) -> str | None:
    """A patch by its content, since equal patches may have different names."""
    name = start.get("patch")
    if not isinstance(name, str) or not re.fullmatch(r"code(-[0-9]{1,9})?\.patch", name):
        return None
    path = require_regular(folder / name)
    try:
        if not path.is_file():
            return f"{name}, which is missing"
        with path.open("rb") as file:
            return f"patch {hashlib.sha256(file.read(_PATCH_BYTES)).hexdigest()[:12]}"
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
