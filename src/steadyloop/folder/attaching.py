"""`attach`: add results to a run, apart from the history that a resume repeats."""

from __future__ import annotations

import contextlib
import numbers
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from steadyloop.errors import ArgumentTypeError, FolderError, UnstorableError, UsageError, whole_number
from steadyloop.folder import attached, history, lineage, pending, redirect
from steadyloop.folder.digest import read_digest, watched_in
from steadyloop.folder.reading import RunView
from steadyloop.folder.timeline import Timeline

_MAX_NESTING = 16
_EXAMPLE = "as in sl.attach('runs/a', {'test/acc': 0.91})"


def attach(folder: str | os.PathLike[str], values: Mapping[str, Any], step: int | str | None = None) -> None:
    """Add results to a run, such as a test score. This is safe while the run trains, and from several processes.

    They are kept apart from the history that a resume repeats, and shown with it. Under `verify` and in a replay they
    go to the scratch folder, or nowhere.

    Args:
        folder: The run folder.
        values: Numbers, one-element tensors, `Mean`s, and dicts of these, by name. A name that the step has already
            gets the new value.
        step: The step whose weights gave them, or a checkpoint: "last", "best", or a name given to `run.save`. By
            default the last checkpoint's step, or the present step in the process that has the run open.

    >>> import steadyloop as sl
    >>> sl.attach("runs/a", {"test/acc": 0.91})
    >>> row = sl.read_run("runs/a").attached[-1]
    >>> row["step"], row["test/acc"]
    (3, 0.91)
    """
    if not isinstance(folder, (str, os.PathLike)):
        raise ArgumentTypeError(f"attach takes a run's folder first, {_EXAMPLE}, not a {type(folder).__name__}.")
    if not isinstance(values, Mapping):
        raise ArgumentTypeError(f"attach takes a dict of names and values, {_EXAMPLE}, not a {type(values).__name__}.")
    pairs = list(_numbers(values))
    if not pairs or len(named := dict(pairs)) < len(pairs):
        raise UsageError(f"attach got {'a name twice' if pairs else 'no values'}. Give each name once, {_EXAMPLE}.")
    path = redirect.follow(Path(folder).expanduser())
    if (root := redirect.scratch()) is not None and not path.resolve().is_relative_to(root.resolve()):
        return
    identity, run = lineage.id_at(path), RunView(path)
    if (present := pending.open_run(path)) and not present.has_own_weights():
        if new := sorted(set(named).difference(*run.attached)):
            warnings.warn(
                f"{new} are not attached, since a resume may not have the run's weights at this place. Attach them "
                "after the last loop, or outside the run.",
                stacklevel=2,
            )
        return
    written = attached.write_row(path, _step_of(run, step), named)
    if written and lineage.id_at(path) != identity:
        written.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            written.parent.rmdir()
        raise FolderError(f"The run in {path} was moved aside meanwhile. Attach the results to it in its new place.")
    start = run.starts[-1] if run.starts else {}
    if written and run.status != "running" and "mirror" in start and "inherited" not in start:
        warnings.warn(
            f"{path} is not running, so its mirror lacks these results until the run's command is run again.",
            stacklevel=2,
        )


def _step_of(run: RunView, step: int | str | None) -> int:
    if step is None and (present := pending.open_run(run.folder)):
        return present.row_step()
    if step is None and not any(saved.resumable for saved in run.checkpoints):
        raise UsageError(f"{run.folder} has no checkpoint yet that the results could belong to. Pass step=.")
    if step is None or isinstance(step, str):
        at = run.read("last" if step is None else step, lambda saved: saved.step)
        return _row_of_best(run, at) if step == "best" else at
    # The folder of a live run is a moment behind.
    return (whole_number if run.status == "running" else Timeline(run.folder).require_step)("step", step, 0)


def _row_of_best(run: RunView, step: int) -> int:
    """Weights that were saved within an iteration belong to the row at its end."""
    metas = [saved.meta for saved in run.checkpoints if saved.resumable][-1:]
    digest = read_digest(run.folder, *watched_in(run.starts, metas), metas)
    return step + (digest.best_step == step + 1)


def _numbers(values: Mapping[Any, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, float]]:
    if depth > _MAX_NESTING:
        raise UsageError(f"The values under {prefix!r} are nested more than {_MAX_NESTING} deep. Flatten them.")
    for key, value in values.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{name}/", depth + 1)
        elif not name or name in history.POSITION:
            raise UsageError(f"Cannot attach a value named {name!r}. Give it another name, and pass a step as step=.")
        else:
            yield name, _number(name, value)


def _number(name: str, value: Any) -> float:
    with contextlib.suppress(UnstorableError, OverflowError):
        if isinstance(value, numbers.Real):
            return float(value)
        from steadyloop.metrics import rows  # Plain numbers need no torch.

        rows.resolve([cells := {name: rows.capture(name, value)}])
        return float(rows.value_of(cells[name]))
    found = f"of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"{value!r:.40}"
    raise UnstorableError(
        f"Cannot attach {name!r}: it is a {type(value).__name__} {found}. Attach a real number, a one-element tensor, "
        "a Mean, or a dict of these. Write anything else to a file of your own in the run folder."
    )
