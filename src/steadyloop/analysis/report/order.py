"""Put logged names in the order in which a reader wants them: the results first, and the diagnostics last."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable

from steadyloop.folder.names import EVALUATION_WORDS, is_timing, words_in

_GRADIENTS = {"grad", "grads", "gradient", "gradients", "gnorm", "gradnorm"}
_DIAGNOSTICS = {"norm", "norms", "weight", "weights", "param", "params", "activation", "activations", "lr", "scale"}
_RESULTS = {
    *("loss", "acc", "accuracy", "error", "score", "reward", "return", "ppl", "perplexity"),
    *("auc", "bleu", "mse", "rmse", "mae", "nll", "elbo", "iou", "fid", "wer"),
}
_FEW = 4  # More names of one pattern than this are details, as of each layer or class.
_WATCHED, _LOSS, _EVALUATION, _RESULT, _RESULT_DETAIL, _OTHER, _DETAIL, _DIAGNOSTIC, _TIMING = range(9)


def ranked(names: Iterable[str], watched: Collection[str]) -> list[str]:
    """The watched names, the loss, the evaluations, and then the rest. Equals keep their order.

    >>> ranked(["perf/data", "grad_norm/fc", "kl", "val/acc", "val/loss", "loss"], ["val/loss"])
    ['val/loss', 'loss', 'val/acc', 'kl', 'grad_norm/fc', 'perf/data']
    """
    ranks = _ranks(names, watched)
    return sorted(ranks, key=ranks.__getitem__)


def headline(names: Iterable[str], watched: Collection[str]) -> list[str]:
    """Those that deserve a column besides the watched ones. Diagnostics do only if nothing else was logged."""
    ranks = _ranks(names, watched)
    worst = _DETAIL if any(rank <= _DETAIL for rank in ranks.values()) else _DIAGNOSTIC
    return sorted((name for name, rank in ranks.items() if _WATCHED < rank <= worst), key=ranks.__getitem__)


def _ranks(names: Iterable[str], watched: Collection[str]) -> dict[str, int]:
    patterns = {name: re.sub(r"\d+", "0", name) for name in names}
    alike = Counter(patterns.values())
    ranks = {name: _WATCHED if name in watched else _rank(name, alike[x] > _FEW) for name, x in patterns.items()}
    if losses := [name for name, rank in ranks.items() if rank == _RESULT and "loss" in words_in(name)]:
        ranks[min(losses, key=lambda name: len(words_in(name) - {"total", "train"}))] = _LOSS
    return ranks


def _rank(name: str, is_detail: bool) -> int:
    words = words_in(name)
    if is_timing(name):
        return _TIMING
    if words & _GRADIENTS:
        return _DIAGNOSTIC
    if words & EVALUATION_WORDS:
        return _RESULT_DETAIL if is_detail else _EVALUATION
    if words & _RESULTS and "scale" not in words:
        return _RESULT_DETAIL if is_detail else _RESULT
    if words & _DIAGNOSTICS:
        return _DIAGNOSTIC
    return _DETAIL if is_detail else _OTHER
