"""How `steadyloop diff` and `ls` grow with the length and the number of runs. Times are CPU seconds."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from measure import interleaved, report

import steadyloop as sl
from steadyloop.cli import main
from steadyloop.folder import digest, history

ROUNDS = 3
LINEAR = 12  # Ten times the work, with room for noise.


def lengthened(template: Path, folder: Path, steps: int) -> Path:
    """As a killed run leaves it, with nearly as many rows after its digest as there can be."""
    shutil.copytree(template, folder)
    rows = [{"step": n, "epoch": 0, "time": 1.7e9 + n, "loss": 1 / n, "lr": 0.001} for n in range(1, steps + 1)]
    file, summed = history.History(folder, history.START), digest.Digest("loss")
    file.append(rows[:-750])
    summed.add(rows[:-750])
    digest.write_digest(folder, summed, file.mark())
    file.append(rows[-750:])
    file.close()
    return folder


def seconds(*words: object) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        start = time.process_time()
        assert main([str(word) for word in words]) == 0
        return time.process_time() - start


def process_seconds(*words: object) -> float:
    before = os.times()
    subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def compare(what: str, ours: list[object], theirs: list[object], target: float, timer=seconds, rounds=ROUNDS) -> None:
    variants = {"ours": functools.partial(timer, *ours), "theirs": functools.partial(timer, *theirs)}
    results = interleaved(variants, rounds)
    report(what, results["ours"], results["theirs"], target, "s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        with sl.Run(template := root / "template", {"lr": 0.001}, minimize="loss", progress=False) as run:
            run.track(model=torch.nn.Linear(8, 8))
            for _ in run.steps(1):
                run.log(loss=1.0)
        short, long = (lengthened(template, root / str(steps), steps) for steps in (100_000, 1_000_000))
        compare("diff, 1,000,000 against 100,000 steps", ["diff", long, long], ["diff", short, short], LINEAR)
        compare("ls, 1,000,000 against 100,000 steps", ["ls", long], ["ls", short], 1.2, rounds=21)
        full_tail = lengthened(template, root / "tail", 1000)
        for count in (100, 1000):
            for index in range(count):
                shutil.copytree(full_tail, root / f"{count}-runs" / str(index))
        compare("ls, 1,000 against 100 runs", ["ls", root / "1000-runs"], ["ls", root / "100-runs"], LINEAR)
        listing = ["-m", "steadyloop", "ls", long]
        compare("ls as a process against importing torch", listing, ["-c", "import torch"], 0.25, process_seconds)
