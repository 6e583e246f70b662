"""The errors that steadyloop raises. Each message names the cause and the remedy."""

from __future__ import annotations

import importlib
import operator
from types import ModuleType
from typing import Any


class SteadyloopError(Exception):
    """Base of every error that steadyloop raises."""


class UsageError(SteadyloopError, ValueError):
    """An argument or a sequence of calls that cannot work."""


class ArgumentTypeError(UsageError, TypeError):
    """An argument of the wrong kind, or one too many."""


class UnstorableError(UsageError, TypeError):
    """A value that a checkpoint, the history or the config cannot hold."""


class DataError(UsageError):
    """A file of images, point clouds or readings cannot be read, or can be read in more than one way."""


class FolderError(SteadyloopError):
    """The run folder cannot be used: it is locked, read-only, foreign, or of a newer format."""


class CheckpointError(SteadyloopError):
    """A checkpoint could not be written, found or loaded."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are missing, cut short or altered."""


class ResumeError(SteadyloopError):
    """The script or its config no longer matches the run that it would continue."""


class NonFiniteError(SteadyloopError, FloatingPointError):
    """A training loss or a weight became NaN or infinite."""


class RequeueError(SteadyloopError):
    """SLURM did not put the job back in its queue. The checkpoint is not affected."""


class OutOfMemoryError(SteadyloopError, RuntimeError):
    """Memory ran out, and a smaller micro-batch cannot help."""


class RankError(SteadyloopError):
    """The processes of a job could not find each other, or took different paths through the script."""


class MissingExtraError(SteadyloopError, ImportError):
    """A feature needs a library that is not installed."""


class Stopped(SystemExit):
    """A signal ended the run. The exit code is 128 plus the signal's number, and the same command continues it."""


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
