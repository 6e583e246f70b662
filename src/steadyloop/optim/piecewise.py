"""Compute a batch's gradient piece by piece, with the same bits on any number of processes."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from steadyloop.data.batches import map_leaves
from steadyloop.data.counting import AUTO, HOW_TO_SAY, can_slice, count_of, handed, sliced, trusted
from steadyloop.data.pieces import own_copy, require_shared
from steadyloop.data.plan import Share
from steadyloop.distributed.parallel import is_sharded
from steadyloop.distributed.tree import Gradients, Node, add_gradients, owned, summed_over_ranks
from steadyloop.errors import UsageError
from steadyloop.metrics.mean import widen
from steadyloop.optim.accumulation import Accumulation, LossFn, nonzero, split
from steadyloop.optim.buffers import Buffers
from steadyloop.optim.replicas import Replicas

Seed = Callable[[int | str], None]

open_runs: weakref.WeakSet[Any] = weakref.WeakSet()  # While there is one, a stepper with pieces must be tracked.


class Cut(NamedTuple):
    pieces: list[tuple[int, Any, int]]  # the number, batch and size of those of this rank that are not empty
    usual: int  # a piece's usual size, alike on all ranks. It only keeps the sums in range.


class Setting:
    """What a stepper with pieces knows of its job. This is for one process with no run, which has nothing to repeat."""

    rank, processes = 0, 1

    def modules(self) -> list[nn.Module]:
        """Those that the loss function may call, besides the stepper's own."""
        return []

    @contextlib.contextmanager
    def keyed(self, call: int) -> Iterator[Seed]:
        """Lend the generators to one call of the stepper, with a function that seeds them for a part of it."""
        yield lambda _: None

    def cut(self, batch: Any, pieces: int, dims: Any) -> Cut:
        """Take this rank's pieces from a global batch. One without samples, such as None, goes to every piece."""
        own = owned(pieces, self.rank, self.processes)
        if (total := count_of(batch, AUTO if batch is None else dims, handed.size)) is None:
            map_leaves(batch, require_shared, torch.is_tensor)
            return Cut([(number, batch, 1) for number in own], 1)
        if not can_slice(batch, dims, handed.size, whole_objects=True):
            raise UsageError(f"Cannot cut this {type(batch).__name__} into pieces. {HOW_TO_SAY}")
        total = trusted(total, "cut it into pieces")
        bounds = [(number, *Share(number, pieces).of(total)) for number in own]
        found = [(i, sliced(batch, low, high, dims, handed.size), size) for i, low, high, size in bounds if size]
        return Cut(found, -(-total // pieces) or 1)


def require_piecewise(model: nn.Module) -> None:
    """Refuse a model whose passes involve the other ranks."""
    replicas = Replicas([model])
    if replicas.sharded or any(map(is_sharded, model.parameters())):
        cause = "a sharded model adds its gradients in an order that depends on the process count. Leave out shard"
    elif any(isinstance(layer, nn.SyncBatchNorm) for layer in model.modules()):
        cause = "SyncBatchNorm's statistics depend on the process count. Use BatchNorm or GroupNorm"
    elif any(isinstance(x, (nn.Embedding, nn.EmbeddingBag)) and x.max_norm is not None for x in model.modules()):
        cause = "an embedding's max_norm changes the rows that one rank reads. Clip them after the step instead"
    elif any(ddp.static_graph or ddp.parameters_to_ignore or ddp.mixed_precision for ddp in replicas.ddp):
        cause = "DDP cannot have static_graph, mixed_precision or parameters to ignore. Leave those out"
    else:
        return
    raise UsageError(f"With Stepper(pieces=), {cause}, or do without pieces.")


class PieceGradients:
    """One step's gradients. A rank adds up the whole subtrees that it owns, and the ranks finish the tree together."""

    def __init__(
        self,
        setting: Setting,
        pieces: int,
        models: list[nn.Module],
        parameters: list[torch.Tensor],
        passes: tuple[LossFn, Callable[[torch.Tensor], None]],
        micro_batch: int | None,
        dims: Any,
    ) -> None:
        self._setting, self._pieces, self._passes = setting, pieces, passes
        self._micro_batch, self._dims = micro_batch, dims
        self._models = [*models, *setting.modules()]
        self._parameters = [x for x in dict.fromkeys(parameters) if x.requires_grad]
        self._device = parameters[0].device
        self._own = owned(pieces, setting.rank, setting.processes)
        self._losses: dict[int, tuple[Any, Any]] = {}  # each piece's sum and count

    def compute(self, batch: Any, seed: Seed) -> torch.Tensor:
        """Fill the parameters' `grad`, and return the mean loss of the global batch."""
        cut, outer = self._setting.cut(batch, self._pieces, self._dims), handed.size
        waiting = {number: (piece, size) for number, piece, size in cut.pieces}
        buffers = Buffers(self._models, is_reused=len(waiting) > 1)

        def leaf(node: Node) -> Gradients | None:
            if len(span := node.span) > 1:
                return None
            if span[0] not in waiting:
                return [None] * len(self._parameters)
            piece, handed.size = waiting.pop(span[0])
            seed(span[0])
            gradients = self._gradients_of(span[0], own_copy(piece), handed.size, cut.usual)
            buffers.after_piece(is_first=span[0] == cut.pieces[0][0])
            return gradients

        try:
            with Replicas(self._models).silent():
                sums = [node.total(leaf, add_gradients) for node in Node(self._pieces).within(self._own)]
        finally:
            handed.size = outer
        buffers.finish(self._setting.processes, self._device)
        return self._finish(sums, cut.usual)

    def _gradients_of(self, number: int, piece: Any, size: int, usual: int) -> Gradients:
        for parameter in self._parameters:
            parameter.grad = None
        is_whole = self._micro_batch is None or size <= self._micro_batch
        attempt = Accumulation(Replicas([]), self._parameters, *self._passes)
        attempt.run(
            [(piece, size)] if is_whole else split(piece, self._micro_batch, self._dims), pad=False, alone=False
        )
        self._losses[number], weight = (attempt.total, attempt.count), nonzero(attempt.count) / usual
        gradients = [parameter.grad for parameter in self._parameters]
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = None
            if gradient is not None and gradient.layout != torch.strided:
                raise UsageError("With pieces, gradients must be dense. Pass sparse=False to the embedding.")
            if gradient is not None and (isinstance(weight, torch.Tensor) or weight != 1):
                gradient.detach().mul_(weight.to(gradient.device) if isinstance(weight, torch.Tensor) else weight)
        return gradients

    def _finish(self, sums: list[Gradients], usual: int) -> torch.Tensor:
        is_used = [any(x is not None for x in column) for column in zip(*sums, strict=True)]
        table = self._table(is_used)
        if self._setting.processes == 1:
            found: Any = ((number, x) for number, x in enumerate(sums[0]) if x is not None)
        else:
            # Each piece's entries are zero on all ranks but one, so no order can show. They travel with a bucket.
            arrival: Any = dist.all_reduce(table, async_op=True)
            found = summed_over_ranks(self._pieces, sums, self._parameters)
            found = itertools.chain(list(itertools.islice(found, 1)), found)
            arrival.wait()
            if not all(is_used):  # Only then must the host wait, to learn whether another rank has used them.
                is_used = (table[2 * self._pieces :] < self._setting.processes).tolist()
        total, count = table[: 2 * self._pieces].view(2, -1).sum(1)
        divisor = nonzero(count) / usual
        for number, gradient in found:
            if is_used[number]:
                parameter, by = self._parameters[number], divisor.to(gradient.device)
                result = torch.empty_like(parameter) if (own := sums[0][number]) is None else own
                parameter.grad = torch.div(gradient.detach(), by, out=result.detach())
        mean: torch.Tensor = total / nonzero(count)
        return mean if self._parameters[0].dtype == torch.float64 else mean.float()

    def _table(self, is_used: list[bool]) -> torch.Tensor:
        """The pieces' sums of losses, their counts, and a 1 for each parameter that has no gradient on this rank."""
        table: torch.Tensor = widen(torch.zeros(2 * self._pieces + len(is_used), device=self._device))
        entries = {2 * self._pieces + number: 1 for number, used in enumerate(is_used) if not used}
        for number, (total, count) in self._losses.items():
            entries |= {number: total, self._pieces + number: count}
        for place, value in entries.items():
            table[place].copy_(value.reshape(())) if isinstance(value, torch.Tensor) else table[place].fill_(value)
        return table
