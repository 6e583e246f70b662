"""Close a run that was opened with `start()`, where no `with` block does: at an uncaught exception, and at the exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, TypeVar

from steadyloop.checks.observers import Pruned
from steadyloop.errors import SteadyloopError, Stopped
from steadyloop.run.session import Session

T = TypeVar("T")
_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_started: dict[Path, Started] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_started.clear)


class LeftOpen(SystemExit):
    """Stands for the end of a script that never called `finish`. Its loops cannot tell a `break` from an exception."""


class Started:
    """`leave` is the run's `__exit__`, for one error."""

    def __init__(self, session: Session, leave: Callable[[BaseException | None], None]) -> None:
        self._session, self._leave, self._key = session, leave, session.options.folder.resolve()
        self._handled, self._last = sys.exc_info()[1], getattr(sys, "last_value", None)  # from before the run
        self._hook, sys.excepthook = sys.excepthook, self._uncaught
        self._shell = shell.get_ipython() if (shell := sys.modules.get("IPython")) else None
        self._events: dict[str, Any] = {"pre_run_cell": self._before_cell, "post_run_cell": self._after_cell}
        for event in self._events.items() if self._shell else ():
            self._shell.events.register(*event)  # type: ignore[union-attr]
        atexit.register(self.abandon)
        session.on_signal = self._on_signal
        _started[self._key] = self

    @property
    def is_open(self) -> bool:
        return _started.get(self._key) is self

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Close the run before a stop gets to the script, which may catch it or, being an exit, pass no hook."""
        try:
            yield
        except (Stopped, KeyboardInterrupt, Pruned) as error:
            self.close(error)
            raise

    def through(self, loop: Generator[T, None, None]) -> Generator[T, None, None]:
        with self.closing():
            yield from loop

    def _on_signal(self, interrupted: FrameType) -> None:
        """In the handler. If it has interrupted code of ours, which may hold a lock, closing is left for later."""
        if not any(frame.f_code.co_filename.startswith(_PACKAGE) for frame, _ in traceback.walk_stack(interrupted)):
            self.close(self._session.error)

    def finish(self) -> None:
        """Within `finally:` or `except:`, the script has not got to its end."""
        error = sys.exc_info()[1]
        self.close(None if error is self._handled else error)

    def close(self, error: BaseException | None) -> None:
        if not self.is_open:
            return
        del _started[self._key]
        atexit.unregister(self.abandon)
        if sys.excepthook == self._uncaught:
            sys.excepthook = self._hook
        for event in self._events.items() if self._shell else ():
            self._shell.events.unregister(*event)  # type: ignore[union-attr]
        if error is None:
            self._leave(None)
            return
        trace = error.__traceback__
        try:
            raise error
        except BaseException:  # As in a `with` block, the error is the current one meanwhile.
            self._leave(error.with_traceback(trace))

    def abandon(self, error: BaseException | None = None) -> None:
        """The script will not come to `finish`. Nothing is raised."""
        session, last = self._session, getattr(sys, "last_value", None)
        if not self.is_open:
            return
        # A hook of the script's own may have taken the place of ours.
        error = error or session.error or (last if last is not self._last and self._shell is None else None)
        if error is None:
            session.messages.say("The script has not called run.finish(), so the run does not count as finished.")
        try:
            self.close(error or LeftOpen(0))
        except SteadyloopError as failure:
            session.messages.console.say(str(failure), "error")

    def _uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            if not (hasattr(sys, "ps1") and not self._session.was_in_loop):  # At a prompt, a typo ends no run.
                self.abandon(error)
        finally:
            self._hook(kind, error, trace)

    def _before_cell(self, *_: Any) -> None:
        self._session.take_signals_again()  # A kernel sets its own handler for each cell.

    def _after_cell(self, result: Any) -> None:
        if result is not None and result.error_in_exec is not None and self._session.was_in_loop:
            self.abandon(result.error_in_exec)


def abandon_started(folder: Path, error: BaseException | None = None) -> None:
    """Close the run that this process has started on a folder, if it has."""
    with contextlib.suppress(KeyError):
        _started[folder.resolve()].abandon(error)
