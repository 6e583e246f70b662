"""Start Python as a fork of a process that has imported torch, which saves seconds at each start.

Each fork is a real process with its own environment, session and random state, and dies of a real SIGKILL. All forks
of a test process share one hash seed, so a test about that, or about start-up, needs real interpreters.
"""

import atexit
import contextlib
import functools
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

FORKED_MODULES = ("steadyloop", "torch.distributed.run")
extra_modules = ()  # While a test sets this, its forks come from another server, which has imported these too.
enabled = True


def can_fork(command):
    program, first, *rest = map(str, command)
    known = first.endswith(".py") or (first == "-m" and rest[0] in FORKED_MODULES)
    return enabled and program == sys.executable and known


class Fork:
    """As much of `Popen` as the tests use. Both streams go to the descriptor `output`, or else to `stdout`."""

    def __init__(self, command, env=None, cwd=None, output=None):
        assert can_fork(command)
        self.stdout, self.returncode = None, None
        if output is None:
            reader, output = os.pipe()
            self.stdout = os.fdopen(reader)
        ours, theirs = socket.socketpair()
        socket.send_fds(_server(extra_modules), [b"."], [theirs.fileno(), output])
        theirs.close()
        os.close(output)
        env = dict(os.environ if env is None else env)
        request = {"argv": list(map(str, command)), "env": env, "cwd": str(cwd or Path.cwd())}
        with ours:
            ours.sendall(json.dumps(request).encode() + b"\n")
            self._news = ours.makefile("rb", buffering=0)
        self.pid = int(self._news.readline())

    def poll(self):
        ended = self.returncode is not None or select.select([self._news], [], [], 0)[0]
        return self.wait() if ended else None

    def wait(self):
        if self.returncode is None:
            with self._news:
                self.returncode = int(self._news.readline())
        return self.returncode

    def communicate(self):
        output = self.stdout.read()
        self.wait()
        return output, None

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def spawn(command, env, output, cwd=None):
    """Stands in for the function of that name in verify."""
    return Fork(command, env, cwd, output=os.open(output, os.O_WRONLY | os.O_APPEND))


@functools.cache
def _server(modules):
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen([sys.executable, __file__, *modules], stdin=theirs, stdout=subprocess.DEVNULL)
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _serve():
    """Returns in each fork, with what it is to run."""
    import gc

    import sklearn.datasets  # noqa: F401
    import torch._dynamo  # (the first optimizer would import it)
    import torch.distributed.fsdp
    import torch.distributed.launcher  # noqa: F401

    import steadyloop.run.run  # noqa: F401

    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    requests, clients = socket.socket(fileno=os.dup(0)), {}
    endings, bell = socket.socketpair()
    bell.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(bell.fileno())
    while True:
        if endings in select.select([requests, endings], [], [])[0]:
            endings.recv(4096)
            while clients and (ended := os.waitpid(-1, os.WNOHANG))[0]:
                with clients.pop(ended[0]) as client, contextlib.suppress(OSError):
                    client.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))
            continue
        if not (descriptors := socket.recv_fds(requests, 1, 2)[1]):
            os._exit(0)
        client = socket.socket(fileno=descriptors[0])
        if pid := os.fork():
            clients[pid] = client
            os.close(descriptors[1])
            continue
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for inherited in (requests, endings, bell, *clients.values()):
            inherited.close()
        os.setsid()
        with client, client.makefile("rb") as lines:
            request = json.loads(lines.readline())
            client.sendall(b"%d\n" % os.getpid())
        return request, descriptors[1]


def _become(request, output):
    import numpy as np
    import torch

    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.close(output)
    sys.stdout = os.fdopen(1, "w", buffering=1, closefd=False)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    np.random.seed()
    torch.seed()
    sys.orig_argv, (first, *rest) = request["argv"], request["argv"][1:]
    if first == "-m":
        sys.argv, sys.path[0] = rest, request["cwd"]
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = [first, *rest], str(Path(first).resolve().parent)
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    _become(*_serve())
