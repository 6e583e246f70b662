"""Start the contenders' jobs as real processes, and collect what the probes noted."""

from __future__ import annotations

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from judge import Start
from launch import PATIENCE

HERE = Path(__file__).parent
CONTENDERS = {
    "steadyloop": ("steadyloop", "with_steadyloop"),
    "steadyloop-batch": ('steadyloop, `seed_each="batch"`', "with_steadyloop"),
    "hand": ("by hand", "by_hand"),
    "lightning": ("Lightning", "with_lightning"),
    "fabric": ("Fabric", "with_fabric"),
    "accelerate": ("Accelerate", "with_accelerate"),
    "accelerate-skip": ("Accelerate, skipping", "with_accelerate_skip"),
    "ignite": ("Ignite", "with_ignite"),
    "bare": ("bare loop", "bare"),
}


def environment(cuda: bool = False) -> dict[str, str]:
    """One thread each, cached bytecode as after an ordinary install, and gloo on the loopback."""
    variables = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    # The default check for a GPU would keep forked processes from using it.
    return variables | ({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"} if cuda else {"CUDA_VISIBLE_DEVICES": ""})


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def last_error(log: str) -> str:
    """The script's last exception, without the one that torchrun adds."""
    errors = re.findall(r"^(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception))\b", log, re.MULTILINE)
    return next((name for name in reversed(errors) if name != "ChildFailedError"), "")


class Contender:
    def __init__(self, name: str, scratch: Path, cuda: bool = False) -> None:
        self.name, self.scratch, self._variables = name, scratch / name, environment(cuda)
        self.script = HERE / "contenders" / f"{CONTENDERS[name][1]}.py"
        self._arguments = [str(HERE / "launch.py"), self.script.stem]
        self._server: subprocess.Popen[str] | None = None
        self.scratch.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Contender:
        return self

    def __exit__(self, *_: object) -> None:
        if self._server is not None:
            self._server.communicate()

    def folder(self, label: str) -> Path:
        """A run folder that does not exist yet."""
        return Path(tempfile.mkdtemp(prefix=f"{label}-", dir=self.scratch), "run")

    def start(
        self, probe: str, folder: Path, job: dict[str, Any], *, processes: int = 1, cold: bool = False, **options: Any
    ) -> Start:
        """Run a job until it ends or dies: forked from a warm process, in a `cold` one, or under torchrun."""
        output = Path(tempfile.mkdtemp(prefix="start-", dir=folder.parent))
        job = job | {"seed_each": "batch"} if self.name == "steadyloop-batch" else job
        order = {"probe": probe, "job": {"folder": str(folder), **job}, "options": options, "output": str(output)}
        if processes > 1:
            torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", "--master-addr=127.0.0.1"]
            code = self._cold([*torchrun, f"--master-port={free_port()}", *self._arguments, json.dumps(order)], output)
        elif cold:
            code = self._cold([*self._arguments, json.dumps(order)], output)
        else:
            code = self._forked(json.dumps(order))
        files = sorted(output.glob("rank*.jsonl"))
        log = (output / "log.txt").read_text(errors="replace")
        if len(files) != processes:
            raise RuntimeError(f"The script of {self.name} did not start:\n{log}")
        ranks = [[json.loads(line) for line in file.read_text().splitlines()] for file in files]
        return Start(code, ranks, last_error(log), log)

    def _cold(self, arguments: list[str], output: Path) -> int | None:
        with (output / "log.txt").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                stdout=log,
                stderr=log,
                cwd=self.scratch,
                env=self._variables,
                start_new_session=True,
            )
        try:
            return process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            return None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on, and kills the ranks that stay.
                process.wait()

    def _forked(self, order: str) -> int | None:
        if self._server is None:
            self._server = subprocess.Popen(
                [sys.executable, *self._arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                cwd=self.scratch,
                env=self._variables,
            )
        print(order, file=self._server.stdin, flush=True)
        answer = self._server.stdout.readline()
        if not answer:
            raise RuntimeError(f"The script of {self.name} cannot be imported; its error is above.")
        return json.loads(answer)
