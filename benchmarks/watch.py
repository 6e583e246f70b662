"""The share of a core that `steadyloop watch` takes in a terminal, on a live run of over a million steps."""

from __future__ import annotations

import contextlib
import os
import pty
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import steadyloop as sl

STEPS, SECONDS, TARGET = 1_000_000, 60, 0.02
SCRIPT = """
import sys
import steadyloop as sl

with sl.Run(sys.argv[1], maximize="val/acc", progress=False, device="cpu") as run:
    for step in run.steps(10**9):
        run.log(loss=1 / (step + 1), lr=0.001)
        if step % 10_000 == 0:
            run.log({"val/acc": step / (step + 1e6)})
"""


def step_of(root: Path) -> int:
    return max((run.step for run in sl.list_runs(root)), default=0)


def watch(root: Path) -> tuple[float, int]:
    """The CPU seconds of the whole process, with its start, and how many views it drew."""
    ours, theirs = pty.openpty()
    before, shown, until = os.times(), b"", time.monotonic() + SECONDS
    command = [sys.executable, "-m", "steadyloop", "watch", root]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        while (left := until - time.monotonic()) > 0:
            shown += os.read(ours, 1 << 16) if select.select([ours], [], [], left)[0] else b""
        process.send_signal(signal.SIGINT)
    after = os.times()
    assert process.returncode == 0
    assert b"1 running" in shown.rpartition(b"\x1b[H")[2]
    seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return seconds, shown.count(b"\x1b[H")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        training = stack.enter_context(subprocess.Popen([sys.executable, "-c", SCRIPT, Path(name, "run")]))
        stack.callback(training.kill)
        while (first := step_of(Path(name))) < STEPS:
            assert training.poll() is None
            time.sleep(1)
        seconds, views = watch(Path(name))
        print(
            f"watch, steps {first:,} to {step_of(Path(name)):,}: {seconds:.2f} CPU seconds for {views} views in "
            f"{SECONDS} s, {seconds / SECONDS:.2%} of a core; target {TARGET:.0%} "
            + ("met" if seconds / SECONDS < TARGET else "MISSED")
        )
