"""Replay a run up to one of its steps."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from steadyloop.analysis.replay.result import Replay
from steadyloop.analysis.replay.visitor import Command, Visitor
from steadyloop.atomic import atomic_path
from steadyloop.errors import UsageError, whole_number
from steadyloop.folder import history
from steadyloop.folder.writing import writing_to


def replay(
    folder: str | os.PathLike[str],
    step: int,
    *,
    since: int | None = None,
    pdb: bool = False,
    rank: int = 0,
    batch: str | os.PathLike[str] | None = None,
    rows: str | os.PathLike[str] | None = None,
    force: bool = False,
    command: Command | None = None,
    yes: bool = False,
    scratch: str | os.PathLike[str] | None = None,
    ignore: Sequence[str] = (),
    verbose: bool = False,
    progress: Callable[[str], None] | None = None,
) -> Replay:
    """Run a script again from the newest checkpoint before a step, and compare each row with the history.

    The Run goes to a scratch folder, with its trackers and mirror off, and the run itself is only read. Files that
    the script writes outside `run.folder` are written as usual.

    Args:
        folder: The run's folder.
        step: The last step to replay, numbered as in the history.
        since: Replay at least the steps from this one on.
        pdb: Open the debugger in the script's loop as `step` begins.
        rank: The rank on which `pdb` stops.
        batch: A file for `torch.load`, which gets the step's "batch" and its dataset "indices".
        rows: A JSON Lines file, which gets the replayed rows from `since` on, with any newly logged names.
        force: Go on, and write those files, even if the replay differs from the original.
        command: What starts the script. By default the recorded command, once you have agreed to it.
        yes: Run the recorded command without asking.
        scratch: Where to make the temporary folder. By default beside the run.
        ignore: Logged names or patterns that need not repeat, such as timings.
        verbose: Show the script's output on stderr.
        progress: Called with a line of text now and then.

    Returns:
        A result that is true only if the steps gave the original's bits, and prints as the finding.

    >>> replay("runs/a", 41300, batch="batch.pt", command=["python", "train.py"])  # doctest: +SKIP
    """
    with Visitor(
        folder, command=command, yes=yes, scratch=scratch, ignore=ignore, verbose=verbose, progress=progress
    ) as visitor:
        timeline = visitor.timeline
        step = timeline.require_step("step", step, 1, or_next=True)
        if since is not None and whole_number("The step to replay from", since, 0) > step:
            raise UsageError(f"Cannot replay from step {since} to step {step}. Give the earlier one first.")
        if pdb and step in timeline.skips:
            raise UsageError(f"The run skipped step {step}, so none of the script's lines ran. Choose another step.")
        size = next(timeline.spans(step - 1, step)).start.get("world_size", 1)
        if whole_number("rank", rank, 0) >= size:
            raise UsageError(f"rank is {rank}, but step {step} ran on the ranks 0 to {size - 1}. Pass one of those.")
        batch_file, rows_file = (_output(name, timeline.folder) for name in (batch, rows))
        begin = None if since is None else max(since, 1)
        trip = visitor.go(step, since=begin, patient=force, batch=bool(batch_file), pdb=rank if pdb else None)
        result = trip.replay
        if (batch_file or rows_file) and result.outcome in ("differs", "failed") and not force:
            result.notes.append("No file was written. To have it all the same, add --force.")
            return result
        if batch_file and trip.batch:
            with writing_to(batch_file), atomic_path(batch_file) as temporary:
                shutil.copyfile(trip.batch, temporary)
        elif batch_file:
            result.notes.append(f"{batch_file} was not written, since the script did not get that batch.")
        if rows_file:
            numbers = ({name: x for name, x in row.items() if not isinstance(x, dict)} for row in trip.rows)
            with writing_to(rows_file), atomic_path(rows_file) as temporary:
                history.write_rows(temporary, (row for row in numbers if (since or 0) <= row["step"] <= step))
        return result


def _output(name: str | os.PathLike[str] | None, run: Path) -> Path | None:
    """Checked before the replay, which may take hours."""
    if name is None:
        return None
    path = Path(name).expanduser().absolute()
    if path.resolve().is_relative_to(run.resolve()):
        raise UsageError(f"{name} lies within {run}, which a replay does not change. Write it elsewhere.")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise UsageError(f"Cannot write {name}. Name a file in a folder that exists, and that you may write to.")
    return path
