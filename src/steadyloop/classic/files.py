"""Write the original code's checkpoints and collections atomically, and read them without running code."""

from __future__ import annotations

import copy
import io
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import nn

from steadyloop.atomic import atomic_path
from steadyloop.checkpoint.foreign import fitted_state, under_names
from steadyloop.checkpoint.modules import module_of, module_state
from steadyloop.checkpoint.objects import check_stateful, load_state, state_of
from steadyloop.checkpoint.weights import read_weights
from steadyloop.classic.progress import green, magenta
from steadyloop.data.batches import to_device
from steadyloop.distributed import ranks
from steadyloop.errors import CheckpointError, UsageError
from steadyloop.optim.ema import EMA


# Each of these is also the type that a script caught from the original.
class FailedSave(CheckpointError, OSError, RuntimeError):
    """A file could not be written."""


class MissingFile(CheckpointError, FileNotFoundError):
    """There is no such file to load."""


class MissingEntry(CheckpointError, KeyError):
    """A checkpoint lacks a key."""

    __str__ = Exception.__str__  # KeyError would put the message in quotes.


class UnfitEntry(CheckpointError, RuntimeError, ValueError):
    """A saved state does not fit its object."""


@contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Like `open(path, "wb")`, but the earlier file stays until the block has succeeded."""
    try:
        if Path(path).exists() and not Path(path).is_file():  # A rename would destroy a pipe or a device.
            with Path(path).open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))  # Write through a link, as `open` does.
        with atomic_path(target) as temporary, temporary.open("wb") as file:
            with suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
    except (OSError, RuntimeError) as error:
        # After a failed write, torch's attempt to close its archive raises a second error that hides the reason.
        cause = error.__context__ if isinstance(error, RuntimeError) else None
        cause = cause if isinstance(cause, OSError) else error
        raise FailedSave(
            f"Cannot write {path}: {getattr(cause, 'strerror', None) or cause}. Any earlier file is unchanged. "
            "Check that the folder exists, is writable and has room."
        ) from error


def _save(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
    with ExitStack() as stack:
        file = stack.enter_context(_replacing(f)) if isinstance(f, (str, os.PathLike)) else f
        torch.save(obj, file, *args, **kwargs)


def save_on_master(*args: Any, **kwargs: Any) -> None:
    """`torch.save` on rank 0, atomic when given a path. Other ranks do not wait. Modern: `run.track`, `run.save`."""
    if ranks.is_main():
        _save(*args, **kwargs)


def save_checkpoint(opt: Any, model: Any, keys: Iterable[str], train_it: int) -> None:
    """Save the state of `model`'s attributes `keys` atomically. Modern: `run.track` and `run.save`.

    The file is `checkpoint/<opt.group>/<opt.name>/train_it<train_it>.npz`, in torch's format despite that ending.
    """
    states = {key: getattr(model, key).state_dict() for key in keys}
    path = Path(f"checkpoint/{opt.group}/{opt.name}/train_it{train_it}.npz")
    path.parent.mkdir(parents=True, exist_ok=True)
    _save(states, path)
    print(green(f"checkpoint saved: ({opt.group}) {opt.name}, train_it {train_it}"))


def restore_checkpoint(opt: Any, model: Any, load_name: str | os.PathLike[str], keys: Iterable[str]) -> None:
    """Load all of `model`'s attributes `keys` from the torch file `load_name`, or none. Modern: `sl.load`.

    The file may hold an argparse Namespace, NumPy values and the prefixes of DDP or torch.compile. One that would
    run code is refused. Modules stay on their device, and other tensors go to `opt.device`.
    """
    print(magenta(f"loading checkpoint {load_name}..."))
    objects = {key: getattr(model, key) for key in keys}
    for key, value in objects.items():
        check_stateful(key, value)
    content = read_weights(_existing(load_name))
    saved = content if isinstance(content, Mapping) else {}
    if absent := [key for key in objects if key not in saved]:
        raise MissingEntry(f"{load_name} holds no {absent}, so nothing was loaded. Choose among {list(saved)[:20]}.")
    states, key = {}, ""
    try:
        for key, value in objects.items():
            if (module := module_of(value)) is not None:
                states[key] = fitted_state(key, value, module, saved[key], strict=True)
            else:
                states[key] = to_device(saved[key], torch.device(opt.device))
        # Only loading shows whether the other objects fit, so they go first, and each step can be undone.
        with ExitStack() as undo:
            for key in sorted(objects, key=lambda name: module_of(objects[name]) is not None):
                undo.callback(load_state, objects[key], copy.deepcopy(state_of(objects[key])))
                load_state(objects[key], states[key])
            undo.pop_all()
    except CheckpointError as error:
        raise UnfitEntry(
            f"Cannot load {key!r} from {load_name}: {error}. Nothing was loaded. "
            "Build it as it was when saved, or leave it out of keys."
        ) from error


def _existing(name: str | os.PathLike[str]) -> Path:
    if not (path := Path(name)).exists():
        raise MissingFile(f"There is no file {path.absolute()}. Check the path and the working directory.")
    return path


def _load_checkpoint_for_ema(model_ema: Any, checkpoint: Mapping[str, Any]) -> None:
    """Load the state dict `checkpoint` into `model_ema`. Modern: `run.track(ema=sl.EMA(model))`.

    It takes timm's `ModelEma`, `sl.EMA`, a module that keeps its average in `.module`, and anything else that has
    `load_state_dict`.
    """
    if hasattr(model_ema, "_load_checkpoint"):
        file = io.BytesIO()
        torch.save({"state_dict_ema": checkpoint}, file)
        file.seek(0)
        model_ema._load_checkpoint(file)
        return
    if not hasattr(model_ema, "load_state_dict"):
        raise UsageError(f"A {type(model_ema).__name__} has no load_state_dict. Pass the average, such as sl.EMA.")
    inner = getattr(model_ema, "module", None) if isinstance(model_ema, nn.Module) else None
    # Scripts save the weights of the averaged copy more often than the state of its holder.
    if isinstance(inner, nn.Module) and checkpoint.keys() == module_state(inner).keys():
        model_ema = inner
    if isinstance(model_ema, (nn.Module, EMA)):
        checkpoint = under_names(checkpoint, state_of(model_ema))
    try:
        load_state(model_ema, checkpoint)
    except CheckpointError as error:
        raise UnfitEntry(f"Cannot load the average: {error}. Build its model as it was when saved.") from error


class Collector:
    """A list of values, `collections`, that `save` writes to the `.npy` file `fn`. Modern: `run.log`, `sl.read_run`.

    The first save keeps an earlier run's `loss.npy` as `loss.1.npy`, or under the next free number.
    """

    _own_file: str | None = None

    def __init__(self, fn: str | os.PathLike[str]) -> None:
        self.fn = os.fspath(fn).removesuffix(".npy") + ".npy"
        self.collections: list[Any] = []

    @classmethod
    def load(cls, fn: str | os.PathLike[str]) -> Collector:
        """Continue the collector saved in `fn`. A file of pickled objects, which could run code, is refused."""
        collector = cls(fn)
        path = _existing(collector.fn)
        try:
            # Mapped, so that a damaged header cannot ask for more memory than the file has bytes.
            collector.collections = np.atleast_1d(np.lib.format.open_memmap(path, mode="r")).tolist()
        except (OSError, ValueError) as error:
            if "Python objects" in str(error):
                raise CheckpointError(
                    f"Refusing to load {path}: it holds pickled objects, and loading must run no code. "
                    "If you trust the file, open it with numpy.load(..., allow_pickle=True)."
                ) from error
            raise CheckpointError(f"Cannot read {path} as a .npy file ({error!s:.200}). Copy it again.") from error
        return collector

    def append(self, item: Any) -> None:
        """Add `item`. A tensor is stored as a number or a list."""
        if isinstance(item, torch.Tensor):
            item = item.item() if item.numel() == 1 else item.tolist()
        self.collections.append(item)

    def save(self) -> None:
        """Write all the values so far, atomically."""
        values = np.array(self.collections)
        with _replacing(self.fn) as file:
            np.save(file, values)
            file.flush()
            if self._own_file != self.fn:
                _keep_copy(Path(self.fn))
        self._own_file = self.fn


def _keep_copy(path: Path) -> None:
    """A copy and not a rename, so that the file has its name at every instant."""
    if path.is_file():
        numbered = (path.with_name(f"{path.stem}.{number}.npy") for number in itertools.count(1))
        with atomic_path(next(name for name in numbered if not os.path.lexists(name))) as temporary:
            shutil.copy(path, temporary)
