"""Make full garbage collections rarer while a script sets itself up.

The first optimizer has torch import some 800 modules. Their objects all stay, but bring about one full collection
after another, which takes a third of that time. Young garbage is collected as ever, and `gc.collect()` works.
"""

from __future__ import annotations

import gc

_YOUNGER_PER_FULL = 100  # Python's own is 10. It is finite, since a process that the set-up forks keeps it.


class FewerCollections:
    """From now until `end`, which may be called again."""

    def __init__(self) -> None:
        self._before = young, middle, full = gc.get_threshold()
        gc.set_threshold(young, middle, max(full, _YOUNGER_PER_FULL))
        self._ours = gc.get_threshold()

    def end(self) -> None:
        if gc.get_threshold() == self._ours:  # Else the script has made its own choice.
            gc.set_threshold(*self._before)
        self._before = self._ours
