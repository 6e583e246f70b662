"""Replay a run to its first NaN or its largest spike, and say what happened there."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from steadyloop.analysis.relaunch import words_of
from steadyloop.analysis.replay.causes import Cause, Course, cause_of, course_of
from steadyloop.analysis.replay.explanation import Explanation, both_numbers, number
from steadyloop.analysis.replay.incidents import Incident, curves_of, find_incident, losses_among
from steadyloop.analysis.replay.measured import Step, before, standing_out, steps_of
from steadyloop.analysis.replay.visitor import Command, Visitor
from steadyloop.errors import whole_number
from steadyloop.folder.history import read_history

_WATCHED = 40  # steps before the trouble

_DATA = "Mend or drop the data, or it comes back in the next epoch."
# For each kind of cause: what happened in its step, the remedy, and whether leaving the step out can help.
_KINDS = {
    "nonfinite_sample": ("the batch holds a value that is not finite", _DATA, True),
    "outlier_sample": ("the batch holds an outlier", _DATA, True),
    "nonfinite_input": (
        "a value that is not finite comes from outside the traced operations",
        "Look at what that line reads, such as the targets.",
        True,
    ),
    "operation": (
        "an operation is used at or near a point where it, or its derivative, is undefined",
        "Keep its input away from there, as with clamp or a small epsilon.",
        True,
    ),
    "large_value": (
        "an operation gives far larger values than before, though the batch shows no outlier",
        "Look at what that line reads, such as the targets, and at what it divides by.",
        True,
    ),
    "overflow": ("a value overflows its type", "Compute that part in a wider type, or scale it down.", True),
    "masked_row": (
        "a row of a softmax, as in attention, is fully masked",
        "Leave one position of each row unmasked, or drop the empty samples.",
        True,
    ),
    "rate_jump": ("the learning rate jumps", "Mend what sets the rate, and go back to before the jump.", False),
    "divergence": (
        "the gradient begins to grow, with no outlier in the batch and no jump in the rate",
        "Go back, and lower the rate or clip the gradients.",
        False,
    ),
    "unknown": (
        "the trouble begins, but no sample, operation or rate accounts for it",
        "Look at that batch: wrong labels, for one, have ordinary values.",
        True,
    ),
}


def explain(
    folder: str | os.PathLike[str],
    step: int | None = None,
    *,
    metric: str | None = None,
    command: Command | None = None,
    yes: bool = False,
    scratch: str | os.PathLike[str] | None = None,
    ignore: Sequence[str] = (),
    verbose: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Explanation:
    """Replay the run in `folder` to its first NaN, or else its largest spike, and find the cause. It changes no run.

    Args:
        folder: The run's folder.
        step: The step to explain instead. Step N is the iteration in which `run.step` is N - 1.
        metric: The logged name of the training loss, if it is not found by itself.
        command: What starts the script, instead of the recorded command.
        yes: Run the recorded command without asking.
        scratch: Where the temporary run goes.
        ignore: Logged names that need not repeat, such as timings.
        verbose: Show the script's output.
        progress: Called with each line about how far a replay is.

    Returns:
        An `Explanation`, which prints as the command's output.

    >>> explain("runs/a", command=["python", "train.py"]).bad_samples  # doctest: +SKIP
    [1234]
    """
    step = None if step is None else whole_number("step", step, 1)
    options: dict[str, Any] = {"scratch": scratch, "ignore": ignore, "verbose": verbose, "progress": progress}
    with Visitor(folder, command=command, yes=yes, **options) as visitor:
        curves = curves_of(read_history(visitor.timeline.folder))
        losses = losses_among(curves, metric)
        incident = find_incident(curves, losses, visitor.timeline.record, step)
        if incident is None:
            found = (
                f"no NaN, and {losses[0]!r} has no spike" if losses else "no NaN, and no name that looks like a loss"
            )
            return Explanation(None, f"The history has {found}.", remedy="Choose with --step N or --metric NAME.")
        result = _investigate(visitor, incident, is_given=step is not None)
    if result.cause_step is not None:
        path = os.fspath(folder)
        path = f"./{path}" if path.startswith("-") else path
        flags = [f"--ignore={name}" for name in ([ignore] if isinstance(ignore, str) else ignore)]
        result.commands = _commands(path, result, [*flags, *(["--", *words_of(command)] if command else [])])
    return result


def _investigate(visitor: Visitor, incident: Incident, is_given: bool) -> Explanation:
    """First with probes that only read, for the verdict on the bits. Then one step again, with its operations."""
    watched = _WATCHED
    while True:
        first = max(1, incident.calm + 1 - watched)
        # A checkpoint shortens the second pass, but would be refused where the weights may be ruined already.
        saves = first > 1 and incident.kind not in ("weights", "raised", "unlogged")
        save_at = first - 1 if saves else None
        trip = visitor.go(incident.until, since=first, probes={"first": first}, save_at=save_at, patient=True)
        steps = steps_of(trip.events)
        if incident.kind == "raised" and trip.replay.error and steps and steps[-1].number == incident.calm:
            incident = Incident("raised", incident.calm, incident.calm - 1, incident.calm)  # It had logged something.
        is_reached = bool(steps) and steps[-1].number == incident.until
        course = course_of(incident, steps) if is_reached else None
        is_ruined = is_reached and incident.kind == "weights" and course is None and steps[0].broken("broken_before")
        if first == 1 or not (is_ruined or (course and len(before(steps, course.onset)) < 10)):
            break
        watched *= 5  # The trouble is older than the history shows.
    replay = trip.replay
    at = course.failure.number if course and incident.kind == "weights" and not is_given else incident.step
    result = Explanation(at, _symptom(incident, at), replay=replay.outcome, replay_text=replay.text)
    result.notes += replay.notes
    if not is_reached:
        result.kind, result.cause = "replay_failed", f"Not known: the replay did not get through step {incident.until}."
        result.notes += [f"The script raised {replay.error}"] if replay.error else []
        result.remedy = "Add -v to see the script's output."
        return result
    if incident.kind == "raised":
        result.repeated = replay.error is not None
    elif incident.kind not in ("calm", "unlogged"):
        result.repeated = course is not None if incident.kind == "weights" else incident.shows_in(trip.rows)
    differs_at = replay.step if replay.outcome == "differs" else None
    began = min(incident.calm, course.onset.number - 1) if course and result.repeated else incident.calm
    is_other_config = bool(trip.changes) and not result.repeated
    if differs_at is not None and (differs_at < began or differs_at == replay.first <= began or is_other_config):
        result.kind, result.repeated = "script_differs", None
        result.cause = (
            f"Not known: the replay parts from the run at step {differs_at}, so it says nothing about the "
            "original's trouble."
        )
        result.remedy = (
            "Go back to the run's code, data and packages, and try again. `steadyloop verify` finds what keeps an "
            "unchanged script from repeating. If it finds nothing, suspect the hardware at that step."
        )
    elif result.repeated is False:
        result.kind, result.cause_step = "not_repeated", min(differs_at or at, incident.calm + 1)
        result.replay_text = replay.text.split("\nLikely cause")[0]
        result.cause = (
            "The failure does not repeat. That points at the hardware or at nondeterminism, unless the script or its "
            "data have been mended since. No sample is to blame."
        )
        result.remedy = "Go back and train on. If it happens again, try another machine, or Run(deterministic=True)."
    elif course is None:
        result.cause = "None: the step is healthy."
        if steps[-1].is_dropped:
            result.notes.append("Its gradient was not finite and its update was skipped, as a loss scaler does.")
        if steps[-1].broken("broken_before") and incident.kind == "unlogged":
            result.kind, result.cause = "unknown", "Not known: weights were not finite before it. Leave out --step."
        _add_step(result, steps, steps[-1])
    else:
        _add_cause(result, cause_of(course, steps, _trace(visitor, course, steps, result)), course, steps)
    result.notes += _faults(steps)
    return result


def _trace(visitor: Visitor, course: Course, steps: Sequence[Step], result: Explanation) -> Step | None:
    """Tracing can change torch's choice of kernels, so this pass is compared with the first."""
    step, notes = course.failure, result.notes
    first = next((x.number for x in reversed(before(steps, step)) if x.gradient), step.number)
    trip = visitor.go(step.number, since=first, probes={"first": first, "trace": True}, patient=True)
    again = steps_of(trip.events)
    traced = next((x for x in again if x.number == step.number), None)
    if traced is None or len(traced.ranks) < len(step.ranks) or trip.replay.outcome == "failed":
        notes.append(f"The operations could not be traced. {trip.replay.text}")
        return None
    notes += _faults([traced])
    then, now = (
        [
            (rank.get("gradients"), rank.get("updates"))
            for x in found
            if first <= x.number <= step.number
            for rank in x.ranks
        ]
        for found in (steps, again)
    )
    if any(rank["compiled"] for rank in step.ranks):
        notes.append("The operations were traced without torch.compile, which may round and draw differently.")
    elif then != now:
        notes.append("The second pass, which traced the operations, did not give the same bits as the first.")
    return traced


def _faults(steps: Sequence[Step]) -> list[str]:
    faults = [fault for step in steps for rank in step.ranks for fault in rank["faults"]]
    return [f"A probe failed, so something may have been missed: {fault}" for fault in faults[:1]]


def _symptom(incident: Incident, step: int) -> str:
    where = f"at {both_numbers(step)}"
    if incident.kind == "weights":
        return f"The weights are not finite {where}."
    if incident.kind == "raised":
        return f"The script raised an error {where}."
    if incident.value is None:
        return f"No loss was logged {where}."
    usual = "" if incident.usual is None else f", after about {number(incident.usual)}"
    verb = "spikes to" if incident.kind == "spike" else "is"
    return f"{incident.name!r} {verb} {number(incident.value)} {where}{usual}."


def _add_step(result: Explanation, steps: Sequence[Step], step: Step) -> None:
    result.ranks, result.learning_rate = len(step.ranks), step.rates
    result.indices = [index for rank in step.ranks for index in rank["indices"]]
    result.layers = standing_out(step, before(steps, step))


def _add_cause(result: Explanation, cause: Cause, course: Course, steps: Sequence[Step]) -> None:
    _add_step(result, steps, cause.step)
    what, result.remedy, can_skip = _KINDS[cause.kind]
    if cause.kind == "rate_jump" and course.jump is not None:
        _, name, was = course.jump
        what += f" from {number(was)} to {number(cause.step.rates[name])}"
    result.kind, result.cause_step = cause.kind, cause.step.number
    result.cause = f"In {both_numbers(cause.step.number)} {what}."
    result.samples, result.operation = cause.samples, cause.operation
    result.operation_step = course.failure.number if cause.operation else None
    result.bad_samples = sorted({x.index for x in cause.samples if x.index is not None})
    result.skip_steps = [cause.step.number] if can_skip else []


def _commands(folder: str, result: Explanation, ending: Sequence[str]) -> dict[str, str]:
    assert result.cause_step is not None
    replay = ["replay", folder, "--step", str(result.cause_step)]
    rank = result.samples[0].rank if result.samples else result.operation.rank if result.operation else 0
    commands = {
        "debug": [*replay, "--pdb", *(["--rank", str(rank)] if rank else [])],
        "batch": [*replay, "--batch", "batch.pt"],
        "rewind": ["rewind", folder, "--to", str(result.cause_step - 1)],
    }
    wanted = ["rewind"] if result.kind == "not_repeated" else list(commands)
    return {key: shlex.join(["steadyloop", *commands[key], *ending]) for key in wanted}
