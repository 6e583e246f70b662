"""Where a run came from: the forks, rewinds and copies by hand that run.json lists under "lineage"."""

from __future__ import annotations

import contextlib
import glob
import itertools
import math
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

from steadyloop.errors import FolderError
from steadyloop.folder.record import identity_of, read_record

How = Literal["fork", "rewind", "copy"]
_VERBS = {"fork": "forked from {} at", "rewind": "rewound from {} to", "copy": "copied from {} at"}


@dataclass(frozen=True)
class Parent:
    """The run whose history this one shares up to `step`. `folder` is where that lay then."""

    how: How
    id: str
    folder: str
    step: int

    def __str__(self) -> str:
        return f"{_VERBS[self.how].format(self.folder)} step {self.step}"

    @property
    def brief(self) -> str:
        """For a table's cell."""
        return f"{PurePath(self.folder).name} at {self.step}"


def parents_of(record: Mapping[str, Any] | None) -> list[Parent]:
    """The oldest first."""
    return [Parent(x["how"], x["id"], x["folder"], x["step"]) for x in (record or {}).get("lineage", ())]


def shared_steps(one: Mapping[str, Any], other: Mapping[str, Any]) -> int | None:
    """How many steps two runs have in common by descent. None if they are not kin, or are one run."""

    def reach(record: Mapping[str, Any]) -> dict[str, float]:
        found, until = {identity_of(record): math.inf}, math.inf
        for parent in reversed(parents_of(record)):
            found[parent.id] = until = min(until, parent.step)
        return found

    ours, theirs = reach(one), reach(other)
    shared = max((min(ours[key], theirs[key]) for key in ours.keys() & theirs.keys()), default=math.inf)
    return None if shared == math.inf else int(shared)


def has_started(record: Mapping[str, Any]) -> bool:
    """False for a fork whose starts are all its parent's."""
    return any("inherited" not in start for start in record["starts"]) or not record.get("lineage")


def forked_from(record: Mapping[str, Any]) -> set[str]:
    """The ids of the runs that go on beside this one. Those that it was only rewound from are replaced by it."""
    parents = parents_of(record)
    count = max((number for number, parent in enumerate(parents, 1) if parent.how != "rewind"), default=0)
    return {parent.id for parent in parents[:count]}


def rewound_from(record: Mapping[str, Any]) -> set[str]:
    return {parent.id for parent in parents_of(record) if parent.how == "rewind"} - forked_from(record)


def descendant(record: Mapping[str, Any], parent: Parent) -> dict[str, Any]:
    """The record with an id of its own. Each start is marked with the folder that its command names."""
    named = record.get("folder", parent.folder)
    return {
        **record,
        "id": uuid.uuid4().hex,
        "lineage": [*record.get("lineage", ()), asdict(parent)],
        "starts": [{**start, "inherited": start.get("inherited", named)} for start in record["starts"]],
    }


def original_of(folder: Path, record: Mapping[str, Any]) -> Path | None:
    """The run that this folder is a copy of. One that was only moved has left no run with its id behind."""
    places = [record["folder"]] if "folder" in record else []
    for start in record["starts"][-1:] if not places else ():  # Before the folder was recorded, a flag may name it.
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            places = [Path(start["cwd"], word.rpartition("=")[2]) for word in start["command"][1:]]
    asides = (x for place in map(Path, places[:1]) for x in place.parent.glob(f"{glob.escape(place.name)}.old-*"))
    for place in itertools.chain(
        map(Path, places), asides if "folder" in record and places[0] != str(folder.resolve()) else ()
    ):
        if id_at(place) == identity_of(record) and not place.samefile(folder):
            return place
    return None


def id_at(folder: Path) -> str | None:
    """That of the run in a folder, if there is one."""
    with contextlib.suppress(FolderError, ValueError):
        return identity_of(read_record(folder))
    return None
