"""Turn SIGTERM, SIGUSR1 and Ctrl-C into a request to stop, and that request into the right exception."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from steadyloop.errors import Stopped

HANDLED = ("SIGINT", "SIGTERM", "SIGUSR1")
TIME_IS_UP: int = getattr(signal, "SIGUSR1", signal.SIGTERM)
PAUSE = -128  # It stops a run as a signal does, with the exit code 0.


class Interrupted(Stopped, KeyboardInterrupt):
    """Ctrl-C in a script: `except KeyboardInterrupt` catches it, and uncaught it exits with no traceback."""


def exception_for(number: int) -> BaseException:
    if number != signal.SIGINT:
        return Stopped(128 + number)
    shell = sys.modules.get("IPython")
    interactive = hasattr(sys, "ps1") or sys.flags.inspect or (shell is not None and shell.get_ipython() is not None)
    return KeyboardInterrupt() if interactive else Interrupted(128 + number)


class Signals:
    """The handlers of one run.

    `defer(frame)` is called on a signal. If it returns true, the run has progress to save and will stop at its
    next boundary. Otherwise the handler raises at once, as it does on a second Ctrl-C.
    """

    def __init__(self, defer: Callable[[FrameType | None], bool]) -> None:
        self.received: int | None = None
        self.insisted = False
        self._defer = defer
        self._interrupted = False
        self._previous: dict[int, Any] = {}
        self._handled: set[int] = set()
        self._waiting: set[int] = set()  # for the main thread to run their handler
        self._acknowledged: set[int] = set()

    def install(self) -> None:
        self._pid = os.getpid()
        if threading.current_thread() is not threading.main_thread():
            return
        for number in (getattr(signal, name) for name in HANDLED if hasattr(signal, name)):
            if (previous := signal.signal(number, self._handle)) != self._handle:
                self._previous[number] = previous

    def listen(self) -> None:
        """Make `heard` work. Python runs a handler only between bytecodes, but writes to a wakeup socket at once."""
        if threading.current_thread() is not threading.main_thread():
            return
        if self not in _wakeups:
            _wakeups[self] = socket.socketpair()
            for end in _wakeups[self]:
                end.setblocking(False)
        if (taken := signal.set_wakeup_fd(_wakeups[self][1].fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken, warn_on_full_buffer=False)  # Ours, or one that an event loop needs.

    def heard(self, *, main_thread_ran: bool) -> set[int]:
        """The stop signals so far, also while the main thread is stuck in C code. For another thread to poll."""
        if main_thread_ran:  # Then those that it has not handled went to a fork that was just starting.
            self._waiting.clear()
        with contextlib.suppress(KeyError, OSError):
            self._waiting.update(x for x in _wakeups[self][0].recv(4096) if signal.getsignal(x) == self._handle)
        for number in self._waiting:
            self._acknowledge(number)
        return self._handled | self._waiting

    def restore(self) -> None:
        _close_wakeup(self)
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A process that the script forked gets the behaviour it would have had.
            self.restore()
            signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            self.insisted, self._interrupted = self._interrupted, True
        self.received = self.received or number
        self._handled.add(number)
        if self.insisted or not self._defer(frame):
            self._acknowledged.add(number)
            raise exception_for(number)
        self._acknowledge(number)

    def _acknowledge(self, number: int) -> None:
        if number not in self._acknowledged:
            self._acknowledged.add(number)
            text = f"got {signal.Signals(number).name}; finishing this step and saving."
            if number == signal.SIGINT:
                text = "finishing this step and saving. Press Ctrl-C again to leave at once."
            with contextlib.suppress(OSError):  # Not print: the interrupted code may be inside one.
                os.write(2, b"\n" * os.isatty(2) + f"steadyloop: {text}\n".encode())


_wakeups: dict[Signals, tuple[socket.socket, socket.socket]] = {}


def _close_wakeup(owner: Signals) -> None:
    if pair := _wakeups.pop(owner, None):
        if (current := signal.set_wakeup_fd(-1)) != pair[1].fileno():
            signal.set_wakeup_fd(current)
        for end in pair:
            end.close()


def _close_wakeups() -> None:
    """A signal to a fork is not one to the run."""
    for owner in list(_wakeups):
        _close_wakeup(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_wakeups)
