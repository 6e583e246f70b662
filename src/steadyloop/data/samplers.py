"""Run a user's sampler under a keyed RNG, so that a pass can be drawn again."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from steadyloop.data import keys
from steadyloop.data.generators import Generators
from steadyloop.randomness import get_state, set_state


def standard_shuffle(sampler: Any, samples: int | None) -> bool | None:
    """Whether one of torch's samplers that visit each sample once shuffles. None for any other sampler."""
    if type(sampler) is SequentialSampler and len(sampler) == samples:
        return False
    if type(sampler) is RandomSampler and not sampler.replacement:
        return True if len(sampler) == len(sampler.data_source) == samples else None
    if type(sampler) is DistributedSampler and len(sampler.dataset) == samples:  # type: ignore[arg-type]
        return sampler.shuffle
    return None


def splits_by_rank(sampler: Any) -> bool:
    """Whether the sampler follows DistributedSampler's convention for yielding one rank's share."""
    for layer in layers_of(sampler):
        for name in ("num_replicas", "world_size"):
            count = getattr(layer, name, None)
            if isinstance(count, int) and count > 1:
                return True
    return False


def sampler_length(sampler: Any, key: int, epoch: int) -> int | None:
    """The length of this pass, which for a bucketing sampler depends on the epoch and on chance."""
    generators = Generators(sampler)
    with generators.forked():
        _begin(sampler, generators, key, epoch)
        try:
            return len(sampler)
        except (TypeError, NotImplementedError):
            return None


def draw(sampler: Any, key: int, epoch: int, at_once: int) -> Iterator[list[Any]]:
    """What the sampler yields in one pass, in lists of `at_once` since it may be endless."""
    generators = Generators(sampler)
    source = None
    paused: Any = None
    while True:
        with generators.forked(key):
            if source is None:
                _begin(sampler, generators, key, epoch)
                source = iter(sampler)
            else:
                set_state(paused[0])
                generators.set_stored_state(paused[1])
            # A batch sampler may fill one list again and again.
            drawn = [list(entry) if type(entry) is list else entry for entry in islice(source, at_once)]
            paused = get_state(), generators.stored_state()
        yield drawn
        if len(drawn) < at_once:
            return


def _begin(sampler: Any, generators: Generators, key: int, epoch: int) -> None:
    generators.seed(keys.for_sampler(key))
    for layer in layers_of(sampler):
        if callable(getattr(layer, "set_epoch", None)):
            layer.set_epoch(epoch)
            return


def layers_of(sampler: Any) -> Iterator[Any]:
    """The sampler and those that it wraps, outermost first."""
    for _ in range(8):
        if sampler is None:
            return
        yield sampler
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))
