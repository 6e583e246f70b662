"""Open the objects that the original files' classes have pickled."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


class OpensOldPickles:
    """For a class that has made properties of the original's attributes, which pickle would not assign."""

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        for name, value in state.items():
            setattr(self, name, value)
