"""Run one job through steadyloop, a hand-written loop, Lightning, Fabric, Accelerate and Ignite, and compare them.

The first run installs them into an environment of their own. The tables go to stdout, as Markdown. Needs Linux.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import correctness
import cost
from processes import CONTENDERS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
PEERS = ("lightning", "fabric", "accelerate", "accelerate-skip", "ignite")
PACKAGES = ("steadyloop", "torch", "lightning", "accelerate", "torchdata", "pytorch-ignite", "torchmetrics")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def parse() -> argparse.Namespace:
    names = [name for name in CONTENDERS if name != "bare"]
    groups = {"correctness": list(correctness.ROWS), "cost": list(cost.ROWS)}
    rows = [row for group in groups.values() for row in group]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=[*groups, *rows], default=rows, metavar="ROW", help=", ".join([*groups, *rows]))
    add("--contender", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--rounds", type=int, help="of each step row, for steadier ratios than its 7 or 11 give")
    add("--quick", action="store_true", help="one small round of each cost row, to check that it runs")
    add("--env", type=Path, default=HERE / ".venv", help="where to install (default: %(default)s)")
    add("--json", type=Path, default=ROOT / "build" / "comparison.json", help="every result (default: %(default)s)")
    add("--scratch", type=Path, help="keep the run folders and logs here, on the disk to measure")
    arguments = parser.parse_args()
    arguments.only = {row for name in arguments.only for row in groups.get(name, [name])}
    arguments.contender = list(dict.fromkeys(arguments.contender))
    if sys.platform != "linux":
        parser.error("the comparison reads /proc and forks, so it needs Linux")
    return arguments


def install(env: Path) -> None:
    """Make the environment, unless it already holds these requirements for this checkout."""
    sources = (HERE / "requirements.txt", ROOT / "constraints.txt", ROOT / "pyproject.toml")
    wanted = hashlib.sha256(b"".join([bytes(ROOT), *(path.read_bytes() for path in sources)])).hexdigest()
    stamp = env / "installed-peers"
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if not (env / "pyvenv.cfg").exists():
        if env.exists() and any(env.iterdir()):
            sys.exit(f"{env} holds other files. Give --env a new folder, or a virtual environment.")
        venv.create(env, with_pip=True, symlinks=True)
    say(f"Installing the contenders into {env}. The first time takes a few minutes.")
    pip = [env / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile"]
    if subprocess.run([*pip, "-r", sources[0], "-c", sources[1], "--editable", ROOT], stdout=sys.stderr).returncode:
        sys.exit(f"The install failed. Mend what pip reports above, or remove {env}, and run this again.")
    stamp.write_text(wanted)


def machine() -> dict[str, Any]:
    details = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.split(":", 1)[1].strip() for line in details if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
        "system": platform.platform(),
        "load": os.getloadavg()[0],
    }


def markdown(names: list[str], rows: dict[str, dict[str, str]]) -> str:
    lines = [["", *(CONTENDERS[name][0] for name in names)], ["---"] * (len(names) + 1)]
    lines += [[title, *(cells.get(name, "") for name in names)] for title, cells in rows.items()]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def spread(values: list[Any], form: str = ",.0f") -> str:
    if len(values) == 1:
        return values[0] if isinstance(values[0], str) else format(values[0], form)
    return f"{statistics.median(values):{form}} ({min(values):{form}}-{max(values):{form}})"


def ratios(row: cost.Row, bases: list[float]) -> dict[str, str]:
    return {
        name: spread([value / base for value, base in zip(values, bases, strict=True)], ".2f")
        for name, values in row.values.items()
    }


def cost_cells(row: cost.Row) -> dict[str, dict[str, str]]:
    title = f"{row.title} ({row.unit})" if row.unit else row.title
    cells = {title: {name: spread(values) for name, values in row.values.items()}}
    peers = {name: values for name, values in row.values.items() if name in PEERS}
    if peers and row.unit in ("µs", "ms"):
        # Round by round, which cancels the machine's slow changes of speed.
        best = min(peers.values(), key=statistics.median)
        cells[f"{row.title}, over the best peer"] = ratios(row, best)
    if floor := row.values.get("bare"):
        cells[f"{row.title}, over the bare loop"] = ratios(row, floor)
    return cells


def compare(arguments: argparse.Namespace, scratch: Path) -> None:
    names, began = arguments.contender, time.monotonic()
    versions = {"python": platform.python_version()} | {name: metadata.version(name) for name in PACKAGES}
    results: dict[str, Any] = {"versions": versions, "machine": machine(), "quick": arguments.quick, "cost": []}

    def write() -> None:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(results | {"seconds": time.monotonic() - began}, indent=1) + "\n")

    print(", ".join(f"{name} {version}" for name, version in versions.items()) + ".")
    print("{cpu}, {cores} cores, {memory_gib} GiB, load {load:.1f} at the start.\n".format(**results["machine"]))
    if rows := [row for row in correctness.ROWS if row in arguments.only]:
        results["correctness"] = correctness.matrix(names, rows, scratch, say)
        write()
        cells = {
            title: {name: "**{grade}**: {words}".format(**verdict) for name, verdict in verdicts.items()}
            for title, verdicts in results["correctness"].items()
        }
        print(markdown(names, cells), flush=True)
    if rows := [row for row in cost.ROWS if row in arguments.only]:
        cells = {}
        for row in cost.table(names, rows, scratch, arguments.quick, arguments.rounds):
            say(f"{time.monotonic() - began:4.0f} s  {row.title}")
            results["cost"].append(asdict(row))
            write()
            cells |= cost_cells(row)
        print(markdown([*names, "bare"] if "step" in rows else names, cells))
    say(f"Every result is in {arguments.json}.")


def main() -> None:
    arguments = parse()
    env = arguments.env.resolve()
    if Path(sys.prefix).resolve() != env:
        install(env)
        os.execv(env / "bin" / "python", [str(env / "bin" / "python"), __file__, *sys.argv[1:]])
    if arguments.scratch:
        compare(arguments, arguments.scratch.resolve())
    else:
        # Not in the system's temporary folder, which may be in memory.
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=env) as scratch:
            compare(arguments, Path(scratch))


if __name__ == "__main__":
    main()
