"""Kill this process at one of its file operations, in whichever thread. The operations themselves stay real."""

import builtins
import io
import itertools
import os
import signal
import stat

CALLS = {
    "create": ("mkdir", "link", "symlink"),
    "write": ("write", "pwrite", "writev", "pwritev", "ftruncate", "posix_fallocate"),
    "sync": ("fsync", "fdatasync"),
    "rename": ("rename", "replace"),
    "delete": ("unlink", "remove", "rmdir"),
}
_write, _open = os.write, io.open


def tell(*words):
    """One line for the harness, in one call, so that neither a kill nor another thread can tear it."""
    _write(1, ("\n@" + " ".join(map(str, words)) + "\n").encode())


def _changes_a_file(operation, arguments, options):
    if operation == "write":
        return stat.S_ISREG(os.fstat(arguments[0]).st_mode)
    return operation != "delete" or os.access(arguments[0], os.F_OK, dir_fd=options.get("dir_fd"))


class Tripwire:
    """Once `armed`, lets `skip` operations of one kind pass, and kills "before", "within" or "after" the next."""

    def __init__(self, operation, skip, moment):
        self.armed = False
        self._operation, self._skip, self._moment = operation, skip, moment
        self._seen, self._pid = itertools.count(), os.getpid()
        for kind, names in CALLS.items():
            for name in names:
                if hasattr(os, name):
                    setattr(os, name, self._around(kind, getattr(os, name)))
        builtins.open = io.open = self._opener()

    def _around(self, operation, call):
        def watched(*arguments, **options):
            wanted = self.armed and operation == self._operation and os.getpid() == self._pid
            due = wanted and _changes_a_file(operation, arguments, options) and next(self._seen) == self._skip
            if due and self._moment == "before":
                self._die("before")
            if due and self._moment == "within" and isinstance(arguments[1], bytes | bytearray | memoryview):
                data = bytes(arguments[1])
                call(arguments[0], data[: len(data) // 2], *arguments[2:])
                self._die("within")
            try:
                result = call(*arguments, **options)
                if operation == "rename":
                    tell("renamed", os.path.basename(arguments[1]))  # noqa: PTH119
                return result
            finally:
                if due:
                    self._die("after")

        return watched

    def _opener(self):
        """`open`, put together as Python does, but over a raw file whose system calls can be watched."""
        write, truncate = self._around("write", _write), self._around("write", lambda _, call: call())

        class Raw(io.FileIO):
            def write(self, data):
                return write(self.fileno(), data)

            def truncate(self, size=None):
                return truncate(self.fileno(), lambda: io.FileIO.truncate(self, size))

        create = self._around("create", Raw)

        def watched(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, closefd=True, opener=None):
            if isinstance(file, int) or not set(mode) & set("wxa+"):
                return _open(file, mode, buffering, encoding, errors, newline, closefd, opener)
            raw = (Raw if "r" in mode else create)(os.fspath(file), mode.replace("t", ""), closefd, opener)
            if buffering == 0:
                return raw
            buffered = (io.BufferedRandom if "+" in mode else io.BufferedWriter)(raw)
            return buffered if "b" in mode else io.TextIOWrapper(buffered, encoding, errors, newline, buffering == 1)

        return watched

    def _die(self, moment):
        tell("tripped", moment, self._operation)
        os.kill(self._pid, signal.SIGKILL)
