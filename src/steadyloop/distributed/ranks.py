"""Ask about and talk to the ranks of torch's default process group. Without one, this process is the only rank."""

from __future__ import annotations

from typing import Any, TypeVar

import torch.distributed as dist

from steadyloop.errors import UsageError

T = TypeVar("T")


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's rank, or 0."""
    return dist.get_rank() if is_initialized() else 0


def world_size() -> int:
    """The number of processes, or 1."""
    return dist.get_world_size() if is_initialized() else 1


def is_main() -> bool:
    """Whether this is rank 0."""
    return rank() == 0


def gather(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank. All ranks must call it. Values are pickled.

    >>> gather("alone")
    ['alone']
    """
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast(value: T, source: int = 0) -> T:
    """The value that the `source` rank gave, on every rank. All ranks must call it."""
    check_source(source, world_size())
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, src=source)
    return box[0]


def check_source(source: int, size: int) -> None:
    if not 0 <= source < size:
        raise UsageError(f"source={source} is not a rank of this job. Pass one from 0 to {size - 1}.")
