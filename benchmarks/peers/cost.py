"""The cost rows. The contenders take turns in each round, in an order that is reversed every time."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import judge
from processes import Contender

ROWS = ("step", "pause", "resume", "start", "lines")
NEVER = 10**9
# Peers log every 50th step, which is Lightning's default. steadyloop has no such setting, and logs every step.
JOB = {"kind": "tiny", "batch_size": 32, "epochs": 1, "save_every": NEVER, "log_every": 50}
DATA = {
    "tensors": {},
    "augmented": {"augmented": True},
    "augmented, 2 workers": {"augmented": True, "workers": 2},
}
Rounds = dict[str, list[dict[str, Any]]]


@dataclass
class Row:
    title: str
    unit: str
    values: dict[str, list[Any]]  # by contender, then by round


def row(title: str, unit: str, rounds: Rounds, key: str, scale: float = 1) -> Row:
    return Row(title, unit, {name: [one[key] * scale for one in results] for name, results in rounds.items()})


def interleaved(contenders: list[Contender], rounds: int, turn: Callable[[Contender], dict[str, Any]]) -> Rounds:
    results: Rounds = {contender.name: [] for contender in contenders}
    for index in range(rounds):
        for contender in contenders[:: -1 if index % 2 else 1]:
            results[contender.name].append(turn(contender))
    return results


def measure(
    contender: Contender, probe: str, job: dict[str, Any], folder: Path | None = None, **options: Any
) -> dict[str, Any]:
    """A probe's result, in `folder` or in a new one that is removed afterwards."""
    place = folder or contender.folder(probe)
    launched = time.time()
    start = contender.start(probe, place, JOB | job, **options)
    if folder is None:
        shutil.rmtree(place.parent)
    result = start.noted("result")
    if result is None:
        raise RuntimeError(f"{contender.name} {start.ending} before {probe} was measured:\n{start.log}")
    return result | {"launched": launched, "import": start.noted("imported")["seconds"]}


def without_variant(contenders: list[Contender]) -> list[Contender]:
    """How steadyloop seeds makes a difference only where samples are augmented."""
    return [contender for contender in contenders if contender.name != "steadyloop-batch"]


def steps(contenders: list[Contender], bare: Contender, quick: bool, device: str, times: int | None) -> Iterator[Row]:
    for kind in ("tiny", "mid"):
        for data, options in DATA.items():
            count = 50 if kind == "mid" else 250 if options else 2000
            count, warm_up = (count // 10 if quick else count), (5 if kind == "mid" else 50)
            job = {"kind": kind, "samples": (count + warm_up) * JOB["batch_size"], **options}
            rounds = interleaved(
                contenders if options else [bare, *without_variant(contenders)],
                1 if quick else times or (11 if (kind, data) == ("tiny", "tensors") else 7),
                lambda contender, job=job, warm_up=warm_up: measure(contender, "step_time", job, warm_up=warm_up),
            )
            yield row(f"{device}Step: {kind}, {data}", "µs", rounds, "step", 1e6)


def pause(contenders: list[Contender], quick: bool) -> Iterator[Row]:
    mebibytes = 32 if quick else 1024
    job = {"samples": 320, "save_every": 3, "ballast": mebibytes, "background": True}

    def turn(contender: Contender) -> dict[str, Any]:
        os.sync()  # The disk would still be busy with what the contender before has written and deleted.
        return measure(contender, "pause", job)

    rounds = interleaved(contenders, 1 if quick else 3, turn)
    yield row(f"Pause for the first {mebibytes} MiB checkpoint", "ms", rounds, "first pause", 1e3)
    yield row("Pause for the second", "ms", rounds, "later pause", 1e3)
    yield row("Until the second is synced to disk", "ms", rounds, "later safe", 1e3)
    syncs = {name: ["yes" if results[0]["syncs"] else "no"] for name, results in rounds.items()}
    yield Row("Syncs it by itself", "", syncs)
    yield row("Extra memory while saving", "MiB", rounds, "extra", 2**-20)


def resume(contenders: list[Contender], quick: bool) -> Iterator[Row]:
    """A large batch shortens the way to the checkpoint. What a resume skips is samples."""
    samples = 20_000 if quick else 1_000_000
    job = {"samples": samples, "batch_size": samples // 1000 * 5, "save_every": 198}
    folders = {contender.name: contender.folder("resume") for contender in contenders}
    saved = {one.name: measure(one, "reach", job, folders[one.name], at=199)["weights"] for one in contenders}

    def turn(contender: Contender) -> dict[str, Any]:
        result = measure(contender, "first_step", job, folders[contender.name])
        if result["weights"] != saved[contender.name]:
            raise RuntimeError(f"{contender.name} did not resume from its checkpoint, so its time means nothing.")
        return result

    rounds = interleaved(contenders, 1 if quick else 5, turn)
    yield row(f"First step after resuming at 99% of {samples:,} samples", "ms", rounds, "seconds", 1e3)


def start(contenders: list[Contender], quick: bool) -> Iterator[Row]:
    """New interpreters, each of which trains the mid-sized model for 10 steps, saves and evaluates."""
    job = {"kind": "mid", "samples": 320, "save_every": 8}

    def turn(contender: Contender) -> dict[str, Any]:
        result = measure(contender, "whole", job, cold=True)
        return result | {"first step": result["began"] - result["launched"]}

    # The median of three also absorbs a first start that has bytecode to compile.
    rounds = interleaved(contenders, 1 if quick else 3, turn)
    yield row("Import, with torch", "ms", rounds, "import", 1e3)
    yield row("From launch to the first step", "ms", rounds, "first step", 1e3)
    yield row("Peak memory, mid", "MiB", rounds, "memory", 2**-20)


def has_cuda() -> bool:
    return subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode == 0


def table(names: list[str], rows: list[str], scratch: Path, quick: bool, times: int | None = None) -> Iterator[Row]:
    with ExitStack() as stack:
        *contenders, bare = (stack.enter_context(Contender(name, scratch)) for name in [*names, "bare"])
        if "step" in rows:
            yield from steps(contenders, bare, quick, "", times)
        contenders = without_variant(contenders)
        for name, measured in (("pause", pause), ("resume", resume), ("start", start)):
            if name in rows:
                yield from measured(contenders, quick)
        if "lines" in rows:
            yield Row(
                "User code", "lines", {one.name: [judge.user_lines(one.script.read_text())] for one in contenders}
            )
    if "step" in rows and has_cuda():
        with ExitStack() as stack:
            *contenders, bare = (stack.enter_context(Contender(name, scratch, cuda=True)) for name in [*names, "bare"])
            yield from steps(contenders, bare, quick, "CUDA. ", times)
