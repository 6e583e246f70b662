"""Tell by its words what a logged name stands for."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

EVALUATION_WORDS = {"val", "valid", "validation", "eval", "evaluation", "test", "dev", "best"}
_MEASURES_THE_MACHINE = {
    *("times", "dt", "ms", "s", "sec", "secs", "second", "seconds", "elapsed", "duration", "latency", "eta"),
    *("speed", "throughput", "fps", "sps", "tps", "wps", "mfu", "flops", "tflops", "util", "utilization", "clock"),
    *("mem", "memory", "ram", "vram", "rss", "mb", "gb", "mib", "gib", "wall", "timestamp", "hours", "minutes"),
}
_FOLLOWS_A_SCHEDULE = {"lr", "rate", "momentum", "decay", "wd", "epsilon", "eps", "temperature", "progress"}


@functools.lru_cache(1024)
def words_in(name: str) -> frozenset[str]:
    return frozenset(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def is_timing(name: str) -> bool:
    return name.startswith("perf/") or any(x.endswith("time") or x in _MEASURES_THE_MACHINE for x in words_in(name))


def telling_names(rows: Iterable[Mapping[str, Any]]) -> set[str]:
    """Those whose values depend on the weights, and so show whether the training is the same. A rate does not.

    >>> telling_names([{"lr": 0.1, "mse": 0.5, "tokens": 8}, {"lr": 0.2, "mse": 0.4, "tokens": 9}])
    {'mse'}
    """
    fractions: dict[str, set[float]] = {}
    for row in rows:
        for name, value in row.items():
            if isinstance(value, float) and not is_timing(name) and not words_in(name) & _FOLLOWS_A_SCHEDULE:
                fractions.setdefault(name, set()).add(value)
    results = {name for name in fractions if words_in(name) & {"loss", *EVALUATION_WORDS}}
    if any("loss" in words_in(name) and not words_in(name) & EVALUATION_WORDS for name in results):
        return results
    return results | {name for name, seen in fractions.items() if len(seen) > 1 and any(x % 1 for x in seen)}
