"""Imported by a fork server, this runs crash_me.py and resumes it, so that forks find all imports done."""

import contextlib
import importlib
import pkgutil
import sys
import tempfile
from pathlib import Path

import steadyloop.distributed

sys.path.append(str(Path(__file__).parent.parent / "scripts"))
for module in pkgutil.iter_modules(steadyloop.distributed.__path__, "steadyloop.distributed."):
    importlib.import_module(module.name)
importlib.import_module("tripwire")


def _leave(phase, step=None):
    if step == 5:
        raise InterruptedError


with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(sys.stdout):
    job, arguments = importlib.import_module("crash_me"), [folder + "/run", "--epochs=1", "--workers=0"]
    with contextlib.suppress(InterruptedError):
        job.main(arguments, _leave)
    job.main(arguments)
