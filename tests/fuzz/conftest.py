import contextlib
import json
import os
import shutil
import sys

import pytest
from fuzz import sandbox
from fuzz.edits import RUNS
from support.forking import Fork

_GONE = (LookupError, TypeError, ValueError, RecursionError)


class Sandbox:
    """Spoils a copy of a released run, and has it opened in a watched process."""

    def __init__(self, scratch):
        self._scratch, self._process = scratch, None
        os.mkfifo(scratch / "requests")
        self._requests = os.open(scratch / "requests", os.O_RDWR)

    def __repr__(self):
        return "sandbox"

    def ask(self, run, edits, doors, cpu_seconds=20):
        """Which calls gave `values`, and the `faults`. The `other` run of a comparison lacks only the last edit."""
        case = self._scratch / "case"
        shutil.rmtree(case, ignore_errors=True)
        arena = case / "arena"
        folder, other, out = shutil.copytree(RUNS / run, arena / run), arena / ".other", arena / ".out"
        out.mkdir()
        for number, edit in enumerate(edits, 1):
            if number == len(edits) and "readers" in doors:
                shutil.copytree(folder, other)
            # An earlier edit may have taken away what a later one is about.
            with contextlib.suppress(*_GONE if number > 1 else ()):
                edit.apply(folder)
        paths = {"arena": arena, "folder": folder, "other": other if other.exists() else folder, "out": out}
        request = json.dumps({**paths, "doors": doors, "cpu_seconds": cpu_seconds}, default=str)
        self._process = self._process or Fork([sys.executable, sandbox.__file__, self._scratch / "requests"])
        os.write(self._requests, request.encode() + b"\n")
        output = []
        for line in self._process.stdout:
            if line.startswith(sandbox.MARK):
                return json.loads(line.removeprefix(sandbox.MARK))
            output.append(line)
        self._end()
        return {"values": [], "faults": [f"a hang or a crash: {''.join(output)[:3000]}"]}

    def survives(self, run, edits, *doors):
        faults = self.ask(run, edits, doors)["faults"]
        assert not faults, "\n".join(faults)

    def _end(self):
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.wait()
            process.stdout.close()

    def close(self):
        self._end()
        os.close(self._requests)


@pytest.fixture(scope="session", name="sandbox")
def open_sandbox(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the limits are Linux's")
    with contextlib.closing(Sandbox(tmp_path_factory.mktemp("fuzz"))) as opened:
        yield opened
