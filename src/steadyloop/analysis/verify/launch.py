"""Start a script once under orders from verify or a replay, follow its events, and end every process that it began."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import psutil

from steadyloop.errors import UsageError
from steadyloop.folder import redirect

Event = dict[str, Any]
OUTPUT_BYTES = 8000
_POLL_SECONDS, _RESCAN_SECONDS, _DYING_SECONDS = 0.02, 0.5, 10.0


@dataclass
class Start:
    """One start of the script. It ended by itself ("exit"), "hung", or was ended for the reason that it halted with."""

    ending: str = "exit"
    code: int | None = None
    events: list[Event] = field(default_factory=list)
    output: str = ""  # the last of it


def spawn(
    command: Sequence[str], env: Mapping[str, str], output: Path | None, cwd: Path | None = None
) -> subprocess.Popen[bytes]:
    """Without an `output`, it gets this process's terminal."""
    if output is None:
        return subprocess.Popen(command, env=env, cwd=cwd, start_new_session=True)
    with output.open("ab") as file:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, env=env, cwd=cwd, start_new_session=True, **streams)


def start_once(
    command: Sequence[str],
    root: Path,
    orders: Event,
    env: Mapping[str, str],
    timeout: float,
    echo: TextIO | None,
    *,
    cwd: Path | None = None,
    follow: Callable[[Event], str | None] = lambda event: None,
    is_interactive: bool = False,
) -> Start:
    """Run the command with its Runs under `root`. `timeout` counts from the last event.

    `follow` gets each event, and may return a reason to end the script.
    """
    if os.name != "posix":
        raise UsageError("Launching a script needs SIGKILL and process groups. Run this on Linux, macOS or WSL.")
    root.mkdir(exist_ok=True)
    (root / redirect.ORDERS).write_text(json.dumps(orders))
    start, output_path = Start(), root / "output.txt"
    with (
        (root / redirect.EVENTS).open("w+b") as events,
        output_path.open("w+", encoding="utf-8", errors="replace") as output,
    ):
        try:
            process = spawn(
                command, {**env, redirect.VARIABLE: str(root)}, None if is_interactive else output_path, cwd
            )
        except OSError as error:
            return Start(code=127, output=f"Cannot start {command[0]!r}: {error.strerror}.")
        tree, deadline = _ProcessTree(process.pid), time.monotonic() + timeout
        try:
            while start.code is None and start.ending == "exit":
                time.sleep(_POLL_SECONDS)
                tree.scan()
                start.code = process.poll()
                for event in _whole_lines(events):
                    start.events.append(event)
                    deadline = time.monotonic() + timeout
                    if why := event["why"] if event["event"] == "halt" else follow(event):
                        start.ending = why
                if start.code is None and time.monotonic() > deadline:
                    start.ending = "hung"
                _relay(output, start, echo)
        finally:
            tree.kill()
            process.wait()
        _relay(output, start, echo)
    return start


def _whole_lines(file: BinaryIO) -> list[Event]:
    whole, _, partial = file.read().rpartition(b"\n")
    file.seek(-len(partial), os.SEEK_CUR)
    return [json.loads(line) for line in whole.splitlines()]


def _relay(output: TextIO, start: Start, echo: TextIO | None) -> None:
    if text := output.read():
        start.output = (start.output + text)[-OUTPUT_BYTES:]
        if echo is not None:
            print(text, end="", file=echo, flush=True)


class _ProcessTree:
    """A process and its descendants. Its process group is not enough: torchrun gives each rank a new one."""

    def __init__(self, pid: int) -> None:
        self._pid, self._scanned = pid, 0.0
        self._members: list[psutil.Process] = []  # psutil does not signal a process that has taken over an id.
        with contextlib.suppress(psutil.Error):
            self._members.append(psutil.Process(pid))

    def scan(self, *, now: bool = False) -> None:
        """Remember the descendants, since they cannot be found once their parent has gone."""
        if now or time.monotonic() - self._scanned > _RESCAN_SECONDS:
            self._scanned = time.monotonic()
            found: dict[psutil.Process, None] = {}
            for member in self._members:
                with contextlib.suppress(psutil.Error):
                    if member not in found and member.is_running():
                        found |= dict.fromkeys([member, *member.children(recursive=True)])
            self._members = list(found)

    def kill(self) -> None:
        self.scan(now=True)
        for member in self._members:  # Parents come first, so that no launcher restarts its ranks.
            with contextlib.suppress(psutil.Error):
                member.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        # The next start needs their locks, ports and memory.
        deadline = time.monotonic() + _DYING_SECONDS
        while any(map(_is_alive, self._members)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    except psutil.Error:
        return False
