"""Name the conditions under which a resume is exact, and say which of them have changed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch

from steadyloop.checkpoint.optimizers import parameters_of
from steadyloop.config.snapshot import differences
from steadyloop.distributed.wrappers import plain_modules
from steadyloop.metrics.torch_metrics import is_metric
from steadyloop.state.registry import Carried, Registry

PROCESSES, PIECES = "process count", "pieces"
THREADS_GIVEN = "OMP_NUM_THREADS"  # With pieces: what decided the set-up's thread count, for a replay to do the same.


def fixed_conditions(
    start: Mapping[str, Any], device: torch.device, world_size: int, tensor_parallel: int = 1
) -> dict[str, Any]:
    """What decides the last bits of a result, and does not change while a process lives."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else start["machine"]["cpu"]
    return {
        **start["versions"],
        "architecture": start["machine"]["architecture"],
        "CPU instructions": start["machine"]["cpu_capability"],
        "device": f"{device.type} ({hardware})",
        PROCESSES: world_size,
        **({"tensor_parallel": tensor_parallel} if tensor_parallel > 1 else {}),
    }


def current_conditions(fixed: Mapping[str, Any], tracked: Registry) -> dict[str, Any]:
    models, steppers = tracked.modules().values(), tracked.piece_steppers().values()
    # Checkpoints from before `reset_rnn_dropout` lack this entry, so a resume from one says that its draws change.
    resets = torch.cuda.is_initialized() and any(_has_cudnn_dropout(x) for model in models for x in model.modules())
    return {
        **fixed,
        **({"cuDNN's dropout state": "reset at each step"} if resets else {}),
        **({PIECES: max(x.pieces or 0 for x in steppers)} if steppers and not _stepped_otherwise(tracked) else {}),
        **({"micro_batch": sizes} if any(sizes := [x.micro_batch or 0 for x in steppers]) else {}),
        **({THREADS_GIVEN: os.environ.get(THREADS_GIVEN, "")} if steppers else {}),
        "thread count": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def with_pieces_to_come(now: Mapping[str, Any], saved: Mapping[str, Any], tracked: Registry) -> dict[str, Any]:
    """At the top of the script, or of an epoch that builds its objects, the stepper is yet to be tracked."""
    is_early = not tracked.objects or any(isinstance(x, Carried) for x in tracked.objects.values())
    keys = (PIECES, "micro_batch", "thread count") if is_early and PIECES in saved and PIECES not in now else ()
    return {**now, **{key: saved[key] for key in keys if key in saved}}


def _stepped_otherwise(tracked: Registry) -> list[str]:
    """The optimizers with a parameter that no stepper with pieces trains."""
    covered = {id(x) for stepper in tracked.piece_steppers().values() for x in parameters_of(stepper.optimizer)}
    optimizers = ((name, x) for name, x in tracked.members.items() if isinstance(x, torch.optim.Optimizer))
    return [name for name, x in optimizers if not covered.issuperset(map(id, parameters_of(x)))]


def left_out_by_pieces(tracked: Registry) -> list[str]:
    """What may still depend on the process count."""
    found = [
        f"`{name}` has no such stepper, so what it trains depends on the process count"
        for name in _stepped_otherwise(tracked)
    ]
    for name, module in tracked.modules().items():
        if any(is_metric(layer) for _, layer in plain_modules(module)):
            found.append(f"torchmetrics adds up `{name}` rank by rank, so its last digits depend on the process count")
        if any(
            type(x).__name__ == "OptimizedModule" or getattr(x, "_compiled_call_impl", None) for x in module.modules()
        ):
            found.append(f"torch.compile may choose other kernels for `{name}` at another process count")
    return found


def that_matter(saved: Mapping[str, Any], now: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both, without the process count if equal pieces make up for it."""
    is_free = saved.get(PIECES) is not None and saved[PIECES] == now.get(PIECES)
    left_out = (THREADS_GIVEN, PROCESSES) if is_free else (THREADS_GIVEN,)
    one, other = ({key: x for key, x in side.items() if key not in left_out} for side in (saved, now))
    return one, other


def shares_of(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Circumstances` that say how the batches were divided."""
    is_moved = any(saved.get(key) != now.get(key) for key in (PROCESSES, PIECES))
    return {"other_shares": is_moved, "same_pieces": PROCESSES not in that_matter(saved, now)[1]}


def _has_cudnn_dropout(layer: torch.nn.Module) -> bool:
    is_stacked = isinstance(layer, torch.nn.RNNBase) and layer.dropout > 0 and layer.num_layers > 1
    return is_stacked and next(layer.parameters()).is_cuda


def inexact_reasons(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Why a resume from a checkpoint with the `saved` conditions cannot be exact."""
    reasons = [str(change) for change in differences(*that_matter(saved, now))]
    if now["device"].startswith("cuda") and not now["deterministic"]:
        reasons.append("CUDA kernels vary from call to call unless Run gets deterministic=True")
    elif now["device"].startswith("cuda") and torch.is_deterministic_algorithms_warn_only_enabled():
        reasons.append("under deterministic='warn', the kernels that torch warns of vary from call to call")
    return reasons
