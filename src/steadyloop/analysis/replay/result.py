"""What a replay has shown, in words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["same", "close", "differs", "unchecked", "failed"]


@dataclass
class Replay:
    """How replayed steps compare with the original's. It is true only if they are the same, and prints as the finding.

    Its `outcome` is "same", "close" (off by rounding), "differs", "unchecked" (there was nothing to compare with) or
    "failed" (the script ended too early).
    """

    outcome: Outcome
    first: int
    last: int
    text: str
    step: int | None = None  # the first that differs
    name: str | None = None  # the logged value or tracked object that differs there
    error: str | None = None  # what the script raised
    notes: list[str] = field(default_factory=list)
    indices: list[Any] | None = None  # of the last step's batch, if that was asked for
    output: str = ""  # the script's last lines, if it failed

    def __bool__(self) -> bool:
        return self.outcome == "same"

    def __str__(self) -> str:
        lines = [*self.text.splitlines(), *(f"Note: {note}" for note in self.notes)]
        if self.output.strip():
            lines += ["The script's last output:", *(f"| {line}" for line in self.output.strip().splitlines()[-25:])]
        return f"{self.outcome}: " + "\n  ".join(lines)


def steps_from(first: int, last: int) -> str:
    return f"step {last}" if first >= last else f"steps {first}-{last}"


def worded(first: int, last: int, verdict: Mapping[str, Any], changes: Sequence[str], code: str) -> Replay:
    """`verdict` is the script's own. `changes` are the config's since the original, whose `code` is named."""
    outcome, steps = verdict["outcome"], steps_from(first, last)
    notes = [f"The config differs from the original's: {'; '.join(changes[:5])}."] if changes else []
    if loose := [f"{name} ({detail})" for name, detail in verdict["loose"].items()]:
        notes.append(f"Not the same, which is fine for a timing: {'; '.join(loose[:3])}{'; ...' * (len(loose) > 3)}")
    if outcome == "unchecked":
        text = f"The run has no loss and no fingerprint for {steps}, so nothing shows that they are the same."
        return Replay(outcome, first, last, text, notes=notes)
    if outcome == "same":
        values = f"{verdict['values']:,} logged value{'s' * (verdict['values'] != 1)}"
        evidence = " and ".join(
            [values] * bool(verdict["values"]) + ["the state's fingerprints"] * verdict["has_state"]
        )
        text = f"{steps_from(first, max(first, verdict['until']))} gave the original's bits, by {evidence}."
        if verdict["until"] < last:
            text += f" For {steps_from(verdict['until'] + 1, last)} the run has no loss and no fingerprint."
        return Replay(outcome, first, last, text, notes=notes)
    reasons = "; ".join(verdict["reasons"])
    if outcome == "close":
        lines = [f"{verdict['what']}, by rounding: {verdict['size']:.1g} of the values' size."]
    else:
        lines = [f"{verdict['what']}."]
    lines += [f"Later, {verdict['latest']}."] if verdict["latest"] else []
    if verdict["is_doubt"]:
        lines.append(f"If that is a timing or the like, leave it out with --ignore {verdict['name']!r}.")
    if changes:
        lines.append("Likely cause: the config. Give the command with the settings of that time after --.")
    elif verdict["is_logging"] and not reasons:
        lines.append(
            "Likely cause: the training has repeated so far, but this value is computed in another way now, or from a "
            f"variable that is not in run.state. To go on without it, add --ignore {verdict['name']!r}."
        )
    elif verdict["cause"]:
        lines.append(f"Likely cause: {verdict['cause']}")
    elif reasons:
        lines.append(f"Likely cause: {reasons}. Replay under the original's conditions.")
    else:
        lines.append(
            f"Likely cause: the script, its data or its packages have changed. Go back to {code}. If nothing has, "
            "`steadyloop verify` shows whether the script repeats itself at all."
        )
    return Replay(outcome, first, last, "\n".join(lines), verdict["step"], verdict["name"], notes=notes)
