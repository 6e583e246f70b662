"""Know what the streams of Hugging Face `datasets` do not tell through a public interface."""

from __future__ import annotations

import sys
from typing import Any


def is_split_by_node(dataset: Any) -> bool:
    return _is_stream(dataset) and getattr(dataset, "_distributed", None) is not None


def has_shuffle_buffer(dataset: Any) -> bool:
    """Whether `.shuffle()` was applied. Loading a state then loses the samples that were in the buffer."""
    stages: list[Any] = [getattr(dataset, "_ex_iterable", None)] if _is_stream(dataset) else []
    while stages:
        stage = stages.pop()
        if "BufferShuffled" in type(stage).__name__:
            return True
        stages.extend(getattr(stage, "ex_iterables", ()))
        if hasattr(stage, "ex_iterable"):
            stages.append(stage.ex_iterable)
    return False


def forget_loaded_state(dataset: Any) -> None:
    """A loaded state is kept, and later passes with the same epoch number would start from it again."""
    if _is_stream(dataset):
        dataset._starting_state_dict = None


def _is_stream(dataset: Any) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "IterableDataset", ()))
