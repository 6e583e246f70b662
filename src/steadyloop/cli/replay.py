"""`steadyloop replay`: run a script again up to one of a run's steps."""

from __future__ import annotations

import argparse
import dataclasses

from steadyloop.cli.common import show, show_json
from steadyloop.cli.visiting import SCRATCH, add_visit_arguments, show_text, visiting

SUMMARY = "compute a step again, to debug it or to get its batch"
DESCRIPTION = (
    "Run the script from the newest checkpoint before a step, and compare each row with the history.\n"
    f"{SCRATCH}\n"
    "Exits with 0 if nothing differs, 1 if the replay differs or fails, and 2 if it cannot be made."
)
EXAMPLES = [
    "runs/a --step 41300 --pdb",
    "runs/a --step 41300 --batch batch.pt",
    "runs/a --from 41000 --step 41300 --rows rows.jsonl",
    "runs/a --step 41300 -- torchrun --nproc-per-node 2 train.py",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(error_status=2)
    add = parser.add_argument
    add("--step", type=int, required=True, metavar="N", help="the last step to replay, as the history numbers it")
    add("--from", dest="since", type=int, metavar="M", help="replay at least the steps from M on")
    add("--pdb", action="store_true", help="open the debugger in your loop as step N begins")
    add("--rank", type=int, default=0, help="the rank on which --pdb stops (default: 0)")
    add("--batch", metavar="FILE", help="write step N's batch and its dataset indices, for torch.load")
    add("--rows", metavar="FILE", help="write the replayed rows, with any newly logged names, as JSON Lines")
    add("--force", action="store_true", help="go on and write the files even if the replay differs")
    add("--json", action="store_true", help="print JSON")
    add_visit_arguments(parser)


def execute(arguments: argparse.Namespace) -> int:
    from steadyloop.analysis.replay.stepping import replay

    given = {name: getattr(arguments, name) for name in ("since", "pdb", "rank", "batch", "rows", "force")}
    with visiting(arguments) as options:
        result = replay(arguments.folder, arguments.step, **given, **options)
    if arguments.json:
        show_json(dataclasses.asdict(result))
    else:
        show_text(result)
        if result.indices is not None:
            shown = ", ".join(map(str, result.indices[:32])) + ", ..." * (len(result.indices) > 32)
            show(f"The batch of step {result.last} has the dataset indices {shown}")
    return int(result.outcome not in ("same", "unchecked"))
