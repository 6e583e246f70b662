"""One optimizer step: gradient accumulation, mixed precision and clipping, then the scheduler and the EMA."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from steadyloop import randomness
from steadyloop.checkpoint.modules import NORM_STATISTICS
from steadyloop.checkpoint.objects import members_of
from steadyloop.checkpoint.optimizers import parameters_of
from steadyloop.data.counting import AUTO, check_dims
from steadyloop.distributed.parallel import is_sharded
from steadyloop.errors import ArgumentTypeError, OutOfMemoryError, UsageError, is_out_of_memory, whole_number
from steadyloop.metrics.mean import Mean
from steadyloop.optim.accumulation import Accumulation, LossFn, check_loss, split
from steadyloop.optim.clipping import clip_gradients
from steadyloop.optim.piecewise import PieceGradients, Setting, open_runs, require_piecewise
from steadyloop.optim.replicas import Replicas

_PRECISIONS: dict[Any, torch.dtype | None] = {
    **dict.fromkeys([None, "fp32", "float32", torch.float32]),
    **dict.fromkeys(["bf16", "bfloat16", torch.bfloat16], torch.bfloat16),
    **dict.fromkeys(["fp16", "float16", torch.float16], torch.float16),
}


class Stepper:
    """One optimizer step with gradient accumulation, mixed precision and clipping: `stepper(loss_fn, batch)`.

    The update equals that of one large batch, however it is split into micro-batches and over ranks, and gradients
    are all-reduced once. Track the stepper as well as the optimizer, scheduler and EMA: it holds the fp16 loss
    scale and the micro-batch size that "auto" found.

    Args:
        model: The module that `loss_fn` calls, with its DDP or FSDP2 wrapper, or a list of them.
        optimizer: A torch optimizer other than LBFGS, or `Optimizers`.
        micro_batch: The most samples in one forward pass on this rank. "auto" halves it on each out-of-memory error.
        precision: "bf16" or "fp16" runs `loss_fn` under autocast. "fp16" scales the loss, and skips a step that
            overflows.
        clip: The maximum gradient norm. `math.inf` only measures the norm.
        scheduler: Stepped after each optimizer step that was not skipped.
        ema: Updated after each optimizer step that was not skipped.
        skip: Called with the unscaled gradient norm before clipping. If it returns true, the step is skipped.
        batch_dim: Where a batch has its samples, if not along each first dimension: 1 for time-first tensors, "list"
            for a list with an item for each sample, None for what all samples share, or a tuple or dict of these in
            the shape of the batch, such as `(1, 0)`.
        pieces: Cut each global batch into this many pieces, and add their gradients in a fixed order. A run that
            tracks the stepper then ends with the same bits on any number of processes up to this one.

    Attributes:
        grad_norm: The latest gradient norm before clipping, as a tensor. None without `clip` and `skip`.
        pieces: As it was given.
        micro_batch: The micro-batch size in use, or None while batches are not split.

    >>> model = nn.Linear(1, 1, bias=False)
    >>> stepper = Stepper(model, torch.optim.SGD(model.parameters(), lr=0.1), micro_batch=2)
    >>> loss = stepper(lambda x: model(x).mean(), torch.tensor([[0.0], [0.0], [3.0]]))
    >>> model.weight.grad
    tensor([[1.]])
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Any,
        *,
        micro_batch: int | Literal["auto"] | None = None,
        precision: str | torch.dtype | None = None,
        clip: float | None = None,
        scheduler: Any = None,
        ema: Any = None,
        skip: Callable[[torch.Tensor], Any] | None = None,
        batch_dim: Any = AUTO,
        pieces: int | None = None,
    ) -> None:
        self._dims = check_dims(batch_dim)
        self._models: list[Any] = list(model) if isinstance(model, (list, tuple)) else [model]
        _check_arguments(self._models, optimizer, precision, clip, scheduler)
        _check_helpers(scheduler, ema, skip)
        self.optimizer, self.scheduler, self.ema, self.clip, self._skip = optimizer, scheduler, ema, clip, skip
        self._auto = micro_batch == "auto"
        self.micro_batch: int | None = None
        if micro_batch is not None and not self._auto:
            self.micro_batch = whole_number("micro_batch, unless it is 'auto',", micro_batch, 1)
        self.grad_norm: torch.Tensor | None = None
        # Steps that a fused optimizer skipped on the device stay in `_updates` until somebody asks.
        self._updates = self._skipped = 0
        self._overflows: torch.Tensor | None = None
        self._dtype = _PRECISIONS[precision]
        self._replicas = Replicas(self._models)
        if micro_batch is not None and any(ddp.static_graph for ddp in self._replicas.ddp):
            raise UsageError("DDP's static_graph=True cannot accumulate gradients. Leave it or micro_batch out.")
        self.pieces, self._setting = None if pieces is None else whole_number("pieces", pieces, 1), Setting()
        if self.pieces and self._auto:
            raise UsageError(
                "With pieces, no size may depend on the free memory. Pass a number as micro_batch, or none."
            )
        for module in self._models if self.pieces else ():
            require_piecewise(module)
        first: Any = parameters_of(self.optimizer)[0]
        self._device_type = first.device_mesh.device_type if is_sharded(first) else first.device.type
        self._device = torch.device(self._device_type) if is_sharded(first) else first.device
        self.scaler = torch.amp.GradScaler(self._device_type) if self._dtype == torch.float16 else None
        self._statistics = [
            buffer for model in self._models for key, buffer in model.named_buffers() if key.endswith(NORM_STATISTICS)
        ]

    def __call__(self, loss_fn: LossFn, batch: Any) -> torch.Tensor:
        """Make one step on `batch`, and return its detached mean loss over all ranks. Every rank must call this.

        `loss_fn(micro_batch)` returns the mean loss of its samples, or a `Mean` to weight by tokens instead.
        """
        self.optimizer.zero_grad()
        if self.pieces:
            return self._in_pieces(self.pieces, loss_fn, batch)
        if self._auto or self.micro_batch or self._dtype or self._replicas.count > 1:
            with self._replicas.own_weighting():
                loss = self._accumulate(loss_fn, batch)
        elif isinstance(result := loss_fn(batch), Mean):
            loss = self._accumulate(lambda _: result, None)
        else:
            check_loss(result).backward()
            loss = result.detach()
        self._update()
        return loss

    def _in_pieces(self, pieces: int, loss_fn: LossFn, batch: Any) -> torch.Tensor:
        if type(self._setting) is Setting and (open_runs or self._replicas.count > 1):
            raise UsageError(
                "A run must know of the pieces, to share them out and seed them. Add run.track(stepper=stepper)."
            )
        parameters, passes = parameters_of(self.optimizer), self._passes(loss_fn)
        step = PieceGradients(self._setting, pieces, self._models, parameters, passes, self.micro_batch, self._dims)
        with self._setting.keyed(self._updates + self._skipped) as seed:
            loss = step.compute(batch, seed)
            seed("update")  # An optimizer that draws must do so alike on all ranks.
            self._update()
        return loss

    def _update(self) -> None:
        if self._step():
            self._updates += 1
            if self.scheduler is not None:
                self.scheduler.step()
            if self.ema is not None:
                self.ema.update()
        else:
            self._skipped += 1

    @property
    def updates(self) -> int:
        """The number of optimizer steps made."""
        self._count_overflows()
        return self._updates

    @updates.setter
    def updates(self, count: int) -> None:
        self._count_overflows()
        self._updates = count

    @property
    def skipped(self) -> int:
        """The number of steps skipped. With fp16 and a fused optimizer, reading it or `updates` waits for the GPU."""
        self._count_overflows()
        return self._skipped

    @skipped.setter
    def skipped(self, count: int) -> None:
        self._count_overflows()
        self._skipped = count

    def _count_overflows(self) -> None:
        if self._overflows is not None:
            count = int(self._overflows)
            self._updates, self._skipped, self._overflows = self._updates - count, self._skipped + count, None

    def _passes(self, loss_fn: LossFn) -> tuple[LossFn, Callable[[torch.Tensor], None]]:
        def forward(piece: Any) -> torch.Tensor | Mean:
            if self._dtype is None:
                return loss_fn(piece)
            with torch.autocast(self._device_type, self._dtype):
                return loss_fn(piece)

        def backward(loss: torch.Tensor) -> None:
            (self.scaler.scale(loss) if self.scaler else loss).backward()

        return forward, backward

    def _accumulate(self, loss_fn: LossFn, batch: Any) -> torch.Tensor:
        replicas = self._replicas
        retries = self._auto and not replicas.sharded
        # A failed attempt must leave no trace, or a resumed run that remembers the size would differ.
        before = (randomness.get_state(), [x.clone() for x in self._statistics]) if retries else None
        while True:
            pieces = split(batch, self.micro_batch, AUTO if batch is None else self._dims)
            attempt = Accumulation(replicas, parameters_of(self.optimizer), *self._passes(loss_fn))
            try:
                attempt.run(pieces, pad=bool(replicas.sharded and self.micro_batch), alone=retries)
            except (RuntimeError, MemoryError) as error:
                if not self._auto or not is_out_of_memory(error):
                    raise
                self._halve(pieces[0][1], error)
            else:
                return attempt.finish(alone=retries)
            # Out here, the exception no longer holds the failed pass's tensors.
            assert before is not None
            self._undo(*before)

    def _halve(self, size: int, error: BaseException) -> None:
        if self._replicas.sharded:
            raise OutOfMemoryError(
                f"Memory ran out with {size} samples in a pass. A sharded model cannot try again, since the other "
                f"ranks are inside that pass. Pass micro_batch={max(1, size // 2)} and run the same command again."
            ) from error
        if size <= 1:
            raise OutOfMemoryError(
                "Memory ran out even with one sample in a pass. Use precision='bf16', activation checkpointing, "
                "shorter samples, or run.parallel(model, shard=True). The run can continue from its last checkpoint."
            ) from error
        self.micro_batch = (size + 1) // 2

    def _undo(self, random_state: Mapping[str, Any], statistics: list[torch.Tensor]) -> None:
        self.optimizer.zero_grad()
        randomness.set_state(random_state)
        for buffer, value in zip(self._statistics, statistics, strict=True):
            buffer.copy_(value)
        self._replicas.forget_failed_pass()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def _step(self) -> bool:
        """Step the optimizer if it should, and say whether it did."""
        scaler = self.scaler
        if scaler is None:
            wanted = self._inspect()
            if wanted:
                self.optimizer.step()
            return wanted
        # The scaler waits for the device to decide on a step, unless the optimizer is fused and decides there.
        fused = getattr(self.optimizer, "_step_supports_amp_scaling", False)
        optimizer: Any = self.optimizer if fused else _Reporting(self.optimizer)
        before = self._scale_on_device(scaler) if fused else None
        if self.pieces:
            self._scale_on_device(scaler)  # It is set up by its first use, and this rank may have had no piece.
        scaler.unscale_(optimizer)
        try:
            wanted = self._inspect()
            stepped = scaler.step(optimizer) if wanted else None
        finally:
            scaler.update()  # Also after a skip, or the next unscaling would be refused.
        if before is None or not wanted:
            return bool(stepped)
        overflowed = self._scale_on_device(scaler) < before
        if self.scheduler is not None or self.ema is not None:  # They count on the host, and must not count this one.
            return not overflowed.item()
        self._overflows = overflowed.long() if self._overflows is None else self._overflows + overflowed
        return True

    def _scale_on_device(self, scaler: torch.amp.GradScaler) -> torch.Tensor:
        return scaler.scale(torch.ones((), dtype=torch.float32, device=self._device))

    def _inspect(self) -> bool:
        """Measure and clip the gradient, and ask `skip`."""
        if self.clip is None and self._skip is None:
            return True
        self.grad_norm = norm = clip_gradients(
            parameters_of(self.optimizer), math.inf if self.clip is None else self.clip
        )
        return self._skip is None or not self._skip(norm)

    def state_dict(self) -> dict[str, Any]:
        """Return the step counts, loss scale and "auto" micro-batch size, but not the optimizer, scheduler or EMA."""
        return {
            "updates": self.updates,
            "skipped": self.skipped,
            "micro_batch": self.micro_batch if self._auto else None,
            "scaler": self.scaler.state_dict() if self.scaler else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load `state` from `state_dict()`. A `micro_batch` that was passed as a number is kept."""
        self.updates, self.skipped = state["updates"], state["skipped"]
        if self._auto:
            self.micro_batch = state["micro_batch"]
        if self.scaler and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])


def place(stepper: Stepper, setting: Setting) -> None:
    """Tell a stepper with pieces of the run that tracks it."""
    stepper._setting = setting


class _Reporting:
    """An optimizer whose step returns True, so that `GradScaler.step` tells whether it took one."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self.param_groups = optimizer, optimizer.param_groups

    def step(self) -> bool:
        self._optimizer.step()
        return True


def _check_arguments(models: list[Any], optimizer: Any, precision: Any, clip: Any, scheduler: Any) -> None:
    if not all(isinstance(model, nn.Module) for model in models) or not hasattr(optimizer, "param_groups"):
        raise UsageError("Stepper takes a module, or a list of them, and then an optimizer: Stepper(model, opt).")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UsageError("LBFGS evaluates the loss many times in a step. Call its step(closure) yourself.")
    if precision not in _PRECISIONS:
        raise UsageError(f"precision is {precision!r}. Pass 'bf16', 'fp16' or None.")
    if clip is not None and not (isinstance(clip, (int, float)) and clip > 0):
        raise UsageError(f"clip is {clip!r}. Pass a positive norm, or None for no clipping.")
    if any(isinstance(member, ReduceLROnPlateau) for member in members_of("", scheduler).values()):
        raise UsageError("ReduceLROnPlateau needs a metric. Leave it out, and step it yourself after each evaluation.")


def _check_helpers(scheduler: Any, ema: Any, skip: Any) -> None:
    """Check these at construction, since they are first used in the middle of a step."""
    if scheduler is not None and (isinstance(scheduler, torch.optim.Optimizer) or not hasattr(scheduler, "step")):
        raise ArgumentTypeError(f"scheduler is a {type(scheduler).__name__}. Pass one scheduler, or Schedulers(...).")
    if ema is not None and not hasattr(ema, "update"):
        raise ArgumentTypeError(f"ema is a {type(ema).__name__}, which has no update(). Pass steadyloop.EMA(model).")
    if skip is not None and not callable(skip):
        raise ArgumentTypeError(f"skip is {skip!r}. Pass a function of the norm, such as lambda norm: norm > 100.")
