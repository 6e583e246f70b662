"""Track a script's position in its loops, and lead a restarted script back to a checkpoint's position.

The cursor is arithmetic only: no torch, no files. A *stage* is an outermost loop. A *segment* is the code
between two loops, at the top level or within an epoch.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from steadyloop.errors import ResumeError, UsageError

Kind = Literal["epochs", "batches", "steps"]
# "early" is a break or a stop request. "late" is a break that was noticed only when the next loop opened.
Ending = Literal["done", "early", "late"]
LoopPath = tuple[int, ...]  # (stage,), or (stage, epoch, index within the epoch)


HOW_TO_EVALUATE = (
    "A Run restores its checkpoint only in its loops, and before them the model is untrained. To evaluate a run, open "
    "no Run on its folder: call sl.load(folder, 'last', model=model), or 'best', and then sl.evaluate or your own code."
)


class Place(NamedTuple):
    """A point between two iterations, after a stage, or at the end of the script."""

    stage: int
    epoch: int | None = None
    loop: int | None = None
    batches: int | None = None
    after: Literal["loop", "script"] | None = None

    def __str__(self) -> str:
        if self.after == "script":
            return "the end of the script"
        if self.after == "loop":
            return f"the end of outermost loop {self.stage}"
        words = [f"outermost loop {self.stage}"]
        words += [] if self.epoch is None else [f"epoch {self.epoch}"]
        words += [f"inner loop {self.loop}"] if self.loop else []
        words += [] if self.batches is None else [f"batch {self.batches}"]
        return ", ".join(words)


@dataclass
class Loop:
    """One opening of `epochs`, `batches` or `steps`."""

    kind: Kind
    bound: int | None  # the count that the script asked for
    shape: dict[str, Any]  # what else must be equal on resume: the loader's length and batch size
    path: LoopPath
    done: int = 0
    ending: Ending | None = None
    # (step, epoch, batch) as the lines after the loop saw them, and once the loop was closed.
    seen: tuple[int, ...] = ()
    closed_at: tuple[int, ...] = ()
    datasets: list[int] = field(default_factory=list)  # lengths of the set-up's datasets that it has used
    # None of these is saved.
    was: int | None = None  # the batch size of its iterations so far, if this start has another
    running: bool = False  # the script is inside one of its iterations
    record: Loop | None = None  # what it did the first time, when it is skipped now

    def __str__(self) -> str:
        details = [] if self.bound is None else [str(self.bound)]
        details += [f"{key}={value}" for key, value in self.shape.items()]
        return f"run.{self.kind}({', '.join(details)})"

    def state_dict(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name not in ("was", "running", "record")}
        return kept | {name: list(kept[name]) for name in ("path", "seen", "closed_at", "datasets")}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Loop:
        tuples: dict[str, Any] = {name: tuple(state[name]) for name in ("path", "seen", "closed_at")}
        return cls(**state | tuples)


class Cursor:
    """The counters and open loops of a script.

    Given the `state_dict` of an earlier start as its goal, it replays: `open` skips or shortens each loop
    until `at_goal` is true, and the caller restores its state and calls `go_live`.
    """

    def __init__(self, goal: dict[str, Any] | None = None, *, may_shrink: bool = False) -> None:
        self.step = self.epoch = self.batch = 0
        self.stages: list[Loop] = []
        self.inners: list[Loop] = []  # the loops of the current epoch
        self.finished = False
        self.extended = False  # the goal was moved back into a finished loop whose bound has grown
        self.goal = None if goal is None else self._from_state(goal)
        self._may_shrink = may_shrink
        self._epoch_step = 0
        self._has_both = False
        self.takes_over = False  # The first loop continues training that was done without a Run.

    @property
    def outer(self) -> Loop | None:
        return _last_if_open(self.stages)

    @property
    def inner(self) -> Loop | None:
        return _last_if_open(self.inners)

    @property
    def in_loop(self) -> bool:
        return self.outer is not None

    @property
    def in_epochs(self) -> bool:
        return self.outer is not None and self.outer.kind == "epochs"

    @property
    def in_steps(self) -> bool:
        """Whether `batches` or `steps` is open."""
        return (loop := self.inner or self.outer) is not None and loop.kind != "epochs"

    @property
    def replaying(self) -> bool:
        return self.goal is not None

    @property
    def at_goal(self) -> bool:
        return self.goal is not None and self.goal.place == self.place

    @property
    def place(self) -> Place:
        stage, outer, inner = len(self.stages) - 1, self.outer, self.inner
        if outer is None:
            return Place(stage, after="script" if self.finished else "loop")
        if outer.kind != "epochs":
            return Place(stage, batches=outer.done)
        if inner is None:
            return Place(stage, outer.done)
        return Place(stage, outer.done, len(self.inners) - 1, inner.done)

    @property
    def segment(self) -> LoopPath:
        """The name of the current segment, which is also the path of the loop that would end it."""
        outer = self.outer
        if outer is None or outer.kind != "epochs":
            return (len(self.stages),)
        return (*outer.path, self.epoch, len(self.inners))

    def segment_after(self, loop: Loop) -> LoopPath:
        return (*loop.path[:-1], loop.path[-1] + 1)

    def has_passed(self, step: int) -> bool:
        """Whether the script has gone on to an iteration after this step."""
        loop = self.inner or self.outer
        return self.step > step or (self.step == step and bool(loop and loop.kind != "epochs" and loop.running))

    def start_at(self, step: int | None, epoch: int | None) -> None:
        """Before the first loop. On a resume the goal has its own counters."""
        self.step, self.epoch, self._has_both = step or 0, epoch or 0, None not in (step, epoch)
        self.takes_over = self.goal is None and bool(step or epoch)

    def stale(self, kind: Kind) -> Loop | None:
        """The open loop, if any, that must be closed before a loop of this kind can open."""
        outer = self.outer
        if outer is not None and outer.kind == "epochs" and kind != "epochs":
            return self.inner
        return outer

    def open(self, kind: Kind, bound: int | None, shape: dict[str, Any] | None = None) -> Loop:
        """Open a loop. It starts at `loop.done`, or is to be skipped if it has a `record`."""
        loop, outer = Loop(kind, bound, shape or {}, self.segment), self.outer
        (self.stages if outer is None else self.inners).append(loop)
        if outer is not None and outer.record is not None:
            # The skipped epochs were left by a late break, so the first start took this loop as theirs.
            now = (self.step, self.epoch, self.batch)
            loop.record = Loop(kind, bound, {}, loop.path, ending="done", seen=now, closed_at=now)
        elif self.goal is not None:
            self._replay(loop, self.goal)
        elif self.takes_over and loop.path == (0,):
            loop.done = self.epoch if kind == "epochs" else self.step if kind == "steps" or bound is not None else 0
            if not loop.done and (kind != "batches" or bound is not None) and not self._has_both:
                needed = "epoch" if kind == "epochs" else "step"
                raise UsageError(
                    f"{loop} would begin at 0 again, since run.start_at got no {needed}. Pass {needed}= too."
                )
            if bound is not None and loop.done >= bound:
                raise UsageError(
                    f"run.start_at has skipped all of {loop}. Give the loop the whole run's length, not what is left."
                )
        return loop

    def begin(self, loop: Loop) -> int:
        """Begin the loop's next iteration, and return its index."""
        loop.running = True
        if loop.kind == "epochs":
            self.epoch, self.batch, self._epoch_step = loop.done, 0, self.step
        else:
            self.batch = loop.done
        return loop.done

    def advance(self, loop: Loop) -> None:
        """Count the iteration that has just ended."""
        loop.running = False
        loop.done += 1
        if loop.kind != "epochs":
            self.step += 1
        else:
            self._refuse_unless_live(f"Epoch {self.epoch}")
            self.inners = []

    def close(self, loop: Loop, ending: Ending) -> None:
        """Close the innermost open loop. An iteration that was left by `break` counts."""
        if loop.record is not None:
            loop.ending, loop.seen = loop.record.ending, loop.record.seen
            self.step, self.epoch, self.batch = loop.record.closed_at
        else:
            loop.ending, loop.seen = ending, (self.step, self.epoch, self.batch)
            if loop.running:
                self.advance(loop)
        loop.closed_at = (self.step, self.epoch, self.batch)
        if loop.kind == "epochs":
            self.inners, self._epoch_step = [], 0

    def finish(self) -> None:
        """Reach the end of the script."""
        self.finished = True
        if not self.at_goal:
            self._refuse_unless_live("The script")

    def go_live(self) -> None:
        self.goal = None

    def state_dict(self, first_stage: int = 0) -> dict[str, Any]:
        """Plain JSON. A caller that has kept the earlier stages, which never change, can leave them out."""
        return {
            "counters": [self.step, self.epoch, self.batch, self._epoch_step],
            "stages": [loop.state_dict() for loop in self.stages[first_stage:]],
            "inners": [loop.state_dict() for loop in self.inners],
            "finished": self.finished,
        }

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Cursor:
        cursor = cls()
        cursor.step, cursor.epoch, cursor.batch, cursor._epoch_step = state["counters"]
        cursor.stages = [Loop.from_state(loop) for loop in state["stages"]]
        cursor.inners = [Loop.from_state(loop) for loop in state["inners"]]
        cursor.finished = state["finished"]
        return cursor

    def _replay(self, loop: Loop, goal: Cursor) -> None:
        records, index = (goal.stages if len(loop.path) == 1 else goal.inners), loop.path[-1]
        if index >= len(records):  # A finished script has gained a loop: the goal is right here.
            goal.finished = False
            goal.stages.append(loop)
            return
        record = records[index]
        is_last_stage = record is goal.stages[-1]
        self._compare(loop, record, is_last_stage)
        loop.done, loop.datasets = record.done, record.datasets
        if is_last_stage and record.ending == "done" and _exceeds(loop.bound, record.bound):
            record.ending, goal.finished, self.extended = None, False, True
        if record.ending is not None:
            loop.record = record
            self.step, self.epoch, self.batch = record.seen
        elif loop.kind == "epochs" and goal.inner is not None:
            self.step = goal._epoch_step
        else:
            self.step, self.epoch, self.batch = goal.step, goal.epoch, goal.batch

    def _compare(self, loop: Loop, record: Loop, is_last_stage: bool) -> None:
        fits = loop.bound == record.bound
        # Without `steps=`, a batch loop is as long as its data, so None does not mean endless there.
        if is_last_stage and not fits and (loop.kind != "batches" or None not in (loop.bound, record.bound)):
            shrinks = self._may_shrink and record.ending is None and _exceeds(loop.bound, record.done)
            fits = shrinks or _exceeds(loop.bound, record.bound)
        was, now = (x.shape.get("batch_size") for x in (record, loop))
        others = [
            {key: x for key, x in one.shape.items() if key not in ("batch_size", "batches")} for one in (record, loop)
        ]
        is_resized = bool(was and now and was != now) and others[0] == others[1]
        loop.was = was if is_resized and record.done else None
        if not (
            fits and loop.kind == record.kind and (loop.shape == record.shape or (is_resized and self._may_shrink))
        ):
            where = Place(*loop.path[:3])  # type: ignore[arg-type]
            raise ResumeError(
                f"Cannot resume: at {where} the run had {record}, and the script now has {loop}. "
                "Only the bound of the last outermost loop may grow. Restore the loop and its data, "
                "use another folder, or pass fresh=True to move this run aside."
                + " To go on with the new batch size, put it in the config and name it in allow_change."
                * is_resized
            )

    def _refuse_unless_live(self, what: str) -> None:
        if self.goal is not None and not self.stages:
            raise ResumeError(f"The script ended without reaching any of the run's loops. {HOW_TO_EVALUATE}")
        if self.goal is not None:
            raise ResumeError(
                f"Cannot resume: {what.lower()} ended without reaching the checkpoint's place, "
                f"{self.goal.place}. Restore the loops as they were, keep what steers them in run.state, "
                "use another folder, or pass fresh=True to move this run aside."
            )


def _last_if_open(loops: list[Loop]) -> Loop | None:
    return loops[-1] if loops and loops[-1].ending is None else None


def _exceeds(bound: int | None, other: int | None) -> bool:
    """Whether one bound is beyond another, with None as endless."""
    return other is not None and (bound is None or bound > other)
