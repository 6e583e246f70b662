"""Compare a resumed start's fingerprints and rows with the earlier start's, and come to a verdict."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from steadyloop.checkpoint.fingerprints import Fingerprint, is_near
from steadyloop.checks.state_prints import FROZEN, LOOSE, NOTED, UNTRACKED
from steadyloop.folder.evidence import Earlier
from steadyloop.folder.history import rows_in
from steadyloop.folder.probes import Probe

Word = Literal["confirmed", "data confirmed", "close", "differs", "unchecked"]
BATCH, LOGGED = "the batch", "="
SURE_AFTER = 3  # fractions that were all different, and all repeated to the last bit. No timing does that.
_NOT_COMPARED = ("step", "epoch", "time")


class Difference(NamedTuple):
    step: int
    rank: int
    name: str  # with its mark
    detail: str
    restored: bool = False  # It was there before any step was repeated.
    size: float | None = None  # relative, if it is one of rounding size


class Verdict(NamedTuple):
    word: Word
    text: str = ""
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Circumstances:
    """What is known to have changed between the two starts."""

    allowed: bool = False  # the config, or there was no checkpoint. Then only the data is looked at.
    rounding: list[str] = field(default_factory=list)
    other_draws: bool = False  # Dropout and the like may then draw other numbers.
    other_shares: bool = False  # Each rank has another part of each batch, and of a sharded model.
    same_pieces: bool = False  # The batches were compared piece by piece, and no process count may show in the state.
    new_code: bool = False
    command: str = ""


def _are_comparable(*kinds: str) -> bool:
    """One process has the model that several have under DDP. FSDP2 leaves each rank only a part of it."""
    is_replicated = "DistributedDataParallel" in kinds and not any(kind.startswith("FSDP") for kind in kinds)
    return is_replicated or kinds[0] == kinds[1]


def compare(name: str, was: Fingerprint, now: Fingerprint) -> tuple[bool, str] | None:
    """If two fingerprints differ: whether that decides the verdict, and both values."""
    if not _are_comparable(was["kind"], now["kind"]) or (was["bits"], was["plain"]) == (now["bits"], now["plain"]):
        return None
    decides = not name.startswith(NOTED) and (was["bits"] != now["bits"] or not name.startswith(LOOSE))
    pairs = [(f"{key} ", text, now["values"].get(key, "absent")) for key, text in was["values"].items()]
    elements = [("an element ", *pair) for pair in zip(was["sample"], now["sample"], strict=False)]
    sums = [("its checksum ", *(f"{x['bits'] ^ x['plain']:08x}" for x in (was, now)))]
    ordered = elements + pairs if name.startswith(LOOSE) and decides else pairs + elements
    label, one, other = next((entry for entry in ordered if entry[1] != entry[2]), sums[0])
    return decides, f"{label}was {one} and is now {other}"


class Comparison:
    """Rank 0 feeds it what this start computes, and asks for the verdict when that is `settled`, or at the end."""

    def __init__(self, step: int, earlier: Earlier, known: Circumstances, restored: Mapping[str, Fingerprint]) -> None:
        self._step, self._known, self._restored = step, known, restored
        self._expected = {probe[:3]: probe.prints for probe in earlier.probes}
        self._rows: Iterator[dict[str, Any]] = (row for row in rows_in(earlier.rows) if row["step"] > step)
        self._next_row, self._row_step = next(self._rows, None), step
        self._values: dict[str, deque[Any]] = defaultdict(deque)
        self._differences: list[Difference] = []
        self._loose: dict[str, str] = {}  # logged values and counters that differ
        self._same_until = self._rows_until = step
        self._last_state = max((probe.step for probe in earlier.probes if probe.what == "state"), default=step)
        self._repeated: dict[str, set[float]] = defaultdict(set)
        self._batches = 0
        self._ended = False

    def add_restored(self, differences: Iterable[Difference], loose: Mapping[str, str]) -> None:
        self._differences += differences
        self._loose |= loose

    def add_probes(self, probes: Iterable[Probe]) -> None:
        for step, rank, what, prints in sorted(probes, key=lambda probe: probe[:1] + probe[2:3]):
            earlier = self._expected.pop((step, rank, what), None)
            is_piece = what == "batch" and self._known.same_pieces
            if earlier is None or (self._known.other_shares and (what == "batch" or rank) and not is_piece):
                continue
            if what == "state" and (self._known.allowed or self._ended):
                continue
            if any(found.step < step and not found.restored for found in self._differences):
                self._ended = True  # A difference grows, so only its first step tells anything.
                continue
            self._batches += what == "batch" and any(x["sample"] or x["values"] for x in prints.values())
            self._same_until = max(self._same_until, step if what == "state" else 0)
            for name in [name for name in earlier if name in prints]:
                self._add(step, 0 if is_piece else rank, name, earlier[name], prints[name])

    def _add(self, step: int, rank: int, name: str, was: Fingerprint, now: Fingerprint) -> None:
        if (found := compare(name, was, now)) is None:
            # A scratch copy that the script fills anew in each step was no loss.
            self._differences = [x for x in self._differences if not (x.name == name and name.startswith(UNTRACKED))]
        elif found[0]:
            before = None if name == BATCH else self._restored.get(name, {**was, "sample": []})
            exact_numbers = was["plain"] == now["plain"] or name.startswith(LOOSE)
            size = is_near(was, now, before) if exact_numbers else None
            self._differences.append(Difference(step, rank, name, found[1], size=size))
        else:
            self._loose.setdefault(name[1:], f"at step {step}, {found[1]}")

    def add_rows(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Values are paired by step and name, since a script may log some of them by the clock."""
        for row in rows:
            if (step := row["step"]) != self._row_step:
                self._row_step, self._values = step, defaultdict(deque)
                while self._next_row is not None and self._next_row["step"] <= step:
                    for name, value in self._next_row.items() if self._next_row["step"] == step else ():
                        self._values[name].append(value)
                    self._next_row = next(self._rows, None)
            for name, value in row.items():
                if isinstance(value, (int, float)) and self._values.get(name) and self._counts(name):
                    self._add_value(step, name, self._values[name].popleft(), value)
                    self._rows_until = step

    def _counts(self, name: str) -> bool:
        return name not in _NOT_COMPARED and not name.startswith("perf/")

    def _add_value(self, step: int, name: str, was: float, now: float) -> None:
        """Up to the last fingerprint of the state, that decides. Past it, only a value that has proved itself can."""
        repeated = self._repeated[name]
        if was == now or (was != was and now != now):
            if len(repeated) < SURE_AFTER and now % 1:
                repeated.add(now)
        elif step > self._last_state and len(repeated) == SURE_AFTER and name not in self._loose:
            if not (self._differences or self._known.rounding or self._known.other_shares):
                self._differences.append(Difference(step, 0, LOGGED + name, f"it was {was!r} and is now {now!r}"))
        else:
            self._loose.setdefault(name, f"at step {step} it was {was!r} and is now {now!r}")

    def settled(self, step: int) -> bool:
        """Whether nothing after this step can change the verdict."""
        self._expected = {key: prints for key, prints in self._expected.items() if key[0] > step}
        is_sure = any(not (x.restored and x.name.startswith(UNTRACKED)) for x in self._differences)
        has_more = bool(self._expected) or (self._next_row is not None and self._next_row["step"] > step)
        return not has_more or (is_sure and step > self._step and not self._known.allowed)

    def verdict(self) -> Verdict:
        known = self._known
        found = self.in_order(self._differences)
        if known.allowed:
            data = [x for x in found if x.name == BATCH or x.name.startswith(FROZEN)]
            return Verdict("unchecked", notices=tuple(f"Under the change, {wording_of(x)}." for x in data[:1]))
        beyond = [x for x in found if x.size is None or not known.rounding]
        if known.other_draws:  # Only what no draw can reach still counts.
            if not (sure := [x for x in beyond if x.restored or x.name == BATCH]) and beyond:
                return Verdict("unchecked")
            beyond = sure
        if beyond:
            return Verdict("differs", self._alarm(beyond[0], found))
        if found:
            size, reasons = max(x.size or 0.0 for x in found), "; ".join(known.rounding)
            text = (
                f"Resume close: step {found[0].step} differs by rounding, {size:.1g} of the values' size ({reasons})."
            )
            return Verdict("close", text)
        names = [f"{name} ({detail})" for name, detail in self._loose.items()]
        notice = f"Not the same as the first time, which is fine for a timing or a copy: {'; '.join(names[:5])}"
        notices = (notice + (f"; and {len(names) - 5} more." if len(names) > 5 else "."),) if names else ()
        if self._same_until > self._step:
            last = self._same_until if names else max(self._same_until, self._rows_until)
            steps = f"step {last}" if last == self._step + 1 else f"steps {self._step + 1}-{last}"
            what = "the same state and batches" if names else "the same bits"
            return Verdict("confirmed", f"Resume confirmed: {steps} gave {what}.", notices)
        if known.other_shares and not known.same_pieces:
            return Verdict("unchecked")
        what = "the tracked tensors" if names else "the restored objects"
        what += " and the next batch are the same" if self._batches else " are the same. No batch was compared"
        return Verdict("data confirmed", f"Resume checked: no step was repeated, and {what}.", notices)

    @staticmethod
    def in_order(differences: Iterable[Difference]) -> list[Difference]:
        return sorted(differences, key=_telling)

    def _alarm(self, first: Difference, found: list[Difference]) -> str:
        lines = [f"The resume is not exact: {wording_of(first)}.", f"Likely cause: {self.cause(first)}"]
        if others := sorted({label_of(x.name) for x in found} - {label_of(first.name)}):
            lines.insert(1, f"Also different: {', '.join(others[:8])}.")
        if self._known.new_code:
            lines.append("The code has also changed since the earlier start.")
        return "\n".join([*lines, f"To look closer, run: steadyloop verify -- {self._known.command}"])

    def cause(self, found: Difference) -> str:
        if found.name.startswith(FROZEN):
            return "the set-up builds or loads other frozen weights than it did. No checkpoint holds them."
        if found.name.startswith(UNTRACKED):
            return f"{label_of(found.name)} is not tracked, and has started over. Pass it to run.track."
        if found.restored:
            return f"the load_state_dict of {label_of(found.name)} does not bring back all that its state_dict gave."
        if found.name == BATCH:
            return (
                "the data has other contents or another order, as from an unsorted file listing or a set, or the "
                "dataset, collator or sampler keeps a state of its own."
            )
        if found.detail.startswith("lr."):
            return "what sets the learning rate, a scheduler or a counter, is neither tracked nor in run.state."
        if self._known.other_shares and self._known.same_pieces:
            return (
                "something in the step depends on the process count, such as a draw or a statistic of the batch "
                "outside the loss function, or a loss function that does not use the piece that it is given."
            )
        if found.size is not None:
            return "an operation that is not deterministic, or a small change to something that is not tracked."
        return "something that the steps use is neither tracked nor in run.state, such as a counter or a generator."


def _telling(found: Difference) -> tuple[int, int]:
    """The earliest comes first, and of one step's the one that is nearest to the cause."""
    kinds = (found.name.startswith((FROZEN, UNTRACKED)), found.name == BATCH, found.detail.startswith("lr."), True)
    return found.step, kinds.index(True)


def label_of(name: str) -> str:
    if name.startswith(FROZEN):
        return f"the frozen part of `{name[1:]}`"
    return name if name == BATCH else f"`{name.lstrip(LOOSE + UNTRACKED + LOGGED)}`"


def wording_of(found: Difference) -> str:
    when = f"as restored at step {found.step}" if found.restored else f"at step {found.step}"
    return f"{label_of(found.name)} differs {when}{f' on rank {found.rank}' if found.rank else ''} ({found.detail})"
