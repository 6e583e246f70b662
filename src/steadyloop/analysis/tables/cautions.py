"""Say what could make a table's numbers mean something other than they seem to."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from steadyloop.analysis.tables.entries import Entry
from steadyloop.analysis.tables.formats import spell
from steadyloop.analysis.tables.grouping import CHANGED, RUN_SEED, canonical, describe, varying
from steadyloop.analysis.tables.values import Watch
from steadyloop.folder.lineage import parents_of, shared_steps
from steadyloop.folder.record import identity_of

MAX_NAMED = 8  # in one note

Groups = Sequence[Sequence[Entry]]


def cautions(groups: Groups, names: Sequence[str], metrics: Sequence[str], watch: Watch | None) -> Iterator[str]:
    entries = [entry for runs in groups for entry in runs]
    labels = [describe(runs[0].settings, names) or "the table" for runs in groups]
    yield from _of_settings(groups, entries, names)
    yield from _of_repeats(groups, entries, labels)
    for label, runs in zip(labels, groups, strict=True):
        yield from _of_kinship(runs)
        if len(lengths := {x.length for x in runs}) > 1:
            yield f"The runs of {label} differ in length, from {min(lengths)} to {max(lengths)} steps."
        numbers = {tuple(value.number for value in x.values.values()) for x in runs}
        if len(runs) > 1 and len(numbers) == 1 and numbers != {()}:
            yield f"All runs of {label} have the same results. Check that the seed reaches Run(seed=)."
    if skipping := [x.folder for x in entries if x.record.get("skip_steps")]:
        yield f"Steps were skipped in {_some(skipping)}."
    for name in metrics:
        yield from _of_metric(entries, name, watch)


def _some(items: Iterable[object], between: str = ", ") -> str:
    texts = list(map(str, items))
    return between.join(texts[:MAX_NAMED]) + (f" and {len(texts) - MAX_NAMED} more" if texts[MAX_NAMED:] else "")


def _of_settings(groups: Groups, entries: Sequence[Entry], names: Sequence[str]) -> Iterator[str]:
    own = [name for name in names if len({canonical(x.settings.get(name)) for x in entries}) == len(entries)]
    if own and varying([x.repeat for x in entries]):
        flags = " ".join(f"--ignore {shlex.quote(name)}" for name in own)
        yield f"Each run is a group of its own, since no two agree on {_some(own)}. For mere labels, add {flags}"
    elif all(len(runs) == 1 for runs in groups):
        yield "No group has a second run, so there are no deviations. --over names the settings to average over."
    if partial := [name for name in names if name != CHANGED and any(name not in x.settings for x in entries)]:
        yield f"Only some runs have {_some(partial)}. Those without are groups of their own, unless you --ignore it."
    if changed := [x.folder for x in entries if CHANGED in x.settings]:
        yield (
            f"Settings changed during {_some(changed)}, so only runs with the same changes share a group. "
            f"--ignore {CHANGED} groups by the final settings."
        )


def _of_repeats(groups: Groups, entries: Sequence[Entry], labels: Sequence[str]) -> Iterator[str]:
    names = varying([x.repeat for x in entries])
    sets = [{canonical(x.repeat): x.repeat for x in runs} for runs in groups]
    every = {key: repeat for own in sets for key, repeat in own.items()}
    if any(len(own) > 1 for own in sets) and any(len(own) < len(every) for own in sets):
        parts = (
            f"{label} has " + _some("/".join(spell(x.get(name)) for name in names) for x in own.values())
            for label, own in sorted(zip(labels, sets, strict=True), key=lambda pair: len(pair[1]))
        )
        yield f"The groups differ in their values of {'/'.join(names)}: {_some(parts, '; ')}."
    is_unused = "seed" in names and RUN_SEED not in names and RUN_SEED in entries[0].repeat
    if is_unused and all(x.record.get("reseed", True) for x in entries):
        yield "The config's seed varies, but Run(seed=) does not, and that decides the order of the data."


def _of_kinship(runs: Sequence[Entry]) -> Iterator[str]:
    families: dict[str, list[Entry]] = {}
    for entry in runs:
        parents = parents_of(entry.record)
        families.setdefault(parents[0].id if parents else identity_of(entry.record), []).append(entry)
    for family in families.values():
        pairs = ((one, other) for index, one in enumerate(family) for other in family[:index])
        if shared := max((shared_steps(one.record, other.record) or 0 for one, other in pairs), default=0):
            yield (
                f"{_some(x.folder for x in family)} share up to {shared} of {max(x.length for x in family)} steps by "
                "descent. They are not independent, so their deviation and interval may be too small."
            )


def _of_metric(entries: Sequence[Entry], name: str, watch: Watch | None) -> Iterator[str]:
    found = [(x, x.values[name]) for x in entries if name in x.values]
    if broken := [x.folder for x, value in found if not math.isfinite(value.number)]:
        yield f"{name} is NaN or infinite in {_some(broken)}, and so is the mean."
    if not watch and (early := [f"{x.folder} (step {v.step} of {x.length})" for x, v in found if v.step < x.length]):
        yield f"The last {name} is from before the end in {_some(early)}."
    if late := [x.folder for x in entries if name in x.at_end]:
        yield (
            f"{name} is from the end, not from the best step, in {_some(late)}, where it has no other value. It is "
            "the best checkpoint's score only if that was loaded first."
        )
    if watch and watch.name == name and re.search(r"(?<![a-z])test(?![a-z])", name, re.IGNORECASE):
        yield f"{name} is selected on itself, which flatters it. Select on a validation score."
