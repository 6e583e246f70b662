"""`steadyloop thin`: show what a run's checkpoints cost, and delete some."""

from __future__ import annotations

import argparse
from pathlib import Path

from steadyloop.cli.common import show, show_table

SUMMARY = "free disk space by deleting some of a run's checkpoints"
DESCRIPTION = (
    "Show what each checkpoint costs, and after asking delete those that Run(keep=, keep_every=) would not keep.\n"
    "The last, the best and named ones always stay."
)
EXAMPLES = ["runs/a", "runs/a --keep 1 --keep-every 10000", "runs/a --dry-run"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="RUN", help="the run's folder")
    add(
        "--keep",
        type=lambda text: int(text) if text.isdecimal() else text,
        default="thinned",
        metavar="N",
        help="how many recent ones stay, or 'thinned' for older ones too, ever more sparsely (default: thinned)",
    )
    add("--keep-every", type=int, metavar="N", help="those at multiples of step N stay as well")
    add("--dry-run", action="store_true", help="only show")
    add("-y", "--yes", action="store_true", help="do not ask")


def execute(arguments: argparse.Namespace) -> int:
    from steadyloop.analysis.relaunch import agrees
    from steadyloop.analysis.thinning import carry_out, plan_thinning

    folder, rules = Path(arguments.folder).expanduser(), (arguments.keep, arguments.keep_every)
    plan = plan_thinning(folder, *rules)
    rows = [
        [
            x.path.name,
            _megabytes(x.size),
            _megabytes(x.size - x.own),
            "stays" if x.stays else "goes" + ", though keep_every kept it" * x.is_kept,
        ]
        for x in plan.checkpoints
    ]
    show_table([["checkpoint", "size", "shared with forks", ""], *rows])
    what = f"{len(plan.deleted)} of {len(rows)} checkpoints, which frees {_megabytes(plan.freed)}"
    if arguments.dry_run:
        show(f"This would delete {what}.")
        return 0
    if plan.deleted and not arguments.yes and not agrees(f"Delete {what}?"):
        show("Nothing was deleted. --keep and --keep-every choose other checkpoints.")
        return 1
    carry_out(folder, plan, lambda: plan_thinning(folder, *rules, is_ours=True))
    show(f"Deleted {what}.")
    return 0


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.2f} MB"
