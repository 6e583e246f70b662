"""What the benchmarks share: interleaved timing, and a line for each ratio."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence


def interleaved(variants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each variant's result in each round, after a round to warm up. Turns keep a drift from favouring one."""
    results: dict[str, list[float]] = {name: [] for name in variants}
    for index in range(rounds + 1):
        for name in list(variants)[:: 1 if index % 2 else -1]:
            results[name].append(variants[name]())
    return {name: values[1:] for name, values in results.items()}


def report(
    what: str, ours: Sequence[float], theirs: Sequence[float], target: float, unit: str, scale: float = 1
) -> None:
    """Print the median of the rounds' ratios, with their range and both medians."""
    ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ratios)
    print(
        f"{what}: {ratio:.2f}x ({min(ratios):.2f}-{max(ratios):.2f}), "
        f"{statistics.median(ours) * scale:.4g} against {statistics.median(theirs) * scale:.4g} {unit}; "
        f"target {target}x {'met' if ratio <= target else 'MISSED'}",
        flush=True,
    )
