"""The settings of each recipe, apart from its code so that `--help` need not import torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Any

from steadyloop.errors import UsageError


def setting(default: float, about: str, low: float = 0, high: float = math.inf) -> Any:
    """Declare a number from `low` to `high`. It becomes a flag, with `about` as its help."""
    return field(default=default, metadata={"help": about, "range": (low, high)})


def check_ranges(config: Any) -> None:
    for entry in fields(config):
        value, (low, high) = getattr(config, entry.name), entry.metadata["range"]
        if not low <= value <= high or value == math.inf:
            allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise UsageError(f"{entry.name} is {value}. Give a finite number {allowed}.")


@dataclass(frozen=True)
class ImageConfig:
    """Train a small vision transformer on handwritten digits."""

    epochs: int = setting(40, "passes over the training images; raise it to train a run further", low=1)
    batch_size: int = setting(64, "images in a step", low=1)
    lr: float = setting(3e-3, "peak learning rate")
    weight_decay: float = setting(0.05, "AdamW's weight decay")
    warmup: int = setting(80, "steps over which the learning rate rises")
    width: int = setting(64, "features of a patch, a multiple of --heads", low=1, high=4096)
    depth: int = setting(2, "transformer layers", low=1, high=256)
    heads: int = setting(4, "attention heads", low=1)
    dropout: float = setting(0.0, "dropout within the layers", high=1)
    augment: float = setting(1.0, "strength of the random turns, zooms and shifts; 0 for none", high=5)
    seed: int = setting(0, "seed of the weights, the order and the augmentation", high=2**32 - 1)

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.width % self.heads:
            raise UsageError(f"width is {self.width} and heads is {self.heads}. Make width a multiple of heads.")
