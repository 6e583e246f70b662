"""Read a lone weights file without running code from it."""

from __future__ import annotations

import argparse
import os
import pickle
import re
import stat
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from steadyloop.checkpoint.decoding import PATHS
from steadyloop.errors import CheckpointError


def read_weights(path: str | os.PathLike[str]) -> object:
    """What a safetensors or `torch.save` file holds, on the CPU. The content decides which it is.

    Beyond what `weights_only=True` accepts, the file may hold argparse namespaces, paths and NumPy values.
    """
    path = Path(path)
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise CheckpointError(f"{path} is not a file. Name a .safetensors or torch.save file.")
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from error
    if not start:
        raise CheckpointError(f"{path} is empty. Copy or download it again.")
    try:
        is_safetensors = start[8:] == b"{" and not start.startswith((b"PK\x03\x04", b"\x80\x02\x8a"))
        return _read_safetensors(path) if is_safetensors else _read_pickle(path)
    except MemoryError:
        raise
    except Exception as error:  # Given garbage, the unpickler raises almost any type.
        raise CheckpointError(_explain(path, error)) from error


def _explain(path: Path, error: Exception) -> str:
    named = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
    if named or "TorchScript" in str(error):
        cause = f"it would call {named[1]!r}" if named else "it is a TorchScript program"
        return (
            f"Refusing to load {path}: {cause}, and loading must run no code. If you trust the file, "
            "load it with torch yourself and save only its state_dict()."
        )
    # torch's own text for this advises turning the safety off.
    cause = "unsupported pickle data" if isinstance(error, pickle.UnpicklingError) else f"{error!r:.200}"
    return (
        f"{path} is not a whole safetensors or torch.save file of plain weights ({cause}). "
        "Check the path, or copy or download it again."
    )


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    with safetensors.safe_open(path, framework="pt", device="cpu") as file:
        # Cloned, because the library's tensors are a map of the file.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
    # Like safetensors' save_model, we store a tied weight once and note its other names here.
    tied = {name: tensors[key] for name, key in metadata.items() if key in tensors and name != "format"}
    return {**tied, **tensors}


def _read_pickle(path: Path) -> object:
    # On leaving, safe_globals forgets all it was given, even what the user had allowed before.
    already = torch.serialization.get_safe_globals()
    extra = [item for item in _harmless() if item not in already]
    with torch.serialization.safe_globals(extra), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)


def _harmless() -> list[Any]:
    """Constructors of plain data, under each name that Python and NumPy versions have pickled them by."""
    builders: list[Any] = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    return [
        argparse.Namespace,
        np.ndarray,
        np.dtype,
        bytes,  # An empty array's data is pickled as a call to it.
        (bytes, "__builtin__.bytes"),
        *{type(np.dtype(code)) for code in np.typecodes["All"] if code != "O"},
        *((f, f"numpy.{core}.multiarray.{f.__name__}") for f in builders for core in ("core", "_core")),
        *((cls, f"{module}.{name}") for name, cls in PATHS.items() for module in ("pathlib", "pathlib._local")),
    ]
