"""Run a contender's script under a probe. Usage: launch.py MODULE [ORDER]

An order is JSON. With none given, this imports the script once and runs each line of its input in a forked process,
which saves the seconds that every start would spend importing.
"""

from __future__ import annotations

import importlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

PATIENCE = 180  # seconds, after which a job counts as hung


def run(script: ModuleType, order: dict[str, Any], imported: float) -> None:
    import probes
    from job import Job

    notes = Path(order["output"], f"rank{os.environ.get('RANK', 0)}.jsonl")

    def note(kind: str, **values: object) -> None:
        with notes.open("a") as file:
            print(json.dumps({"kind": kind, **values}), file=file)

    note("imported", seconds=imported)
    # Beside the run folder, so that a writer that stages there can finish with an atomic rename.
    # By a short name, since the workers' sockets go there, and a socket's path is limited to 107 bytes.
    tempfile.tempdir = f"/proc/self/fd/{os.open(order['output'], os.O_RDONLY)}"
    getattr(probes, order["probe"])(script, Job(**order["job"]), note, **order["options"])


def run_forked(script: ModuleType, order: dict[str, Any], imported: float) -> None:
    os.setsid()
    with Path(order["output"], "log.txt").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    run(script, order, imported)


def serve(script: ModuleType, imported: float) -> None:
    # What every job would import on first use.
    for name in ("probes", "torch._dynamo", "torch.utils.tensorboard"):
        if name != "torch.utils.tensorboard" or not script.__name__.endswith(("steadyloop", "by_hand", "bare")):
            importlib.import_module(name)
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(
            target=run_forked, args=(script, json.loads(line), imported)
        )
        child.start()
        deadline = time.monotonic() + PATIENCE
        while child.is_alive() and time.monotonic() < deadline:  # join would also wait for the job's workers.
            child.join(0.2)
        code = child.exitcode
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join()
        print(json.dumps(code), flush=True)


if __name__ == "__main__":
    start = time.perf_counter()
    module = importlib.import_module(f"contenders.{sys.argv[1]}")
    seconds = time.perf_counter() - start
    if len(sys.argv) > 2:
        run(module, json.loads(sys.argv[2]), seconds)
    else:
        serve(module, seconds)
