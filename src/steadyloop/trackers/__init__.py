"""Where a run shows its progress and sends its metrics."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steadyloop.trackers.mlflow import MLflow
    from steadyloop.trackers.protocol import RunInfo, Tracker
    from steadyloop.trackers.tensorboard import TensorBoard
    from steadyloop.trackers.wandb import WandB

__all__ = ["MLflow", "RunInfo", "TensorBoard", "Tracker", "WandB"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "protocol" if name in ("RunInfo", "Tracker") else name.lower()
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
