"""Accumulate the gradient of one large batch over its micro-batches and over all ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from steadyloop.checkpoint.shards import local
from steadyloop.data.counting import AUTO, HOW_TO_SAY, can_slice, count_of, handed, sliced, trusted
from steadyloop.errors import UsageError
from steadyloop.metrics.mean import Mean, widen
from steadyloop.optim.replicas import Replicas

LossFn = Callable[[Any], torch.Tensor | Mean]


def check_loss(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
        raise UsageError(
            f"The loss function must return one loss, but gave {found}. Return the mean over the batch as a tensor, "
            "or Mean(losses.sum(), count) to weight by tokens."
        )
    if not loss.requires_grad:
        raise UsageError(
            "The loss does not depend on anything trainable. Compute it from the model inside the loss function, "
            "without detach(), item() or no_grad()."
        )
    return loss


def split(batch: Any, limit: int | None, dims: Any = AUTO) -> list[tuple[Any, int]]:
    """Micro-batches of at most `limit` samples, with their sizes."""
    expected = handed.size
    size = count_of(batch, dims, expected)
    if limit is None:
        return [(batch, (int(expected) or 1) if size is None else size)]
    if size is not None and size <= limit and getattr(size, "doubt", None) != "much":
        return [(batch, size)]
    if size is None or not can_slice(batch, dims, expected, whole_objects=True):
        raise UsageError(
            f"Cannot split this {type(batch).__name__} into micro-batches: its tensors, arrays and lists do not all "
            f"clearly have the samples along their first dimension, or it holds other objects. {HOW_TO_SAY}"
        )
    starts = range(0, size, limit)
    return [(sliced(batch, start, start + limit, dims, expected), min(limit, size - start)) for start in starts]


def nonzero(count: Any) -> Any:
    """A divisor. Where nothing counts, the sum is zero too, and so is the quotient."""
    return torch.where(count > 0, count, 1) if isinstance(count, torch.Tensor) else count or 1


class Accumulation:
    """One attempt to compute a batch's gradient.

    A micro-batch's weight is known only once all have been counted. So the early losses are divided by an estimate
    of the count, which keeps half precision in range, and their gradients are corrected afterwards.
    """

    def __init__(
        self,
        replicas: Replicas,
        parameters: list[torch.Tensor],
        forward: LossFn,
        backward: Callable[[torch.Tensor], None],
    ) -> None:
        self._replicas, self._parameters, self._forward, self._backward = replicas, parameters, forward, backward
        self.total: Any = 0.0
        self.count: Any = 0
        self._divisor: Any = None
        self._settled = False

    def run(self, pieces: list[tuple[Any, int]], *, pad: bool, alone: bool) -> None:
        """With `alone` nothing waits for another DDP rank until `finish`, so that the attempt can be abandoned."""
        replicas, samples = self._replicas, sum(size for _, size in pieces)
        if replicas.stand_in:
            pieces = [(piece, 0) for piece, _ in pieces]
        if pad:
            # Every pass of a sharded model needs all ranks. Its unreduced gradients cannot be rescaled either, so all
            # must use one estimate.
            most, self._divisor = replicas.reduce([len(pieces), samples], self._device, largest=True).tolist()
            pieces = pieces + [(pieces[0][0], 0)] * (int(most) - len(pieces))
        for index, (piece, size) in enumerate(pieces):
            synchronizes = index == len(pieces) - 1 and not alone
            with contextlib.nullcontext() if synchronizes else replicas.unsynchronized():
                loss, weight, count = self._weigh(self._forward(piece), size)
                self.total = self.total + widen(loss.detach()) * weight
                self.count = self.count + count
                if synchronizes and not pad:
                    self._settle()
                elif self._divisor is None:
                    self._divisor = nonzero(count * samples / max(size, 1))
                self._backward(loss * (weight / self._divisor))

    def finish(self, *, alone: bool) -> torch.Tensor:
        """Complete the gradients, and return the mean loss of the whole batch."""
        if not self._settled:
            self._settle()
            if alone:
                self._replicas.synchronize()
        mean: torch.Tensor = (self.total / nonzero(self.count)).reshape(())
        return mean if self._parameters[0].dtype == torch.float64 else mean.float()

    @property
    def _device(self) -> torch.device:
        return self.total.device if isinstance(self.total, torch.Tensor) else self._parameters[0].device

    def _weigh(self, result: Any, size: int) -> tuple[torch.Tensor, int, Any]:
        """The tensor to differentiate, what turns it into a sum, and the count of that sum."""
        if isinstance(result, Mean):
            count = result.count
            if isinstance(count, torch.Tensor):
                count = count.detach().reshape(()).to(torch.float32 if count.is_mps else torch.float64)
            return check_loss(result.total), min(size, 1), count * min(size, 1)
        size = trusted(size, "weight the ranks' losses") if self._replicas.count > 1 else int(size)
        return check_loss(result), size, size

    def _settle(self) -> None:
        """Learn the true count, and correct what was divided by the estimate."""
        replicas, estimate = self._replicas, self._divisor
        if replicas.count > 1:
            self.total, self.count = replicas.reduce([self.total, self.count], self._device)
        self._divisor, self._settled = nonzero(self.count) / replicas.count, True  # The ranks' sum is averaged.
        if estimate is None or (isinstance(correction := estimate / self._divisor, float) and correction == 1):
            return
        for gradient in (local(parameter.grad) for parameter in self._parameters if parameter.grad is not None):
            gradient.detach().mul_(
                correction.to(gradient.device) if isinstance(correction, torch.Tensor) else correction
            )
