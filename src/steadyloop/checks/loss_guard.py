"""Notice a training loss that has become NaN or infinite."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from steadyloop.errors import NonFiniteError, how_to_explain, in_the_loop
from steadyloop.folder.names import EVALUATION_WORDS, words_in


class LossGuard:
    """Fails the run on a training loss that is NaN or infinite.

    A training loss is a logged name with the word "loss" in it, and with no word that marks an evaluation.
    """

    def __init__(self, allowed: int, folder: object = "RUN") -> None:
        self.allowed, self._folder = allowed, folder
        self.count = 0
        self.exempt: set[str] = set()  # the results of `evaluate`
        self._is_loss: dict[str, bool] = {}

    def check(self, rows: Sequence[Mapping[str, float]], names: Iterable[str]) -> list[str]:
        """Raise past the allowance. Return a warning for each row within it."""
        for name in names:
            if name not in self._is_loss:
                words = words_in(name)
                self._is_loss[name] = "loss" in words and not words & EVALUATION_WORDS
        losses = [name for name, is_loss in self._is_loss.items() if is_loss and name not in self.exempt]
        bad = {
            index: name
            for name in reversed(losses)
            for index, row in enumerate(rows)
            if isinstance(value := row.get(name), float) and not math.isfinite(value)
        }
        warnings = []
        for index, name in sorted(bad.items()):
            self.count += 1
            step = int(rows[index]["step"])
            what = f"{name!r} is {rows[index][name]} at step {step}"
            if self.count > self.allowed:
                raise NonFiniteError(
                    f"{what}{in_the_loop(step)}. The last checkpoint before it is kept. If the script "
                    "skips such updates itself, pass allow_nonfinite= the number of steps to tolerate (now "
                    f"{self.allowed}). {how_to_explain(self._folder)}"
                )
            warnings.append(f"{what} ({self.count} of the {self.allowed} such steps that are tolerated).")
        return warnings
