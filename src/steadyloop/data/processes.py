"""Start worker processes that outlive a stop signal, but never their parent.

A scheduler or a terminal signals every process of a job. The parent answers by finishing its step and
saving, for which it needs its workers. So they take no notice of those signals, whoever sends them, and
`terminate` reaches them through a pipe instead.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from multiprocessing import connection, context, util
from multiprocessing.process import BaseProcess
from typing import Any

from steadyloop import stacks

GRACE_SECONDS = 0.5
"""How long a pool that is closing waits for the batches that its workers have in hand."""


class Context(context.BaseContext):
    """A multiprocessing context like `base`, whose processes behave as this module describes."""

    def __init__(self, base: Any) -> None:
        self._base = base if isinstance(base, context.BaseContext) else multiprocessing.get_context(base)
        self._method = self._base.get_start_method()
        self._deadline: list[float] = []
        if self._method != "fork" and os.name == "posix":
            from multiprocessing import resource_tracker

            # The tracker protects itself from SIGINT and SIGTERM, but not from SIGUSR1.
            with _signals_held():
                resource_tracker.ensure_running()

    def get_context(self, method: str | None = None) -> Any:
        return self._base.get_context(method)

    def Process(self, **options: Any) -> BaseProcess:
        worker = _WORKERS[self._method](**options)
        worker.deadline = self._deadline
        return worker


def disregard_stop_signals() -> None:
    """Call this in a worker once torch has installed its own handlers. Until then the signals are held."""
    # Under fork this is the parent's, whose event loop would take our signals for its own.
    signal.set_wakeup_fd(-1)
    for number in _stop_signals():
        # Unlike SIG_IGN, a handler is not inherited by programs that the dataset starts and terminates.
        signal.signal(number, lambda *_: None)
        if hasattr(signal, "siginterrupt"):
            signal.siginterrupt(number, False)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _stop_signals())


class _Worker(BaseProcess):
    deadline: list[float]
    """Shared by the workers of a pool, and filled when the first of them is waited for."""

    def start(self) -> None:
        self._orders, sender = multiprocessing.Pipe(duplex=False)
        self._stacks = stacks.line_to_parent()
        self._collects = gc.isenabled()
        with _signals_held(), ExitStack() as stack:
            if self._collects:
                gc.disable()  # until `run` has frozen what a fork inherits
                stack.callback(gc.enable)
            super().start()
            # On exit, multiprocessing runs this before it sends SIGTERM to its daemons and waits for them.
            self._dismiss = util.Finalize(self, _dismiss, (sender, self._orders), exitpriority=20)

    def run(self) -> None:
        gc.freeze()  # Freeing the parent's garbage, such as an earlier run's DDP wrapper, would crash or hang here.
        if self._collects:
            gc.enable()
        stacks.answer_on(self._stacks)
        threading.Thread(target=_watch, args=(self._orders, os.getppid()), daemon=True).start()
        try:
            super().run()
        finally:
            # The interpreter drops Python's handlers while it shuts down.
            for number in _stop_signals():
                signal.signal(number, signal.SIG_IGN)

    def join(self, timeout: float | None = None) -> None:
        # torch gives each worker in turn five seconds to finish a batch that nobody wants.
        if timeout is not None and self._dismiss.still_active():
            if not self.deadline:
                self.deadline.append(time.monotonic() + GRACE_SECONDS)
            timeout = min(timeout, max(0.0, self.deadline[0] - time.monotonic()))
        super().join(timeout)

    def terminate(self) -> None:
        self._dismiss()
        super().join(GRACE_SECONDS)
        if self.is_alive():
            self.kill()
            super().join(GRACE_SECONDS)


class _SpawnWorker(_Worker, context.SpawnProcess):
    pass


_WORKERS: dict[str | None, type[_Worker]] = {"spawn": _SpawnWorker}

if sys.platform != "win32":

    class _ForkWorker(_Worker, context.ForkProcess):
        pass

    class _ForkServerWorker(_Worker, context.ForkServerProcess):
        def start(self) -> None:
            from multiprocessing import forkserver

            # Workers end with their server, so it too must hold the signals, and then every process
            # that it forks does. The shared server would pass that on to the user's own pools.
            shared = forkserver.connect_to_new_process
            forkserver.connect_to_new_process = _fork_server(os.getpid()).connect_to_new_process
            try:
                super().start()
            finally:
                forkserver.connect_to_new_process = shared

    @cache
    def _fork_server(owner: int) -> Any:
        from multiprocessing import forkserver

        server = forkserver.ForkServer()
        wanted = getattr(getattr(forkserver, "_forkserver", None), "_preload_modules", [])
        server.set_forkserver_preload([*wanted, "torch"])
        return server

    _WORKERS.update(fork=_ForkWorker, forkserver=_ForkServerWorker)


def _stop_signals() -> list[signal.Signals]:
    return [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


@contextmanager
def _signals_held() -> Iterator[None]:
    """Block the stop signals in this thread. A child inherits that, also across exec."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _stop_signals())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _dismiss(sender: Any, orders: Any) -> None:
    # We hold the reading end too, so writing to a worker that has gone cannot raise SIGPIPE.
    with suppress(OSError), sender, orders:
        sender.send_bytes(b"")


def _watch(orders: Any, first_parent: int) -> None:
    """End this process when told to or orphaned, even while the dataset is stuck in a read."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    # Later forks of the parent keep the sentinel open, so the parent's id is polled as well.
    while not connection.wait([orders, parent.sentinel], 0.25) and os.getppid() == first_parent:
        pass
    os._exit(0)
