"""The errors that steadyloop raises. Each message names the cause and the remedy."""

from __future__ import annotations

import importlib
import operator
import shlex
from types import ModuleType
from typing import Any


class SteadyloopError(Exception):
    """Base of every error that steadyloop raises."""


class UsageError(SteadyloopError, ValueError):
    """An argument or a sequence of calls that cannot work."""


class ArgumentTypeError(UsageError, TypeError):
    """An argument has the wrong type, or there is one too many."""


class UnstorableError(UsageError, TypeError):
    """A value that a checkpoint, the history or the config cannot hold."""


class DataError(UsageError):
    """A file of images, point clouds or a time series is unreadable or ambiguous."""


class FolderError(SteadyloopError):
    """The run folder cannot be used: it is locked, read-only, not a run folder, or of a newer format."""


class CheckpointError(SteadyloopError):
    """A checkpoint could not be written, found or loaded."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint is corrupt: its files are missing, truncated or altered."""


class ResumeError(SteadyloopError):
    """The script or its config no longer matches the run that it would resume."""


class NonFiniteError(SteadyloopError, FloatingPointError):
    """A training loss or a weight became NaN or infinite."""


class RequeueError(SteadyloopError):
    """SLURM did not requeue the job. The checkpoint is not affected."""


class OutOfMemoryError(SteadyloopError, RuntimeError):
    """Memory ran out, and a smaller micro-batch cannot help."""


class RankError(SteadyloopError):
    """The ranks of a job could not connect, or took different paths through the script."""


class MissingExtraError(SteadyloopError, ImportError):
    """A feature needs a library that is not installed."""


class Stopped(SystemExit):
    """The run has saved and stopped, and the same command resumes it.

    The exit code is 128 plus the signal's number, that of SIGUSR1 for `time_limit`, and 0 for `run.pause()`.
    """


def in_the_loop(step: int) -> str:
    """A step's other number, for a message that sends the user to their loop."""
    return f" (the iteration in which run.step is {step - 1})" if step else ""


def how_to_explain(folder: object) -> str:
    return f"To find the cause, run: steadyloop explain {shlex.quote(str(folder))}"


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it on a GPU only, and wraps even that in other errors."""
    words = ("out of memory", "can't allocate memory", "status_alloc_failed")
    by_type = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return by_type or any(word in str(error).lower() for word in words)


def whole_number(name: str, value: Any, least: int) -> int:
    """An argument that must be an integer of at least `least`."""
    try:
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    except TypeError:
        pass
    raise UsageError(f"{name} must be an integer of at least {least}, but is {value!r}.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {module}, which could not be imported ({error}). "
            f"Install steadyloop with its '{extra}' extra: pip install '.[{extra}]' in its source folder."
        ) from error
