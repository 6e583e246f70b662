"""Derive every random key of the data from the key above it.

Saved runs depend on each string here, and on the order of the arguments of `derive`.
"""

from __future__ import annotations

from steadyloop.randomness import derive, derive_each


def for_iteration(seed: int, number: int) -> int:
    """For one `iter(loader)` outside a run."""
    return derive(seed, "pass", number)


def for_cycle(seed: int, number: int) -> int:
    return derive(seed, "cycle", number)


def for_dataset(key: int, fingerprint: list[str]) -> int:
    return derive(key, derive(*fingerprint))


def for_nth(key: int, number: int) -> int:
    """For a pass of a feed, a sample or a stream's worker in a pass, or a batch of that worker."""
    return derive(key, number)


def for_each(key: int, numbers: range) -> list[int]:
    """`for_nth` for the samples of a batch."""
    return derive_each(key, numbers)


def for_share(key: int, index: int) -> int:
    return derive(key, "rank", index)


def for_order(key: int, *feistel_round: int) -> int:
    return derive(key, "order", *feistel_round)


def for_sampler(key: int) -> int:
    return derive(key, "sampler")


def for_workers(key: int) -> int:
    return derive(key, "workers")


def for_batch(key: int, position: int) -> int:
    return derive(key, "batch", position)


def for_collate(key: int, *position: int) -> int:
    return derive(key, "collate", *position)


def for_device(key: int, *position: int | None) -> int:
    """For the accelerator's generator, when samples are read in the training process."""
    return derive(key, "device", *position)


def for_generator(key: int, path: str) -> int:
    """For a generator that a dataset or sampler keeps at this path of attributes."""
    return derive(key, path)
