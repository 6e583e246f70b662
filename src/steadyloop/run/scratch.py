"""Set a Run up for the command that has launched its script. A normal run never imports this."""

from __future__ import annotations

import sys
from dataclasses import replace
from pathlib import Path

from steadyloop.checks.observers import Observer
from steadyloop.checks.verify_observer import VerifyObserver
from steadyloop.checks.visit_observer import Bystander, VisitObserver
from steadyloop.folder import lineage, redirect
from steadyloop.folder.skips import Skips
from steadyloop.run.options import RunOptions, SaveInterval


def into_scratch(root: Path, options: RunOptions) -> tuple[RunOptions, list[Observer]]:
    orders, folder = redirect.read_orders(root), options.folder
    if (visit := orders.get("visit")) is None:
        verifying = VerifyObserver(root, folder, options.fresh, options.fork_from.step if options.fork_from else 0)
        return options.in_scratch(redirect.claim(root, folder, options.fresh)), [verifying]
    # The command may name the run's folder of an earlier time, or make up a new one at each start.
    ids = [visit["id"], *[None] * visit["may_be_new"]]
    is_visited = str(folder.resolve()) in visit["folders"] or lineage.id_at(folder) in ids
    if not (is_visited and redirect.claim_prepared(folder, Path(visit["run"]))):
        passing = options.in_scratch(redirect.claim(root, folder, False))
        return replace(passing, stands_in_for=folder), [Bystander(root, folder)]
    # What the run did counts, and not what the script says today. Whoever launched this compares the configs.
    options = replace(
        options.in_scratch(Path(visit["run"])),
        save_every=SaveInterval(once=visit["save_at"]),
        skips=Skips.recorded(visit),
        fork_from=None,
        allow_change=["*"],
        allow_nonfinite=sys.maxsize,
        pauses=False,
    )
    observer = VisitObserver(root, visit, folder)
    if visit["probes"] is None:
        return options, [observer]
    from steadyloop.checks.probes.watching import observer_for

    return options, [observer, observer_for(visit["probes"], observer.report)]
