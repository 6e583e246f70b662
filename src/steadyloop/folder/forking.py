"""Turn a point in one run into a new run: for `Run(fork_from=)`, and for the commands fork and rewind."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from steadyloop.errors import ResumeError, UsageError, whole_number
from steadyloop.folder import lineage, redirect
from steadyloop.folder.branching import Layout, Point
from steadyloop.folder.timeline import Timeline
from steadyloop.folder.writing import BRANCHING, RunFolder


class ForkFrom(NamedTuple):
    folder: Path
    step: int

    @classmethod
    def parse(cls, given: Any) -> ForkFrom:
        if not (isinstance(given, (tuple, list)) and len(given) == 2 and isinstance(given[0], (str, os.PathLike))):
            raise UsageError(f"fork_from is {given!r}. Pass a run's folder and a step, such as ('runs/a', 6000).")
        return cls(Path(given[0]).expanduser().absolute(), whole_number("The step in fork_from", given[1], 0))

    def layout(self, home: Path) -> Layout:
        """Checks that the fork can be made, and writes nothing."""
        timeline = Timeline(redirect.follow(self.folder))
        require_apart(timeline.folder, home)
        point = Point(timeline.newest_up_to(self.step))
        if point.step != self.step:
            raise ResumeError(
                f"Cannot fork {self.folder} at step {self.step}, where it has no checkpoint. "
                f"{timeline.kept_steps(self.step)}. Choose a step that has one, or let `steadyloop fork RUN NEW --at "
                f"{self.step}` replay the script to that step."
            )
        layout = Layout(timeline, point, home / BRANCHING, lasting=True)
        layout.verify()
        return layout

    def require_made(self, home: Path, record: Mapping[str, Any]) -> None:
        """A folder that holds some other run must not pass for the fork. The parent may have gone or moved since."""
        source = redirect.follow(self.folder)
        present, names = lineage.id_at(source), (self.folder.resolve(), source.resolve())
        for parent in lineage.parents_of(record):
            is_named = present in (None, parent.id) or Path(parent.folder) in names
            if parent.how == "fork" and parent.step == self.step and is_named:
                return
        raise ResumeError(
            f"{home} holds a run that was not forked from {self.folder} at step {self.step}. Use another folder for "
            "the fork, drop fork_from to resume that run, or pass fresh=True to move it aside."
        )


def require_apart(source: Path, home: Path) -> None:
    if home.resolve().is_relative_to(source.resolve()):
        raise UsageError(f"A fork of {source} cannot lie in that folder. Give it one of its own, such as {source}-b.")


def place(layout: Layout, folder: RunFolder, how: lineage.How) -> list[str]:
    """Make the folder hold the fork. Returns what the user should know."""
    parent = folder.next_aside() if how == "rewind" else layout.timeline.folder.resolve()
    folder.branch(lambda: layout.write(how, folder.path.resolve(), parent))
    copied = f"Copied {layout.copied / 1e6:,.1f} MB of checkpoints, since no hard link can be made there."
    return layout.notes + [copied] * bool(layout.copied)
