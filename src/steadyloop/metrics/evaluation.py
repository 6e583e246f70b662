"""Score a model on a dataset, or collect its outputs, leaving the model and the RNGs as they were."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from steadyloop import randomness
from steadyloop.checkpoint.fingerprints import Taken
from steadyloop.data.adapt import as_loader
from steadyloop.data.batches import concatenate, fields_of, is_column, to_device
from steadyloop.data.counting import planned, trusted
from steadyloop.data.feed import Feed, hand_over
from steadyloop.data.generators import Generators
from steadyloop.data.native import is_native
from steadyloop.data.plain_pass import PlainPass
from steadyloop.data.plan import Collated, Item
from steadyloop.data.transfer import transfer_to
from steadyloop.distributed.group import Group
from steadyloop.distributed.parallel import is_sharded, sharded_modules
from steadyloop.distributed.wrappers import without_ddp
from steadyloop.errors import ArgumentTypeError, UsageError, whole_number
from steadyloop.metrics.mean import Mean, widen
from steadyloop.metrics.rows import Sum, flatten, reduce_by_name, resolve, value_of
from steadyloop.metrics.scored import ScoredMetrics
from steadyloop.metrics.torch_metrics import is_collection, is_metric

Score = Callable[[Any, Any], Mapping[str, Any] | nn.ModuleDict]  # The latter is a MetricCollection.
Device = torch.device | str | None


def evaluate(
    model: Any, loader: Any, score: Score, steps: int | None = None, *, device: Device = None, seed: int = 0
) -> dict[str, float]:
    """Return the mean of each metric over a dataset, by name, with each sample counted once.

    It runs in eval mode without gradients, and restores the model's mode and the RNGs afterwards. It uses the
    calling process alone; `Run.evaluate` splits the work over the ranks.

    Args:
        model: A module, or a tuple or dict of modules.
        loader: A `Loader`, a `DataLoader` or a list of batches.
        score: `score(model, batch)` returns a dict of metrics. Each is a number or 0-d tensor (the batch's mean), a
            1-d tensor (a value per sample), a `Mean`, or a torchmetrics object (computed at the end, then reset).
        steps: Stop after this many batches.
        device: Where batches are moved. By default the model's device.
        seed: Seeds any random numbers drawn during the evaluation.

    >>> from steadyloop import Loader
    >>> loader = Loader(torch.tensor([0.0, 0.0, 0.0, 4.0]), batch_size=3)
    >>> evaluate(nn.Identity(), loader, lambda model, x: {"x": model(x).mean()})
    {'x': 1.0}
    """
    return Evaluator(Group(), device, randomness.derive(seed, "evaluate")).means(model, loader, score, steps)


def predict(model: Any, loader: Any, fn: Callable[[Any, Any], Any], *, device: Device = None, seed: int = 0) -> Any:
    """Run inference over a dataset, and return the outputs concatenated on the CPU in dataset order.

    It runs in eval mode without gradients, and restores the model's mode and the RNGs afterwards.

    Args:
        model: A module, or a tuple or dict of modules.
        loader: A `Loader`, a `DataLoader` or a list of batches.
        fn: `fn(model, batch)` returns a tensor, array or list with an entry per sample, or a tuple or dict of these.
        device: Where batches are moved. By default the model's device.
        seed: Seeds any random numbers drawn during inference.

    >>> from steadyloop import Loader
    >>> predict(nn.ReLU(), Loader(torch.tensor([-1.0, 2.0, 3.0]), batch_size=2), lambda model, x: model(x))
    tensor([0., 2., 3.])
    """
    return Evaluator(Group(), device, randomness.derive(seed, "predict")).outputs(model, loader, fn)


class Evaluator:
    """One pass over a loader by the ranks of a group, with all randomness drawn from a key."""

    def __init__(
        self,
        group: Group,
        device: Device,
        key: int,
        stride: int = 1,
        reseed: bool = True,
        pieces: int | None = None,
        generators: Generators | None = None,
    ) -> None:
        """Each `stride` ranks in a row hold one model. They get the same batches, which count on the first.

        Without `reseed`, the pass draws from the global generators as a plain loop over the loader would. With
        `pieces`, each is scored by itself and summed in a fixed order, so the result is the same on any process count.
        The `generators` are then seeded for each.
        """
        self._reseed, self._pieces, self._generators = reseed, pieces, generators or Generators()
        self._group, self._device, self._key, self._stride = group, device, key, stride

    def means(self, model: Any, loader: Any, score: Score, steps: int | None) -> dict[str, float]:
        sums: dict[int, dict[str, Mean]] = {}  # by piece
        metrics = ScoredMetrics()
        steps = None if steps is None else whole_number("steps", steps, 1)

        def add(values: Any, place: tuple[int, int], size: int) -> None:
            own = sums.setdefault(place[1], {})
            values = {"": values} if is_collection(values) else values
            if not isinstance(values, Mapping):
                raise UsageError(
                    f"score must return a dict such as {{'loss': loss}}, but returned a {type(values).__name__}."
                )
            for name, value in flatten(values):
                if is_metric(value):
                    metrics.note(name, value)
                else:
                    own[name] = own.get(name, Mean()) + _as_mean(name, value, size)

        with contextlib.closing(metrics):
            self._visit(model, loader, score, add, steps=steps, on_stand_in=metrics.unchanged)
            cells = [
                {name: Sum(_scalar(mean.total), _scalar(mean.count), True) for name, mean in own.items()}
                for _, own in sorted(sums.items())
            ]
            resolve(cells)
            ranks = self._group.exchange((cells, metrics.names), "evaluate")
            computed = metrics.compute(self._group, [names for _, names in ranks])
        pooled = reduce_by_name([own for found, _ in ranks for own in found])
        return {name: float(value_of(cell)) for name, cell in pooled.items()} | computed

    def outputs(self, model: Any, loader: Any, fn: Callable[[Any, Any], Any]) -> Any:
        pieces: dict[tuple[int, int], Any] = {}
        cpu = torch.device("cpu")

        def add(output: Any, place: tuple[int, int], size: int) -> None:
            # Joining one piece checks it and copies it, in case `fn` returns a buffer that it reuses.
            pieces[place] = concatenate([to_device(output, cpu)])
            _check_rows(output, size, is_first=len(pieces) == 1)

        self._visit(model, loader, fn, add, ordered=True)
        ranks = self._group.exchange(pieces, "predict")
        return concatenate([own[place] for place in sorted(set().union(*ranks)) for own in ranks if place in own])

    def _is_alike(self, batch: Any) -> bool:
        found = self._group.exchange(Taken("", batch, ordered=True).read(), "the first batch of an evaluation")
        return all(other == found[0] for other in found)

    def _visit(
        self,
        model: Any,
        loader: Any,
        fn: Callable[[Any, Any], Any],
        add: Callable[[Any, tuple[int, int], int], None],
        *,
        steps: int | None = None,
        ordered: bool = False,
        on_stand_in: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        if not callable(fn):
            raise ArgumentTypeError(
                f"The third argument is a {type(fn).__name__}, but must be a function of (model, batch). "
                "Pass the function itself, without calling it."
            )
        (rank, is_repeat), modules = divmod(self._group.rank, self._stride), _modules_in(model)
        device = self._device or next((x.device for module in modules for x in module.parameters()), None)
        model, transfer = _bare(model), None if device is None else transfer_to(torch.device(device))
        # A sharded model gathers its weights in every pass, so a rank with no samples must make the pass too.
        sharded = [layer for module in modules for layer in sharded_modules(module)]
        shares = self._group.world_size // self._stride
        plain = None if self._reseed or not is_native(loader) else PlainPass(loader, rank, shares, self._is_alike)
        if plain is not None and (not plain.can_count or (ordered and not plain.is_ordered)):
            plain.only_draw()
            plain = None
        feed = plain or Feed(
            (own := as_loader(loader, training=False)),
            self._key,
            rank=rank,
            world_size=shares,
            training=False,
            ordered=ordered,
            stand_in=bool(sharded),
            pieces=None if sharded or own.sharded else self._pieces,
        )
        with (
            contextlib.closing(feed),
            _main_ranks_buffers(modules, self._group),
            eval_mode(modules),
            contextlib.nullcontext() if plain else self._generators.forked(randomness.derive(self._key, rank)),
            torch.no_grad(),
        ):
            for place, batch, size in self._parts(itertools.islice(feed, steps)):
                hand_over()
                if batch is not None:
                    counts = size and not is_repeat
                    with contextlib.nullcontext() if counts else on_stand_in():
                        output = fn(model, transfer(batch) if transfer else batch)
                    if counts:
                        add(output, place, size)
                if ordered and size < planned(size):
                    warnings.warn(
                        "The collate_fn leaves samples out, so the outputs do not line up with the dataset's indices. "
                        "Return each sample's index or name with them.",
                        stacklevel=4,
                    )
        for layer in sharded:
            layer.reshard()

    def _parts(self, items: Iterator[Item]) -> Iterator[tuple[tuple[int, int], Any, int]]:
        """What to call the function with, each with the numbers of its batch and its piece, and its size."""
        for index, (batch, size, _) in enumerate(items):
            if type(batch) is not Collated:
                yield (index, 0), batch, size
                continue
            for number, piece, count in zip(batch.numbers, batch.batches, batch.sizes, strict=True):
                self._generators.seed(key := randomness.derive(self._key, "piece", index, number))
                randomness.seed_accelerator(key)
                yield (index, number), piece, count


def _bare(model: Any) -> Any:
    if type(model) is dict:
        return {key: _bare(item) for key, item in model.items()}
    if type(model) in (list, tuple):
        return type(model)(map(_bare, model))
    return without_ddp(model) if isinstance(model, nn.Module) else model


@contextlib.contextmanager
def _main_ranks_buffers(modules: list[nn.Module], group: Group) -> Iterator[None]:
    """Lend every rank the buffers of rank 0, whose model is the one to be used. BatchNorm's differ between ranks."""
    if group.world_size == 1:
        yield
        return
    # What lies beside a DDP wrapper within a model, such as an expert, is each rank's own.
    wrappers: Iterator[Sequence[nn.Module]] = (
        [x for x in module.modules() if isinstance(x, DistributedDataParallel)] or [module] for module in modules
    )
    persistent = [(module, set(module.state_dict())) for module in itertools.chain.from_iterable(wrappers)]
    buffers = [
        x for module, keys in persistent for key, x in module.named_buffers() if key in keys and not is_sharded(x)
    ]
    own = [buffer.detach().to("cpu", copy=True) for buffer in buffers]

    def put(values: list[torch.Tensor]) -> None:
        for buffer, value in zip(buffers, values, strict=True):
            if buffer.shape == value.shape and not torch.equal(buffer, value.to(buffer.device)):
                buffer.data.copy_(value)  # Through .data, or a backward pass that is still to come would object.

    put(group.broadcast(own, "an evaluation"))
    try:
        yield
    finally:
        put(own)


def _modules_in(model: Any) -> list[nn.Module]:
    items = model.values() if isinstance(model, dict) else model if isinstance(model, (list, tuple)) else [model]
    return [item for item in items if isinstance(item, nn.Module)]


@contextlib.contextmanager
def eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    try:
        for module in modules:
            module.eval()
        yield
    finally:
        # Through train(), since some layers act on it, as LoRA's do by unmerging. Parents come first.
        for layer, training in modes:
            if layer.training != training:
                layer.train(training)


def _scalar(value: Any) -> Any:
    return value.detach().reshape(()) if isinstance(value, torch.Tensor) else float(value)


def _as_mean(name: str, value: Any, size: int) -> Mean:
    if isinstance(value, Mean):
        return value
    if isinstance(value, (int, float, np.generic, np.ndarray)):
        value = torch.as_tensor(np.array(value, dtype=np.float64))
    if not isinstance(value, torch.Tensor) or value.ndim > 1:
        found = f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
        raise UsageError(
            f"score's {name!r} {found}. Return the batch's mean, a 1-d tensor with a value per sample, or a Mean."
        )
    if not value.ndim:
        size = trusted(size, "weight its mean")
        return Mean(widen(value) * size, size)
    if len(value) != size and not getattr(size, "doubt", None):
        warnings.warn(
            f"score's {name!r} does not have one value for each sample of a batch, so the result is the mean of its "
            "values and not of the samples. If that is meant, as for tokens, return Mean(values.sum(), len(values)).",
            stacklevel=2,
        )
    return Mean(widen(value).sum(), value.numel())


def _check_rows(output: Any, size: int, is_first: bool) -> None:
    """Outputs are joined along their first dimension, which is right only if that is the samples'."""
    if isinstance(output, (torch.Tensor, np.ndarray, list)):
        if len(output) == size or getattr(size, "doubt", None):
            return
        shape = tuple(getattr(output, "shape", ()))
        if is_first and len(shape) > 2 and shape[1] == size > 1:  # In a later batch, or as classes, it may be chance.
            raise UsageError(
                f"An output of shape {shape} has the batch's {size} samples in its second dimension, and would be "
                "joined along the first. Return output.transpose(0, 1)."
            )
        warnings.warn(
            "An output does not have one row for each sample of its batch, so the rows will not line up with the "
            "dataset. Return a list with an item for each sample, or several outputs as a tuple or a dict.",
            stacklevel=2,
        )
    elif not is_column(output):
        for item in (fields_of(output) or {}).values():
            _check_rows(item, size, is_first)
