"""Find the checkpoint that a run continues from, and check that it may. This changes nothing in the folder."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadyloop.config.references import was_unresolved
from steadyloop.config.snapshot import Difference, differences, is_allowed
from steadyloop.errors import DamagedCheckpointError, ResumeError
from steadyloop.folder import lineage, skips
from steadyloop.folder.names import words_in
from steadyloop.folder.skips import Skips
from steadyloop.folder.writing import RunFolder
from steadyloop.run.cursor import HOW_TO_EVALUATE
from steadyloop.run.options import RunOptions

_ONLY_LOOKING = {"eval", "evaluate", "evaluation", "test", "validate", "predict", "inference", "infer"}


@dataclass(frozen=True)
class ResumePlan:
    """What rank 0 found in the folder."""

    next_serial: int
    changes: list[str]  # of the config, all of them allowed
    damaged: list[Path]
    checkpoint: Path | None = None
    ending: Path | None = None  # the end of the script, if the checkpoint holds a whole one
    stage_ends: dict[int, Path] = field(default_factory=dict)
    at_fork: bool = False  # It continues from where it was forked, so its last loop may be shorter than the parent's.

    @property
    def notice(self) -> str:
        title = "The fork differs from its parent in:" if self.at_fork else "The config has changed, as allowed:"
        return "\n".join([title, *self.changes])


def plan_resume(folder: RunFolder, options: RunOptions, warn: Callable[[str], None]) -> ResumePlan:
    saved, damaged = folder.checkpoints.choose()
    for path, reason in damaged.items():
        warn(f"Passing over {path.name}: {reason}")
    next_serial, step = folder.checkpoints.next_serial(), saved.step if saved else 0
    forks = [parent for parent in lineage.parents_of(folder.record) if parent.how != "copy"]
    at_fork = bool(forks) and forks[-1].step == step
    settled = folder.record if at_fork else None
    if saved is None:  # The run starts from the top. That must not replace a result.
        if folder.has_saved:
            raise ResumeError(
                f"Cannot resume {folder.path}: its checkpoints are gone, and it will not start afresh by itself. "
                "Restore them from a copy, or pass fresh=True to move this run aside."
            )
        old = folder.record if at_fork or folder.has_history() else None
        if old is not None:
            _check_seeding(folder, options)
        changes = _allowed_changes(old, options, settled) if old else []
        changes += _changed_skips(old, options, 0) if old else []
        return ResumePlan(next_serial, changes, list(damaged), at_fork=at_fork)
    _check_seeding(folder, options)
    changes, ending = _allowed_changes(saved.meta, options, settled), None
    changes += _changed_skips(folder.record, options, step)
    try:
        if (found := saved.ending()) is not None:
            found.files.verify()
            ending = found.path
    except DamagedCheckpointError as error:
        warn(f"Passing over the end of the run, and repeating its last lines: {error}")
    stage_ends = folder.checkpoints.stage_ends(saved.serial)
    return ResumePlan(next_serial, changes, list(damaged), saved.path, ending, stage_ends, at_fork)


def _changes(old: Mapping[str, Any], options: RunOptions) -> list[Difference]:
    changes = differences(old["config"], options.config)
    if old["seed"] != options.seed and not any(change.key == "seed" for change in changes):
        changes.append(Difference("seed", old["seed"], options.seed))
    return changes


def _allowed_changes(old: Mapping[str, Any], options: RunOptions, fork: Mapping[str, Any] | None) -> list[str]:
    """`fork` is the record of a run that continues from where it was forked. Its first start sets its config."""
    held = old if fork is None else fork
    asked = _changes(held, options) if fork is None or lineage.has_started(fork) else []
    unexplained = [change for change in asked if not was_unresolved(held["config"], change.key, change.new)]
    if refused := [change for change in unexplained if not is_allowed(change.key, options.allow_change)]:
        remedy = (
            f"Restore the old values, pass allow_change={[change.key for change in refused[:20]]} to continue "
            "with the new ones, use another folder, or pass fresh=True to move this run aside."
        )
        if switch := next(filter(_ends_training, refused), None):
            remedy = (
                f"{HOW_TO_EVALUATE} If the script still trains under this {switch.key!r}, leave that out of the config."
            )
        lines = "".join(f"  {change}\n" for change in refused[:20])
        raise ResumeError(f"Cannot resume {options.folder}: the config differs.\n{lines}{remedy}")
    return [str(change) for change in _changes(old, options)]


def _ends_training(change: Difference) -> bool:
    """Whether it looks like `--eval`, `--mode test` or `--no-train`."""
    words = words_in(change.key.rpartition(".")[2]) - {"do", "only", "is", "mode", "just"}
    if isinstance(change.new, str):
        return change.new.lower() in _ONLY_LOOKING
    is_switch = isinstance(change.new, bool) and len(words) == 1
    return is_switch and not words.isdisjoint(_ONLY_LOOKING if change.new else ("train", "training"))


def _check_seeding(folder: RunFolder, options: RunOptions) -> None:
    if folder.record is not None and (was := folder.record.get("reseed", True)) != options.reseed:
        raise ResumeError(
            f"Cannot resume {folder.path}: it was trained with reseed={was}, and the script now has reseed="
            f"{options.reseed}, which draws other random numbers. Pass reseed={was}, use another folder, or pass "
            "fresh=True to move this run aside."
        )


def _changed_skips(record: Mapping[str, Any] | None, options: RunOptions, step: int) -> list[str]:
    """Those after the checkpoint's `step` are free. The earlier ones are history, which the script need not repeat."""
    was, now = Skips.recorded(record), options.skips
    if (asked := was.between(0, step) | now.between(0, step)) != was.between(0, step):
        first = next(first for first, last in asked.spans if was.between(first - 1, last).spans != ((first, last),))
        while first in was:
            first = next(last for _, last in was.spans if last >= first) + 1
        raise ResumeError(
            f"Cannot resume {options.folder}: {skips.NAME} has step {first}, which the run has already trained on, "
            f"since it continues from step {step}. To leave that step out, go back first with: steadyloop rewind "
            f"{shlex.quote(str(options.folder))} --to {first - 1}. Or take it out of {skips.NAME}."
        )
    was, now = was.between(step), now.between(step)
    return [] if was == now else [f"{skips.NAME}: {was} -> {now}"]
