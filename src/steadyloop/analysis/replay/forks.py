"""Fork a run at any step, or rewind it to one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steadyloop.analysis.relaunch import agrees
from steadyloop.analysis.replay.result import Replay
from steadyloop.analysis.replay.visitor import Command, Visitor
from steadyloop.errors import FolderError, ResumeError, UsageError
from steadyloop.folder import lineage, lock, record
from steadyloop.folder.branching import Layout, Point
from steadyloop.folder.forking import place, require_apart
from steadyloop.folder.timeline import Timeline
from steadyloop.folder.writing import BRANCHING, MOVING, RunFolder, content_of


@dataclass
class Fork:
    """A run that `fork` or `rewind` has made."""

    folder: Path
    parent: Path  # where the run that it came from lies now
    step: int
    replay: Replay | None = None  # if the parent had no checkpoint at that step
    notes: list[str] = field(default_factory=list)


def fork(
    folder: str | os.PathLike[str],
    new: str | os.PathLike[str],
    at: int,
    *,
    command: Command | None = None,
    yes: bool = False,
    scratch: str | os.PathLike[str] | None = None,
    ignore: Sequence[str] = (),
    verbose: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Fork:
    """Make a new run with the history and the whole state of another at a step. Start the script on it to train on.

    Its first start may change the config. Checkpoints are shared by hard links, so the parent may be deleted.

    Args:
        folder: The parent's folder, which is only read.
        new: The fork's folder. It must be absent or empty.
        at: The last step that the two share. If no checkpoint is there, the script is replayed to get one.
        command: What starts the parent's script. This and the following are as for `replay`.
        yes: Run the recorded command without asking.
        scratch: Where to make the temporary folder.
        ignore: Logged names or patterns that need not repeat.
        verbose: Show the script's output on stderr.
        progress: Called with a line of text now and then.

    Returns:
        The fork's `folder`, its `parent` and `step`, and any `notes`.

    >>> fork("runs/a", "runs/branch", 3).step
    3
    """
    if not isinstance(new, (str, os.PathLike)):
        raise UsageError(f"new is {new!r}. Pass a folder for the fork, such as 'runs/branch'.")
    home = Path(new).expanduser()
    with contextlib.ExitStack() as stack:
        with Visitor(
            folder, command=command, yes=yes, scratch=scratch, ignore=ignore, verbose=verbose, progress=progress
        ) as visitor:
            timeline = visitor.timeline
            at = timeline.require_step("at", at, 0)
            require_apart(timeline.folder, home)
            made = Fork(home, timeline.folder, at)
            if not (home / BRANCHING).exists():
                _require_empty(home)
            layout = None if _is_made(home, timeline, at) else _reach(visitor, made)
            target = RunFolder(home)
            stack.callback(target.close)
            if layout is not None and not _is_made(home, timeline, at):
                _require_empty(home)
                made.notes += place(layout, target, "fork")
        target.end_branch()  # Last of all. Until then the same command finds its work done, and not in its way.
    return made


def _require_empty(home: Path) -> None:
    if home.is_file() or (home.is_dir() and content_of(home)):
        raise FolderError(
            f"{home} exists already, and a fork replaces nothing. Choose a new folder, or remove that one."
        )


def _is_made(home: Path, timeline: Timeline, step: int) -> bool:
    """Whether a command that was killed has got far enough for the folder to complete this fork by itself."""
    for folder in (home, home / BRANCHING) if (home / BRANCHING).exists() else ():
        if (folder / record.NAME).exists():
            parents = lineage.parents_of(record.read_record(folder))[-1:]
            if [(x.id, x.step) for x in parents] != [(record.identity_of(timeline.record), step)]:
                raise FolderError(f"{home} holds another fork already. Choose a new folder, or remove that one.")
            return True
    return False


def _reach(visitor: Visitor, made: Fork) -> Layout:
    """A checkpoint at the fork's step, from the run or else from a replay."""
    timeline, step = visitor.timeline, made.step
    point = Point(timeline.newest_up_to(step))
    if point.step != step:
        # If the run has nothing to compare at that step, the next thing that it has shows what came before.
        trip = visitor.go(timeline.next_evidence(step) or step, since=step, save_at=step)
        made.replay = replay = trip.replay
        if replay.outcome not in ("same", "unchecked") or trip.changes or trip.saved is None:
            cause = "the replay had another config. A fork changes its config at its own first start"
            cause = cause if trip.changes else "the replay did not lead to the original's state there"
            raise ResumeError(
                f"Cannot go back to step {step} of {timeline.folder}, and nothing was changed: {cause}.\n{replay}\n"
                f"Or choose a step that needs no replay. {timeline.kept_steps(step)}."
            )
        point = trip.saved
    layout = Layout(timeline, point, made.folder / BRANCHING, lasting=True)
    layout.verify()
    return layout


def rewind(
    folder: str | os.PathLike[str],
    to: int,
    *,
    mirror: str | os.PathLike[str] | None = None,
    command: Command | None = None,
    yes: bool = False,
    scratch: str | os.PathLike[str] | None = None,
    ignore: Sequence[str] = (),
    verbose: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Fork:
    """Take a run back to a step: move it aside, as `fresh` does, and put its fork at that step in its place.

    Args:
        folder: The run's folder. It must not be running.
        to: The last step to keep. If no checkpoint is there, the script is replayed to get one.
        mirror: The run's mirror, to bring along now. By default the recorded one, once you have agreed to it.
        command: What starts the script. This and the following are as for `replay`.
        yes: Use the recorded command and mirror without asking.
        scratch: Where to make the temporary folder.
        ignore: Logged names or patterns that need not repeat.
        verbose: Show the script's output on stderr.
        progress: Called with a line of text now and then.

    Returns:
        The rewound run. Its `parent` is where the earlier one lies now.

    >>> rewind("runs/a", 0).parent.name
    'a.old-1'
    """
    home = Path(folder).expanduser() if isinstance(folder, (str, os.PathLike)) else None
    if home is not None:
        require_at_rest(home, "rewind")
        if (home / BRANCHING).exists() or (home / MOVING).exists():
            RunFolder(home).close()  # It completes what a kill has cut short.
    with Visitor(
        folder, command=command, yes=yes, scratch=scratch, ignore=ignore, verbose=verbose, progress=progress
    ) as visitor:
        timeline = visitor.timeline
        to, last = timeline.require_step("to", to, 0), lineage.parents_of(timeline.record)[-1:]
        is_there = [(x.how, x.step) for x in last] == [("rewind", to)] and not lineage.has_started(timeline.record)
        made = Fork(timeline.folder, Path(last[0].folder) if is_there else timeline.folder, to)
        layout = None if is_there else _reach(visitor, made)
        with contextlib.closing(RunFolder(timeline.folder)) as target:
            if target.record != timeline.record:
                raise FolderError(f"{timeline.folder} was started meanwhile, so nothing was changed. Rewind it again.")
            if layout is not None:
                made.parent = target.next_aside()
                if (linked := target.checkpoints.path).is_symlink():
                    made.notes.append(f"{linked} was a link, which has moved aside too. The new one is a plain folder.")
                made.notes += place(layout, target, "rewind")
            target.end_branch()
            made.notes += _bring_mirror_along(target, timeline, mirror, yes)
    return made


def require_at_rest(folder: Path, verb: str) -> None:
    if lock.is_locked(folder):
        raise FolderError(f"{folder} is running now, so nothing was changed. Stop the job, and then {verb} it.")


def _bring_mirror_along(target: RunFolder, was: Timeline, given: str | os.PathLike[str] | None, yes: bool) -> list[str]:
    """Or a machine with an empty disk would continue from the future that was just left."""
    recorded = next((x["mirror"] for x in reversed(was.record["starts"]) if isinstance(x.get("mirror"), str)), None)
    if (url := given or recorded) is None or (not given and lineage.original_of(was.folder, was.record)):
        return []
    later = (
        f"The mirror {recorded or 'of the run'} has not been rewound. The next start from this folder does that, and "
        "so does the same command with --mirror URL. Until then, a start with an empty folder gets the earlier run."
    )
    with contextlib.suppress(UsageError):
        yes = bool(given) or yes or agrees(f"Rewind the mirror {url} too?")
    if not yes or target.record is None:
        return [later]
    from steadyloop.folder.mirror import Mirror

    notes: list[str] = []
    try:
        copy = Mirror(url, target.path, lambda text, level: notes.append(text))
    except (UsageError, ImportError) as error:
        return [str(error), later]
    if (holder := copy.holder()) not in (*lineage.rewound_from(target.record), target.record["id"]):
        return [f"The mirror {copy.label} {'holds another run' if holder else 'is empty or out of reach'}.", later]
    copy.close(wait=True)
    return notes or [f"The mirror {copy.label} is rewound too, and keeps its earlier copy."]
