"""Start scripts as forks of a process that has imported torch, which saves seconds at each start.

Each is a real process with its own environment and session, and dies of a real SIGKILL. All share one hash seed,
so a test about that needs real interpreters.
"""

import json
import os
import runpy
import select
import subprocess
import sys
import traceback
from pathlib import Path


class Forker:
    """Its `spawn` stands in for verify's, and is also the process that it returns. One script at a time."""

    def __init__(self):
        self._server = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )

    def spawn(self, command, env, output):
        assert command[0] == sys.executable
        request = {"argv": command[1:], "env": env, "output": str(output), "cwd": str(Path.cwd())}
        self._server.stdin.write(json.dumps(request).encode() + b"\n")
        self.pid, self._code = int(self._server.stdout.readline()), None
        return self

    def poll(self):
        return self.wait() if select.select([self._server.stdout], [], [], 0)[0] else self._code

    def wait(self):
        if self._code is None:
            self._code = int(self._server.stdout.readline())
        return self._code

    def close(self):
        self._server.communicate()


def become(request):
    os.setsid()
    os.write(1, b"%d\n" % os.getpid())
    output = os.open(request["output"], os.O_WRONLY | os.O_APPEND)
    for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
        os.dup2(source, target)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv, sys.path[0] = request["argv"], str(Path(request["argv"][0]).parent)
    sys.stdout.reconfigure(line_buffering=True)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        return error.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve():
    import gc

    import torch._dynamo  # noqa: F401  (the first optimizer would import it)

    import steadyloop.run.run  # noqa: F401

    gc.freeze()
    for line in sys.stdin:
        if (pid := os.fork()) == 0:
            os._exit(become(json.loads(line)))
        os.write(1, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    serve()
