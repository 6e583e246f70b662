"""Add the gradients of a batch's pieces in one fixed binary tree, however many ranks hold them.

Floating-point addition is not associative, so the same bits need the same brackets. Runs depend on this tree's shape.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

BUCKET_BYTES = 32 << 20
ABSENT = -0.0  # x + -0.0 has the bits of x for every x, which x + 0.0 has not


def owned(pieces: int, rank: int, processes: int) -> range:
    """The pieces of one rank: a run of neighbours, whose length differs by at most one between the ranks.

    >>> [owned(8, rank, 3) for rank in range(3)]
    [range(0, 3), range(3, 6), range(6, 8)]
    """
    return range(-(-rank * pieces // processes), -(-(rank + 1) * pieces // processes))


class Node(NamedTuple):
    """What rank `number` of `width` ranks would own. So on 2, 4 or 8 ranks each has a single subtree."""

    pieces: int
    number: int = 0
    width: int = 1

    @property
    def span(self) -> range:
        return owned(*self)

    def halves(self) -> list[Node]:
        return [Node(self.pieces, 2 * self.number + side, 2 * self.width) for side in (0, 1)]

    def within(self, own: range) -> list[Node]:
        """The largest whole subtrees that lie in `own`.

        >>> [node.span for node in Node(8).within(range(3, 6))]
        [range(3, 4), range(4, 6)]
        """
        span = self.span
        if span.stop <= own.start or own.stop <= span.start:
            return []
        if own.start <= span.start and span.stop <= own.stop:
            return [self]
        return [node for half in self.halves() for node in half.within(own)]

    def total(self, known: Callable[[Node], T | None], add: Callable[[T, T], T]) -> T:
        """The sum below this node, from left to right. `known` gives a node's sum, or None to go further down."""
        if (value := known(self)) is not None:
            return value
        left, right = self.halves()
        return add(left.total(known, add), right.total(known, add))


Gradients = list[torch.Tensor | None]  # one for each parameter


def add_gradients(left: Gradients, right: Gradients) -> Gradients:
    """The left ones are overwritten."""
    return [b if a is None else a if b is None else a.add_(b) for a, b in zip(left, right, strict=True)]


def summed_over_ranks(
    pieces: int, sums: Sequence[Gradients], parameters: Sequence[torch.Tensor]
) -> Iterator[tuple[int, torch.Tensor]]:
    """Each parameter's number and its sum over all pieces, from the `sums` of this rank's subtrees.

    Each rank finishes the tree for a slice of the elements, and passes that on. So it sends its own sums and one more.
    """
    processes = dist.get_world_size()
    subtrees = [Node(pieces).within(owned(pieces, rank, processes)) for rank in range(processes)]
    for bucket in _buckets(parameters):
        sizes = [parameters[number].numel() for number in bucket]
        each = -(-sum(sizes) // processes)
        rows = parameters[bucket[0]].new_empty(len(sums), processes * each)
        for row, gradients in zip(rows, sums, strict=True):
            *places, padding = row.split([*sizes, len(row) - sum(sizes)])
            padding.zero_()
            for number, place in zip(bucket, places, strict=True):
                gradient = gradients[number]
                place.fill_(ABSENT) if gradient is None else place.view(gradient.shape).copy_(gradient)
        whole = _finish(pieces, subtrees, torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows)
        for number, place in zip(bucket, whole.view(rows.dtype)[: sum(sizes)].split(sizes), strict=True):
            yield number, place.view(parameters[number].shape)


def _finish(pieces: int, subtrees: list[list[Node]], rows: torch.Tensor) -> torch.Tensor:
    """`rows` has one for each subtree of this rank. Returns the whole tree's sum, in the first."""
    processes, nodes = len(subtrees), list(itertools.chain.from_iterable(subtrees))
    if len(nodes) == 2:  # There is only one way to add two numbers.
        dist.all_reduce(rows)
        return rows[0]
    sent = rows.view(len(rows), processes, -1).transpose(0, 1).flatten(0, 1).contiguous()
    received = rows.new_empty(len(nodes), sent.shape[1])
    dist.all_to_all_single(received, sent, [len(own) for own in subtrees], [len(rows)] * processes)
    part = Node(pieces).total(dict(zip(nodes, received, strict=True)).get, torch.Tensor.add_)
    dist.all_gather(list(rows[0].view(processes, -1)), part)
    return rows[0]


def _buckets(parameters: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """The parameters' numbers, in groups that are sent together. Their size bounds the memory that this takes."""
    bucket: list[int] = []
    filled = 0
    for number, parameter in sorted(enumerate(parameters), key=lambda item: str(item[1].dtype)):
        last = parameters[bucket[-1]] if bucket else parameter
        if (last.dtype, last.device) != (parameter.dtype, parameter.device) or filled >= BUCKET_BYTES:
            yield bucket
            bucket, filled = [], 0
        bucket.append(number)
        filled += parameter.nbytes
    if bucket:
        yield bucket
