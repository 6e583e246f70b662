"""Tell settings from seeds and from mere labels, and sort the runs into groups."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from steadyloop.analysis.tables.entries import Entry
from steadyloop.analysis.tables.formats import spell
from steadyloop.analysis.tables.result import Exclusion
from steadyloop.config.snapshot import is_allowed
from steadyloop.errors import UsageError
from steadyloop.folder import skips
from steadyloop.trackers.protocol import flatten

RUN_SEED = "Run(seed=)"  # a setting of its own where the config has another "seed"
CHANGED = "steadyloop/changed"  # the changes of the config while the run trained
_OWN_NAME = re.compile(r"((run|exp|experiment|job|wandb)[._-]?)?(name|id)", re.IGNORECASE)
_PURPOSE = r"(out|output|log|logging|save|work|run|exp|experiment|result|checkpoint|ckpt)s?"
_OUTPUT = re.compile(rf"(.*[._-])?(out|output|{_PURPOSE}[._-]?(dir|folder))|dir|folder", re.IGNORECASE)


def canonical(value: Any) -> Any:
    """A key that is equal for 1 and 1.0, but not for True or "1", and that sorts."""
    if isinstance(value, dict):
        return 4, tuple(sorted((name, canonical(item)) for name, item in value.items()))
    if isinstance(value, list | tuple):
        return 3, tuple(map(canonical, value))
    if isinstance(value, str):
        return 2, value
    return (-1, 0) if value is None else (0 if isinstance(value, bool) else 1, value)


def key_of(settings: Mapping[str, Any], names: Iterable[str]) -> tuple[Any, ...]:
    return tuple(canonical(settings[name]) if name in settings else (-2, 0) for name in names)


def varying(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for own in settings for name in own)
    return [name for name in names if len({key_of(own, [name]) for own in settings}) > 1]


def describe(settings: Mapping[str, Any], names: Iterable[str]) -> str:
    return " ".join(f"{name}={spell(settings[name]) if name in settings else '-'}" for name in names)


def split_settings(entries: Sequence[Entry], over: Sequence[str], ignore: Sequence[str], notes: list[str]) -> None:
    """Give each run its `settings`, which decide its group, and its `repeat`, which tells it apart within that."""
    flats = [{"seed": x.record["seed"]} | flatten(x.record["config"]) for x in entries]
    if any(flat["seed"] != x.record["seed"] for flat, x in zip(flats, entries, strict=True)):
        flats = [flat | {RUN_SEED: x.record["seed"]} for flat, x in zip(flats, entries, strict=True)]
    names, differing = list(dict.fromkeys(name for flat in flats for name in flat)), varying(flats)
    for flag, patterns in (("over", over), ("ignore", ignore)):
        for pattern in patterns:
            if not any(is_allowed(name, [pattern]) for name in (*names, CHANGED)):
                raise UsageError(f"No run has the setting {pattern!r}. Give --{flag} one of {differing or names}.")

    def named(patterns: Sequence[str]) -> list[str]:
        return [name for name in names if is_allowed("seed" if name == RUN_SEED else name, patterns)]

    repeats, dropped = named(over), named(ignore)
    nested = [name for name in differing if name.endswith(".seed") and name not in (*repeats, *dropped)]
    if "seed" in over and len(nested) == 1 and not set(repeats) & set(differing):
        notes.append(f"{nested[0]} is taken for the seed, since no other seed varies.")
        repeats += nested
    for name in [name for name in differing if name not in (*repeats, *dropped)]:
        having = [(flat, x) for flat, x in zip(flats, entries, strict=True) if name in flat]
        if all(_names_folder(name, flat[name], x) for flat, x in having) and _is_label(flats, name, repeats):
            notes.append(f"{name} is not taken for a setting, since it names each run's own folder.")
            dropped.append(name)
        elif re.search(r"(?<![a-z])seed\b", name, re.IGNORECASE) and _one_to_one(flats, [name], repeats):
            notes.append(f"{name} is not taken for a setting, since it goes with {' and '.join(over)}.")
            dropped.append(name)
    skipped = {*repeats, *dropped}
    for entry, flat in zip(entries, flats, strict=True):
        entry.settings = {name: value for name, value in flat.items() if name not in skipped}
        entry.repeat = {name: flat[name] for name in repeats if name in flat}
        changes = [x for x in _changes(entry) if not is_allowed(x[1].partition(": ")[0], [*skipped, *over, *ignore])]
        spelled = "; ".join(f"{text} at step {step}" for step, text in changes)
        if changes and not is_allowed(CHANGED, [*over, *ignore]):
            entry.settings[CHANGED], entry.changes = spelled, changes
        elif changes:
            notes.append(f"{entry.folder} counts under its final settings, despite {spelled}.")


def _names_folder(name: str, value: Any, entry: Entry) -> bool:
    """Whether a setting is the run's folder, a path within it, or its name."""
    if not isinstance(value, str) or not (parts := PurePath(value).parts):
        return False
    folders = [entry.real, entry.folder, Path(entry.record.get("folder", entry.real))]
    # In runs/google/vit, model="google/vit" is a setting all the same.
    if (_OWN_NAME.fullmatch(name) or _OUTPUT.fullmatch(name)) and any(x.parts[-len(parts) :] == parts for x in folders):
        return True
    places = [Path(os.path.normpath(Path(str(start.get("cwd")), value))) for start in entry.record["starts"][-1:]]
    return len(parts) > 1 and any(place.is_relative_to(x) for place in places for x in folders)


def _is_label(flats: Sequence[Mapping[str, Any]], name: str, repeats: Sequence[str]) -> bool:
    """A name that two seeds share, as in runs/0/resnet and runs/1/resnet, may be all that says what was trained."""
    pairs = {(key_of(flat, [name]), key_of(flat, repeats)) for flat in flats if name in flat}
    has_seeds = len({key_of(flat, repeats) for flat in flats}) > 1
    return len(pairs) == len({value for value, _ in pairs}) and (has_seeds or not _OWN_NAME.fullmatch(name))


def _one_to_one(flats: Sequence[Mapping[str, Any]], ours: Sequence[str], theirs: Sequence[str]) -> bool:
    pairs = {(key_of(flat, ours), key_of(flat, theirs)) for flat in flats}
    return len(pairs) == len({one for one, _ in pairs}) == len({other for _, other in pairs})


def _changes(entry: Entry) -> Iterator[tuple[int, str]]:
    """Those of the config that shaped the result: not at step 0, and not of a start whose steps were taken again."""
    starts = [start for start in entry.record["starts"] if type(start.get("step")) is int and not start.get("undone")]
    for index, start in enumerate(starts):
        if isinstance(changes := start.get("changes"), list) and changes:
            until = min((later["step"] for later in starts[index + 1 :]), default=math.inf)
            if 0 < start["step"] < until:
                yield from ((start["step"], str(x)) for x in changes if not str(x).startswith(f"{skips.NAME}:"))


def precedence(entry: Entry) -> tuple[float, bool]:
    """Of duplicates, the least counts: the one that ended last, and an original before its copy."""
    return -entry.ended, entry.record.get("folder") != str(entry.real)


def group(entries: Sequence[Entry], excluded: list[Exclusion]) -> tuple[list[str], list[list[Entry]]]:
    """The settings that differ, and the groups in the order of those."""
    names, repeats = varying([x.settings for x in entries]), varying([x.repeat for x in entries])
    groups: dict[Any, dict[Any, Entry]] = {}
    for entry in sorted(entries, key=precedence):
        kept = groups.setdefault(key_of(entry.settings, names), {}).setdefault(key_of(entry.repeat, repeats), entry)
        if kept is not entry:
            same = " and ".join(["settings", *(name for name in entry.repeat if name != RUN_SEED)])
            results = "" if str(entry.values) == str(kept.values) else ", but other results"
            excluded.append(Exclusion(entry.folder, f"duplicate of {kept.folder}: the same {same}{results}"))
    return names, [[runs[key] for key in sorted(runs)] for _, runs in sorted(groups.items())]


def find_baseline(baseline: Any, groups: Sequence[Sequence[Entry]], names: Sequence[str]) -> int:
    """The index of the one group that has these settings, or this run."""
    if isinstance(baseline, Mapping):
        wanted = flatten(baseline)
        found = [runs for runs in groups if all(_has(runs[0].settings, *pair) for pair in wanted.items())]
    else:
        real = Path(baseline).expanduser().resolve()
        found = [runs for runs in groups if any(x.real.is_relative_to(real) for x in runs)]
    if len(found) != 1:
        choices = "; ".join(describe(runs[0].settings, names) or "all runs" for runs in (found or groups)[:10])
        raise UsageError(
            f"The baseline {baseline} fits {len(found)} groups. Give the settings of just one, or the folder of one "
            f"of its runs. The groups include: {choices}."
        )
    return groups.index(found[0])


def _has(settings: Mapping[str, Any], name: str, wanted: Any) -> bool:
    """Text from a command line may stand for a number, a list or a truth value."""
    readings = [wanted]
    for read in (float, json.loads, lambda text: json.loads(text.lower().replace("none", "null"))):
        with contextlib.suppress(ValueError, RecursionError):
            readings += [read(wanted)] if isinstance(wanted, str) else []
    return name in settings and canonical(settings[name]) in map(canonical, readings)
