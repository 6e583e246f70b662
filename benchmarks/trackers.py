"""What trackers add to a step of the smallest model. Usage: python benchmarks/trackers.py [STEPS]"""

from __future__ import annotations

import contextlib
import functools
import io
import sys
import tempfile
import time

import torch
from core import BATCH, setup, update
from measure import interleaved, report

import steadyloop as sl


class Sleeper:
    def start(self, run: object) -> None:
        time.sleep(1)

    log = close = start


def main(steps: int = 15_000) -> None:
    """The loop is timed, with its last checkpoint. For TensorBoard, so is the flush as the run ends."""
    model, optimizer, data = setup(steps * BATCH)
    other = torch.tensor(0.5)

    def train(trackers: list[object], with_flush: bool) -> float:
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            with sl.Run(folder, trackers=trackers, progress=False, device="cpu") as run:
                run.track(model=model, opt=optimizer)
                start = time.perf_counter()
                for x, y in run.batches(sl.Loader(data, BATCH, shuffle=True)):
                    run.log(loss=update(model, optimizer, x, y), other=other, lr=0.01)
                seconds = time.perf_counter() - start
            return time.perf_counter() - start if with_flush else seconds

    for what, tracker, with_flush, target in (
        ("TensorBoard", "tensorboard", True, 1.2),
        ("a tracker that sleeps a second per call", Sleeper(), False, 1.05),
    ):
        variants = {"with": [tracker], "without": []}
        times = interleaved({name: functools.partial(train, x, with_flush) for name, x in variants.items()}, rounds=7)
        report(f"step with {what} against none", times["with"], times["without"], target, "us", 1e6 / steps)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(*map(int, sys.argv[1:]))
