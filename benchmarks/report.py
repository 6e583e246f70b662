"""The size of a report, and how its time grows with steps and with runs. Usage: python benchmarks/report.py"""

from __future__ import annotations

import json
import random
import shutil
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path

import torch
from measure import interleaved
from measure import report as print_ratio

import steadyloop as sl
from steadyloop.analysis.report import report
from steadyloop.folder import digest, history

# Ten times the work, and a fifth more for the noise of a shared machine.
LINEAR = 12


def first_run(folder: Path) -> Path:
    with sl.Run(folder, {"lr": 0.1}, minimize="loss", progress=False) as run:
        run.track(weight=torch.zeros(1))
        for index in run.steps(100):
            run.log(loss=1 / (index + 1), acc=random.random(), lr=0.1)
    return folder


def lengthened(source: Path, folder: Path, steps: int) -> Path:
    shutil.copytree(source, folder)
    with (folder / "metrics.jsonl").open("a") as file:
        for step in range(101, steps + 1):
            row = {"step": step, "epoch": 0, "time": 1.7e9 + step, "loss": random.random(), "acc": random.random()}
            file.write(json.dumps(row | {"lr": 1 / step}) + "\n")
    return folder


def with_digest(source: Path, folder: Path) -> Path:
    """As a run of format 3 leaves it. A history with no digest is read a second time, for its last and best values."""
    shutil.copytree(source, folder)
    [(_, mark)] = deque(history.skim(folder), 1)
    digest.write_digest(folder, digest.read_digest(folder, "loss", False), mark | {"rows": 1_000_000})
    return folder


def parsing(folder: Path) -> float:
    start = time.process_time()
    with (folder / "metrics.jsonl").open() as file:
        deque(map(json.loads, file), 0)
    return time.process_time() - start


def multiplied(source: Path, folder: Path, runs: int) -> Path:
    for index in range(runs):
        record = shutil.copytree(source, folder / f"run-{index}") / "run.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"config": {"lr": random.random()}}))
    return folder


def timed(folder: Path) -> float:
    start = time.process_time()
    report(folder, folder.with_suffix(".html"))
    return time.process_time() - start


def compare(what: str, large: Path, small: Path) -> float:
    """Print the ratio of the times, and return the larger page's size in MB."""
    times = interleaved({"large": partial(timed, large), "small": partial(timed, small)}, rounds=3)
    print_ratio(f"report, {what}", times["large"], times["small"], LINEAR, "s")
    return large.with_suffix(".html").stat().st_size / 1e6


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        source = first_run(root / "source")
        long = [lengthened(source, root / f"steps-{steps}", steps) for steps in (1_000_000, 100_000)]
        size = compare("1,000,000 against 100,000 steps", *long)
        print(f"report of 1,000,000 steps: {size:.2f} MB; target 10 MB {'met' if size < 10 else 'MISSED'}", flush=True)
        usual = with_digest(long[0], root / "usual")
        times = interleaved({"report": partial(timed, usual), "parsing": partial(parsing, usual)}, rounds=3)
        print_ratio("report with a digest, against json.loads of each line", times["report"], times["parsing"], 1, "s")
        many = [multiplied(source, root / f"runs-{runs}", runs) for runs in (1000, 100)]
        print(f"report of 1,000 runs: {compare('1,000 against 100 runs', *many):.2f} MB")
