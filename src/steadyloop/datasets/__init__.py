"""Readers for the images, point clouds and time series that the recipes train on. They need the `recipes` extra."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steadyloop.datasets.clouds import read_point_clouds
    from steadyloop.datasets.images import read_images
    from steadyloop.datasets.series import Series, read_series
    from steadyloop.datasets.splits import Splits

__all__ = ["Series", "Splits", "read_images", "read_point_clouds", "read_series"]

# Each is imported on first use, so that reading a time series does not load torch.
_HOMES = {
    "Series": "series",
    "read_series": "series",
    "Splits": "splits",
    "read_images": "images",
    "read_point_clouds": "clouds",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
