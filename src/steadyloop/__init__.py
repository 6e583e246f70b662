"""Support code for a PyTorch training loop that you own: kill the job, run it again, get the same bits.

The names below are the public interface. Each is imported on first use, so that tools that only read a run
folder start without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from steadyloop import errors
from steadyloop.errors import SteadyloopError
from steadyloop.version import __version__

if TYPE_CHECKING:
    from steadyloop.checkpoint.modules import trainable
    from steadyloop.data.loader import Loader
    from steadyloop.distributed.ranks import broadcast, gather, is_main, rank, world_size
    from steadyloop.distributed.wrappers import unwrap
    from steadyloop.folder.loading import load
    from steadyloop.folder.reading import read_run
    from steadyloop.metrics.evaluation import evaluate, predict
    from steadyloop.metrics.mean import Mean, accuracy
    from steadyloop.run.run import Run

__all__ = [
    "Loader",
    "Mean",
    "Run",
    "SteadyloopError",
    "__version__",
    "accuracy",
    "broadcast",
    "errors",
    "evaluate",
    "gather",
    "is_main",
    "load",
    "predict",
    "rank",
    "read_run",
    "trainable",
    "unwrap",
    "world_size",
]

_HOMES = {
    "Loader": "data.loader",
    "Mean": "metrics.mean",
    "Run": "run.run",
    "accuracy": "metrics.mean",
    "evaluate": "metrics.evaluation",
    "broadcast": "distributed.ranks",
    "gather": "distributed.ranks",
    "is_main": "distributed.ranks",
    "rank": "distributed.ranks",
    "world_size": "distributed.ranks",
    "load": "folder.loading",
    "predict": "metrics.evaluation",
    "read_run": "folder.reading",
    "trainable": "checkpoint.modules",
    "unwrap": "distributed.wrappers",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # Seen by a type checker, it would make every misspelt name valid.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'steadyloop' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"steadyloop.{_HOMES[name]}"), name)
        return value
