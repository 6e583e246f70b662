"""Describe a start: the command, the versions, the machine and the commit."""

from __future__ import annotations

import contextlib
import os
import platform
import socket
import sys
from pathlib import Path
from typing import Any

from steadyloop.folder.code import describe_commit, working_directory
from steadyloop.masking import mask_command
from steadyloop.version import __version__


def describe_start() -> dict[str, Any]:
    """Describe this process in plain JSON."""
    import numpy
    import torch

    versions = {
        "python": platform.python_version(),
        "steadyloop": __version__,
        "torch": str(torch.__version__),
        "numpy": numpy.__version__,
    }
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
        with contextlib.suppress(RuntimeError):  # A mismatched cuDNN matters only to a run that uses it.
            if cudnn := torch.backends.cudnn.version():
                versions["cudnn"] = str(cudnn)
    cwd = working_directory()
    return {
        "command": mask_command(sys.orig_argv),
        "cwd": str(cwd) if cwd else None,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "versions": versions,
        "machine": {
            "system": platform.system(),
            "architecture": platform.machine(),
            "cpu": _cpu_model(),
            "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        },
        "git": describe_commit(),
    }


def _cpu_model() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
