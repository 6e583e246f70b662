"""Find and summarize runs, without torch and without reading whole histories."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steadyloop.errors import FolderError, SteadyloopError, whole_number
from steadyloop.folder import history, record
from steadyloop.folder.checkpoints import CheckpointDirectory, SavedCheckpoint
from steadyloop.folder.digest import number, read_digest, watched_in
from steadyloop.folder.heartbeat import read_beat
from steadyloop.folder.lineage import Parent
from steadyloop.folder.links import require_regular
from steadyloop.folder.reading import RunView, read_run
from steadyloop.trackers.protocol import POSITION_KEYS, flatten

DEPTH = 4  # levels below a folder in which runs are looked for
TAIL_BYTES = 64 * 1024  # how much of a history's end is searched for its last row


@dataclass
class Summary:
    """A run's status, progress, config and latest metrics."""

    folder: Path
    status: str  # one of `read_run`'s, "stalled" for a running one that makes no progress, or "unreadable"
    step: int = 0
    progress: str = ""  # in the latest outermost loop, such as "epoch 3/10"; empty before the first checkpoint
    watched: str | None = None  # the metric given as `maximize` or `minimize`
    maximize: bool = False
    best: float | None = None
    config: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    last: dict[str, float] = field(default_factory=dict)  # the latest value of each logged name
    starts: int = 0
    updated: float | None = None  # Unix time of the latest activity
    problem: str | None = None  # what could not be read
    seconds_since_step: float | None = None  # while it is running or stalled
    check: str | None = None  # the verdict on the latest resume, or "differs" if any that was kept had that
    parent: Parent | None = None  # the run that it was forked, rewound or copied from
    best_step: int | None = None  # of the first row of the history that has `best`
    attached: dict[str, float] = field(default_factory=dict)  # each attached name's value at its highest step
    attached_at: dict[str, int] = field(default_factory=dict)  # and that step


def find_runs(folder: str | os.PathLike[str], depth: int = DEPTH) -> list[Path]:
    """The run folders at or up to `depth` levels below a folder, sweeps' trials included, in order of name.

    It looks neither into runs nor into hidden folders. Links are followed, and each run is listed once.
    """
    root = Path(folder).expanduser()
    whole_number("depth", depth, 0)
    if not os.path.isdir(root):  # noqa: PTH112 (Path.is_dir raises where it may not look.)
        raise FolderError(f"{root} is not a folder. Check the path.")
    found: list[Path] = []
    seen: set[tuple[int, int] | Path] = set()
    level = [root]
    for remaining in range(depth, -1, -1):
        below: list[Path] = []
        for path in level:
            try:
                stat = path.stat()
                if (identity := (stat.st_dev, stat.st_ino) if stat.st_ino else path.resolve()) in seen:
                    continue
                seen.add(identity)
                if (path / record.NAME).is_file():
                    found.append(path)
                elif remaining:
                    with os.scandir(path) as entries:
                        below += (path / x.name for x in entries if not x.name.startswith(".") and _is_folder(x))
            except OSError as error:
                if path == root:
                    raise FolderError(f"Cannot list {root}: {error.strerror}. Check its permissions.") from error
        level = sorted(below, key=lambda path: (os.path.islink(path), path))  # noqa: PTH114
    return sorted(found)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def list_runs(folder: str | os.PathLike[str] = ".", depth: int = DEPTH) -> list[Summary]:
    """Return a summary of each run under a folder, by path. A damaged run gets the status "unreadable".

    Args:
        folder: Where to look.
        depth: How many levels of subfolders to search.

    >>> [(run.folder.name, run.status, run.step) for run in list_runs("runs")]
    [('a', 'finished', 3), ('b', 'finished', 3)]
    """
    return [summarize_or_explain(path) for path in find_runs(folder, depth)]


def summarize_or_explain(folder: Path) -> Summary:
    try:
        return summarize(folder)
    except SteadyloopError as error:
        return Summary(folder, "unreadable", problem=str(error))


def section(entry: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A part of a record that anything may have edited, or an empty one."""
    return entry[name] if isinstance(entry.get(name), dict) else {}


def last_end(starts: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """How the latest start ended. It is empty if that has not ended, or if there is none."""
    return section(starts[-1], "end") if starts else {}


def summarize(folder: str | os.PathLike[str], memory: dict[str, Any] | None = None) -> Summary:
    """Sum up a run from run.json, its newest checkpoint's manifest and the rows since the history's digest.

    A `memory`, empty at first, spares the next call the rows that this one has read.
    """
    run = read_run(folder)
    summary = Summary(run.folder, run.status, config=run.config, seed=run.seed, starts=len(run.starts))
    summary.parent = run.lineage[-1] if run.lineage else None

    def note(path: Path, error: Exception) -> None:
        if path.exists():  # A live run may have rotated it away.
            summary.problem = str(error)

    saved = next((saved for saved in CheckpointDirectory(run.folder).newest_first(note) if saved.resumable), None)
    start = run.starts[-1] if run.starts else {}
    end = section(start, "end")
    verdicts = [str(x["check"]) for x in run.starts if "check" in x and (x is start or not x.get("undone"))]
    summary.check = "differs" if "differs" in verdicts else next(reversed(verdicts), None)
    row = _last_row(run.folder / history.NAME)
    steps = (row.get("step"), end.get("step"), saved and saved.step)
    summary.step = max((step for step in steps if type(step) is int), default=0)
    times = (row.get("time"), start.get("time"), end.get("time"), saved and saved.meta.get("time"))
    summary.updated = max((x for x in times if isinstance(x, (int, float)) and 0 < x < 2**35), default=None)
    if run.status == "running" and (beat := read_beat(run.folder)):
        now = time.time()
        summary.status = "stalled" if now >= beat.stalled_at else summary.status
        summary.seconds_since_step = round(max(0.0, now - beat.reached), 1)
        # The history is ahead of the beat by a moment, or by the steps that a resume has yet to cut off.
        summary.step, summary.updated = max(summary.step, beat.step), max(summary.updated or 0, beat.reached)
    if saved is not None:
        try:
            summary.progress = _progress(saved, summary.step, row)
        except (LookupError, TypeError, ValueError) as error:
            summary.problem = f"{saved.path} is not a checkpoint of a run ({error!r})."
    _add_values(summary, run, [saved.meta] if saved else [], memory)
    _add_attached(summary, run)
    return summary


def _last_row(path: Path) -> dict[str, Any]:
    try:
        if not require_regular(path).exists():
            return {}
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for length in (TAIL_BYTES >> 5, TAIL_BYTES, history.MAX_LINE_BYTES):
                offset = file.seek(max(0, size - length))
                for line in reversed(file.read(length).splitlines()[1 if offset else 0 :]):
                    if rows := history.skim_lines(line):
                        return rows[-1]
    except OSError as error:
        raise FolderError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    return {}


def _progress(saved: SavedCheckpoint, step: int, row: Mapping[str, Any]) -> str:
    if not (stages := saved.meta["cursor"]["stages"]):
        return ""
    loop = stages[-1]
    done, bound = loop["done"], _pass_length(loop["shape"]) if loop["bound"] is None else loop["bound"]
    if loop["ending"] is not None and step > saved.step:
        return ""  # A later loop has begun, whose length no checkpoint has recorded yet.
    if loop["ending"] is None and loop["kind"] == "epochs":
        done = max(done, row.get("epoch", 0)) + 1
    elif loop["ending"] is None:
        done += step - saved.step
    unit = "epoch" if loop["kind"] == "epochs" else "step"
    text = f"{unit} {min(done, bound)}/{bound}" if bound else f"{unit} {done}"
    return text if len(stages) == 1 else f"loop {len(stages)}, {text}"


def _pass_length(shape: dict[str, Any]) -> Any:
    if "sampler" in shape or "batch_sampler" in shape:  # It may draw more or fewer samples than the dataset has.
        return shape.get("batches")
    if (samples := shape.get("samples")) and (size := shape.get("batch_size")):
        return samples // size if shape.get("drop_last") else -(-samples // size)
    return None


def _add_values(summary: Summary, run: RunView, metas: list[dict[str, Any]], memory: dict[str, Any] | None) -> None:
    summary.watched, summary.maximize = watched = watched_in(run.starts, metas)
    digest = read_digest(run.folder, *watched, metas, memory)
    summary.last, summary.best, summary.best_step = digest.last, digest.best, digest.best_step
    if summary.best is None and metas and watched_in([], metas) == watched:  # The history may have lost its rows.
        summary.best = number(metas[0]["watch"]["best"])


def _add_attached(summary: Summary, run: RunView) -> None:
    try:
        for row in run.attached:
            for name in (name for name in row if name not in POSITION_KEYS):
                summary.attached[name], summary.attached_at[name] = float(row[name]), row["step"]
    except FolderError as error:
        summary.problem = str(error)


def flat_config(summary: Summary) -> dict[str, Any]:
    """A run's settings by dotted name. Its seed is among them, unless the config has a setting of that name."""
    flat = flatten(summary.config)
    return flat if "seed" in flat or summary.seed is None else flat | {"seed": summary.seed}


def varying_config(summaries: Sequence[Summary]) -> dict[str, list[Any]]:
    """The dotted settings on which the runs disagree, each with one value per run: None where it is not set."""
    flats = [flat_config(summary) for summary in summaries]
    readable = [flat for flat, summary in zip(flats, summaries, strict=True) if summary.status != "unreadable"]
    spellings: dict[str, list[str]] = {}
    for flat in readable:
        for name, value in flat.items():
            plain = int(value) if isinstance(value, float) and value.is_integer() else value
            spellings.setdefault(name, []).append(json.dumps(plain, sort_keys=True))
    varying = [name for name, seen in spellings.items() if len(seen) < len(readable) or len(set(seen)) > 1]
    return {name: [flat.get(name) for flat in flats] for name in varying}
