"""Replay a few steps from each of a run's checkpoints, under today's code and packages."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from steadyloop.analysis.replay.result import Replay, steps_from
from steadyloop.analysis.replay.visitor import Command, Visitor
from steadyloop.errors import UsageError, whole_number
from steadyloop.folder import probes
from steadyloop.folder.timeline import Timeline

STEPS = probes.STEPS_KEPT


@dataclass
class Audit:
    """What `audit` found. It is true only if every window gave the same bits, and prints as the report."""

    windows: list[Replay]
    steps: int  # of the whole run
    passed_over: list[int] = field(default_factory=list)  # checkpoints after which the run recorded nothing

    def __bool__(self) -> bool:
        return all(self.windows)

    def __str__(self) -> str:
        lines, shown = [], set()
        for window in self.windows:
            said = "the same bits" if window else f"{window.outcome}: {window.text.splitlines()[0]}"
            lines.append(f"{steps_from(window.first, window.last)}: {said}")
            for line in str(window).splitlines()[1:]:
                gist = line.partition(" (at step")[0]  # A timing differs in each window.
                lines += [] if gist in shown else [line]
                shown.add(gist)
        if self.passed_over:
            lines.append(f"The run has nothing to compare after step {', '.join(map(str, self.passed_over[:20]))}.")
        same, replayed = sum(map(bool, self.windows)), sum(x.last - x.first + 1 for x in self.windows)
        return "\n".join(
            [
                *lines,
                f"{same} of {len(self.windows)} windows gave the same bits. They cover {replayed:,} of {self.steps:,} "
                "steps: windows are samples, and no proof that the others repeat.",
            ]
        )


def audit(
    folder: str | os.PathLike[str],
    steps: int = STEPS,
    *,
    windows: int | None = None,
    command: Command | None = None,
    yes: bool = False,
    scratch: str | os.PathLike[str] | None = None,
    ignore: Sequence[str] = (),
    verbose: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Audit:
    """Test whether today's code and packages still repeat a run: replay some steps from its top and each checkpoint.

    Args:
        folder: The run's folder, which is only read.
        steps: The length of each window. One without fingerprints is stretched to the next loss.
        windows: Replay at most this many, spread over the run. Each costs a start of the script.
        command: What starts the script. This and the following are as for `replay`.
        yes: Run the recorded command without asking.
        scratch: Where to make the temporary folder.
        ignore: Logged names or patterns that need not repeat.
        verbose: Show the script's output on stderr.
        progress: Called with a line of text now and then.

    Returns:
        A result that is true only if all of its `windows` gave the original's bits.

    >>> assert audit("runs/a", command=["python", "train.py"])  # doctest: +SKIP
    """
    steps = whole_number("steps", steps, 1)
    with Visitor(
        folder, command=command, yes=yes, scratch=scratch, ignore=ignore, verbose=verbose, progress=progress
    ) as visitor:
        timeline = visitor.timeline
        if not (chosen := _windows(timeline, steps)):
            raise UsageError(
                f"{timeline.folder} has no loss and no fingerprint after any checkpoint, so there is nothing "
                "to compare with. Audit a run that has taken steps and logged its loss."
            )
        begins = {0, *timeline.checkpoint_steps} - {first - 1 for first, _ in chosen}
        passed_over = sorted(x for x in begins if x < timeline.last_step or timeline.status != "finished")
        if windows is not None and whole_number("windows", windows, 1) < len(chosen):
            chosen = [chosen[round(n * (len(chosen) - 1) / max(1, windows - 1))] for n in range(windows)]
        visitor.confirm([span for first, last in chosen for span in timeline.spans(first - 1, last)])
        found = []
        for first, last in chosen:
            found.append(visitor.go(last, since=first).replay)
            visitor.forget()
        return Audit(found, timeline.last_step, passed_over)


def _windows(timeline: Timeline, steps: int) -> list[tuple[int, int]]:
    timeline.newest_up_to(timeline.last_step)  # One that cannot be read is not passed over in silence.
    windows = []
    for begin, end in itertools.pairwise([*sorted({0, *timeline.checkpoint_steps}), timeline.last_step]):
        if begin < end:
            end = next(timeline.spans(begin, end)).until
            # A step's loss shows only the updates before it, so a window of rows alone should reach its second step.
            if (shown := timeline.next_evidence(begin + 1, of_rows=min(begin + 2, end))) is not None:
                windows.append((begin + 1, max(shown, min(begin + steps, end))))
    return windows
