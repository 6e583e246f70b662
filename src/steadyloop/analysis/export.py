"""Write a run's weights or history as one file that needs no steadyloop."""

from __future__ import annotations

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steadyloop.analysis.spreadsheet import history_table, write_csv
from steadyloop.atomic import atomic_path
from steadyloop.errors import CheckpointError, FolderError, UsageError
from steadyloop.folder.checkpoints import CheckpointDirectory, SavedCheckpoint
from steadyloop.folder.reading import RunView, read_run

WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth")
_NESTING = 3  # levels of a tracked object in which a module is looked for


@dataclass(frozen=True)
class Exported:
    """What `export_weights` wrote."""

    path: Path
    name: str  # of the tracked object
    step: int
    entries: int
    missing: list[str]  # frozen parameters that a `trainable` view left out; load with strict=False if there are any


def export_history(folder: str | os.PathLike[str], path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a run's metrics as a CSV file, with a column for each logged or attached name.

    Args:
        folder: The run folder.
        path: The file to write.
        overwrite: Replace the file if it exists.

    >>> export_history("runs/a", "metrics.csv")
    """
    run = read_run(folder)
    target = _target(run, path, overwrite)
    with writing(target) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, history_table(run.folder))


def export_weights(
    folder: str | os.PathLike[str],
    path: str | os.PathLike[str],
    which: str | int = "last",
    *,
    name: str | None = None,
    ema: bool = False,
    base: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> Exported:
    """Write one model's weights, atomically and unsharded, as a file for the plain model's `load_state_dict`.

    Args:
        folder: The run folder.
        path: The file to write, ending in .safetensors, .pt or .pth.
        which: The checkpoint: "last", "best", a name given to `run.save`, or a step.
        name: The tracked name of the module, if the run has several.
        ema: Export the EMA weights.
        base: A weights file with the frozen parameters that `trainable` left out, to export the full model.
        overwrite: Replace the file if it exists.

    Returns:
        What was written: `path`, `name`, `step`, the number of `entries`, and the frozen parameters still `missing`.

    >>> export_weights("runs/a", "model.safetensors").step
    3
    """
    run = read_run(folder)
    target = _target(run, path, overwrite)
    if target.suffix.lower() not in WEIGHT_SUFFIXES:
        raise UsageError(
            f"Cannot tell the format of {target}. End its name in .safetensors or .pt, or .csv for history."
        )
    step, (name, state) = run.read(which, lambda saved: (saved.step, _choose(saved, name, ema)))
    missing = [key for key in _frozen(run, name, state) if key not in state]
    state = _plain(state)
    if base is not None:
        state.update(_from_base(Path(base).expanduser(), missing, name))
        missing = []
    with writing(target) as temporary:
        (_save_safetensors if target.suffix.lower() == ".safetensors" else _save_torch)(state, temporary)
    return Exported(target, name, step, len(state), missing)


def _target(run: RunView, path: str | os.PathLike[str], overwrite: bool) -> Path:
    target = Path(path).expanduser()
    if Path(os.path.realpath(target)).is_relative_to(CheckpointDirectory(run.folder).path.resolve()):
        raise UsageError(f"{target} lies among the run's checkpoints. Export to another folder.")
    if os.path.lexists(target) and not overwrite:
        raise UsageError(f"{target} exists. Choose another name, or replace it with --force (overwrite=True).")
    return target


@contextlib.contextmanager
def writing(target: Path) -> Iterator[Path]:
    """A temporary path that becomes `target` once it is whole."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(target) as temporary:
            yield temporary
    except OSError as error:
        raise FolderError(f"Cannot write {target}: {error.strerror or error}. Choose another place.") from error


def _choose(saved: SavedCheckpoint, name: str | None, ema: bool) -> tuple[str, Mapping[str, Any]]:
    objects = saved.meta["objects"]
    usual = "ema" if ema else "model"
    if name is not None:
        owners = [owner for owner in objects if f"{name}.".startswith(f"{owner}.")]
    else:
        owners = sorted(objects, key=lambda owner: owner != usual)
    found: dict[str, Mapping[str, Any]] = {}
    for owner in owners:
        try:
            value = saved.read(owner)
        except CheckpointError as error:
            # An object that holds a class of the user's is no obstacle, unless it may be the one that is wanted.
            if type(error) is CheckpointError and name is None and owner != usual:
                continue
            raise
        for key, state in _modules_in(value, owner, _NESTING):
            if key == name and (not ema or _is_average(state)):
                return key, state
            if name is None and _is_average(state) == ema:
                found[key] = state
        if usual in found:
            return usual, found[usual]
    if len(found) == 1:
        return found.popitem()
    kind = "EMA" if ema else "module"
    if found:
        raise UsageError(f"{saved.path} holds several {kind}s: {list(found)}. Choose one with --name (name=).")
    named = "" if name is None else f" named {name!r}"
    raise UsageError(f"{saved.path} holds no {kind}{named}. The run tracked {objects[:20]}.")


def _modules_in(value: Any, name: str, levels: int) -> Iterator[tuple[str, Mapping[str, Any]]]:
    from steadyloop.checkpoint.modules import check_state_dict

    if isinstance(value, Mapping) and hasattr(value, "_metadata"):  # Only a module's state dict has that.
        try:
            check_state_dict(value)
        except CheckpointError as error:
            raise CheckpointError(f"Cannot export {name!r}: {error}. Use another checkpoint.") from error
        yield name, value
    elif isinstance(value, Mapping) and levels:
        for key, item in value.items():
            yield from _modules_in(item, f"{name}.{key}", levels - 1)


def _own_average(state: Any) -> Any:
    return state._metadata.get("", {}).get("ema")


def _is_averaged_model(state: Mapping[str, Any]) -> bool:
    return "n_averaged" in state and all(key == "n_averaged" or key.startswith("module.") for key in state)


def _is_average(state: Mapping[str, Any]) -> bool:
    return _own_average(state) is not None or _is_averaged_model(state)


def _plain(state: Any) -> OrderedDict[str, Any]:
    """The state under the plain model's names, which torch's AveragedModel keeps under `module.`."""
    prefix = "module." if _is_averaged_model(state) else ""
    plain = OrderedDict((key.removeprefix(prefix), value) for key, value in state.items() if key.startswith(prefix))
    vars(plain)["_metadata"] = OrderedDict(
        (f"{key}.".removeprefix(prefix).removesuffix("."), {name: x for name, x in entry.items() if name != "ema"})
        for key, entry in state._metadata.items()
        if f"{key}.".startswith(prefix)
    )
    return plain


def _frozen(run: RunView, name: str, state: Mapping[str, Any]) -> list[str]:
    if (average := _own_average(state)) is not None:
        return list(average["shared"])
    # A best checkpoint does not record what is frozen, so ask the newest that does.
    for saved in reversed(run.checkpoints):
        if saved.resumable:
            with contextlib.suppress(CheckpointError):
                return list(saved.read_rest()["extras"]["modules"].get(name, {}).get("frozen", ()))
    return []


def _from_base(path: Path, missing: list[str], name: str) -> dict[str, Any]:
    from steadyloop.checkpoint.foreign import under_names
    from steadyloop.checkpoint.weights import read_weights

    if not missing:
        raise UsageError(f"{name!r} was saved whole, so nothing is needed from {path}. Leave out --base (base=).")
    content = read_weights(path)
    base = under_names({str(key): x for key, x in content.items()}, missing) if isinstance(content, Mapping) else {}
    if absent := [key for key in missing if key not in base]:
        raise UsageError(
            f"{path} lacks {len(absent)} of the frozen parameters, such as {absent[0]!r}. "
            "Give a state dict of the same model."
        )
    return {key: base[key] for key in missing}


def _save_safetensors(state: Mapping[str, Any], path: Path) -> None:
    import safetensors.torch
    import torch

    from steadyloop.checkpoint.blocks import is_vast

    tensors, seen = {}, set()
    for key, value in state.items():
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_quantized:
            raise UsageError(
                f"{key!r} is not a dense tensor, and safetensors holds nothing else. Export to a .pt file."
            )
        if is_vast(value):
            raise UsageError(
                f"{key!r} is expanded to {value.nbytes:,} bytes, and would be written in full. Export to a .pt file."
            )
        # The format has no ties, and load_state_dict wants every name, so a tied weight is written under each.
        tensor = value.detach().contiguous()
        tensors[key] = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor
        seen.add(tensor.untyped_storage().data_ptr())
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise CheckpointError(
            f"safetensors could not write the file ({error!r}). Check the disk, or use .pt."
        ) from error
    path.chmod(mode)  # Some versions make the file private, whatever the umask.


def _save_torch(state: Mapping[str, Any], path: Path) -> None:
    import torch

    try:
        with path.open("wb") as file:
            torch.save(state, file)
    except RuntimeError as error:  # torch's word for a failed write
        raise OSError(str(error)) from error
