"""Means, deviations and Welch's interval, and how many of their digits to show."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

CONFIDENCE = 0.95


def mean_of(values: Sequence[float]) -> float | None:
    """A NaN or an infinity among the values shows in it."""
    if not all(map(math.isfinite, values)):
        return sum(values)
    return statistics.mean(values) if values else None


def deviation_of(values: Sequence[float]) -> float | None:
    if len(values) < 2:
        return None
    try:
        return statistics.stdev(values) if all(map(math.isfinite, values)) else math.nan
    except OverflowError:
        return math.inf


def welch_margin(*samples: Sequence[float]) -> float | None:
    """Half the width of the interval for a difference of two means. None where the spread is unknown or zero."""
    errors = [(deviation_of(values) or 0) / math.sqrt(len(values)) for values in samples if len(values) > 1]
    if len(errors) < 2 or not 0 < (error := math.hypot(*errors)) < math.inf:
        return None
    freedom = 1 / sum((own / error) ** 4 / (len(values) - 1) for own, values in zip(errors, samples, strict=True))
    return error * critical_t(freedom)


def critical_t(freedom: float) -> float:
    """The t that Student's distribution stays within with probability `CONFIDENCE`, by Newton's method from below."""
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(freedom * math.pi)
    t, change = statistics.NormalDist().inv_cdf((1 + CONFIDENCE) / 2), math.inf
    while change > 1e-11:
        density = scale * math.exp(-(freedom + 1) / 2 * math.log1p(t * t / freedom))
        # The mass between 0 and t is t * density * 2F1((freedom + 1) / 2, 1; 3 / 2; x), whose terms are all positive.
        x, term, total, count = t * t / (freedom + t * t), 1.0, 1.0, 0
        while term > 1e-17 * total:
            term *= x * (freedom + 1 + 2 * count) / (3 + 2 * count)
            total, count = total + term, count + 1
        change = CONFIDENCE / 2 / density - t * total
        t += change
    return t


def rounded(values: Sequence[float], spread: float | None, sign: str = "") -> list[str]:
    """The values as text, down to the second significant digit of `spread`. Without one, to six digits."""
    if not spread or not all(map(math.isfinite, [*values, spread])):
        return [f"{value:{sign}.6g}" for value in values]
    largest = max(map(abs, values))
    place = max(_exponent(spread, 1) - 1, _exponent(largest) - 16 if largest else -400)
    if place >= -8 and largest < 1e9:
        return [f"{round(value, -place):{sign}.{max(0, -place)}f}" for value in values]
    return [f"{value:{sign}.{max(1, _exponent(value) - place) if value else 1}e}" for value in values]


def _exponent(value: float, decimals: int = 16) -> int:
    return int(f"{value:.{decimals}e}".partition("e")[2])
