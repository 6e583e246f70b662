"""The process in which spoilt folders are opened, with its memory, its time and its paths watched.

Usage: sandbox.py PIPE. Each line of the pipe is a request, and each answer is a line of output that starts with MARK.
"""

import contextlib
import faulthandler
import io
import json
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

MARK = "answer: "
MEMORY = 1 << 30  # beyond what the process has mapped already. The folders hold under 1 MB.
BLOCKED_SECONDS = 60
# The events that name paths, with how many they name. The first kind follows a link at the path's end.
FOLLOWING = {"open": 1, "os.listdir": 1, "os.scandir": 1, "os.truncate": 1, "os.chmod": 1}
NOT_FOLLOWING = {"os.remove": 1, "os.rmdir": 1, "os.mkdir": 1, "os.rename": 2, "os.link": 2, "os.symlink": 2}


class Fence:
    """Notes the paths that are used outside an arena, other than in reading the installation."""

    def __init__(self):
        import steadyloop

        places = [sys.prefix, sys.base_prefix, Path(steadyloop.__file__).parent, Path(__file__).parent.parent]
        self._readable = tuple(os.path.realpath(place) + "/" for place in (*places, "/proc", "/sys"))
        self.arena, self.strayed = None, []
        sys.addaudithook(self._hear)

    def _hear(self, event, arguments):
        if self.arena is None or not (count := FOLLOWING.get(event) or NOT_FOLLOWING.get(event)):
            return
        for path in (os.fsdecode(path) for path in arguments[:count] if not isinstance(path, int | None)):
            parent, name = (path, "") if event in FOLLOWING else os.path.split(path)
            real = os.path.normpath(f"{os.path.realpath(parent)}/{name}") + "/"
            reads = event in ("os.listdir", "os.scandir") or (event == "open" and not arguments[2] & os.O_ACCMODE)
            is_code = (reads and real.startswith(self._readable)) or "/__pycache__/" in real
            is_code |= event == "os.listdir" and path in sys.path  # An import looks for its module.
            if not (real.startswith(f"{self.arena}/") or is_code or real == f"{os.devnull}/"):
                self.strayed.append(f"a path outside the folder: {event} {path}")


def faults_of(call):
    """Returns whether the call gave a value, and the promises that it broke."""
    from steadyloop import SteadyloopError

    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            call()
    except Exception as error:
        cause, text = error, "".join(traceback.format_exception(error, limit=-6, chain=False))[-3000:]
        while cause is not None:
            if isinstance(cause, MemoryError) or "allocate memory" in str(cause):
                return False, [f"a huge allocation: {text}"]
            cause = cause.__cause__ or cause.__context__
        return False, [] if isinstance(error, SteadyloopError) else [f"another exception: {text}"]
    return True, []


def serve(pipe):
    sys.path[0] = str(Path(__file__).parent.parent)
    from fuzz import doors

    warnings.simplefilter("ignore")
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)  # Shows where it was, and then ends the process.
    tempfile.gettempdir()  # Its first call writes there.
    fence = Fence()
    vars(sys.modules["__main__"]).pop("__file__")  # Or each Run would ask git about this checkout.
    for line in pipe:
        request = json.loads(line)
        fence.arena, fence.strayed, faults, values = os.path.realpath(request["arena"]), [], [], []
        folder, other, out = (Path(request[name]) for name in ("folder", "other", "out"))
        os.chdir(out)
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MEMORY, resource.getrlimit(resource.RLIMIT_AS)[1]))
        signal.setitimer(signal.ITIMER_PROF, request["cpu_seconds"])
        faulthandler.dump_traceback_later(BLOCKED_SECONDS, exit=True)
        for door in request["doors"]:
            for call in getattr(doors, door)(folder, other, out):
                gave_value, broken = faults_of(call)
                values.append(gave_value)
                faults += broken
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_PROF, 0)
        fence.arena = None
        print(MARK + json.dumps({"values": values, "faults": faults + fence.strayed}), flush=True)


if __name__ == "__main__":
    with Path(sys.argv[1]).open() as requests:
        serve(requests)
