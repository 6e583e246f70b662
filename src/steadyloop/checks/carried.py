"""Warn of a variable that takes data from one iteration of a loop to the next, which no checkpoint holds.

The loop's own code tells: it reads such a variable before it sets it. Nothing else could, since a stop by signal
repeats no step, and most tensors that a loop leaves behind are never read again.
"""

from __future__ import annotations

import dis
import inspect
import itertools
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, GeneratorType
from typing import Any

import numpy as np
import torch

from steadyloop.checks.variables import locals_of

_ACCESS = re.compile(r"(LOAD|STORE)_(?:FAST|NAME|GLOBAL|DEREF)")
_LOADER_ITERATORS = ("DataLoaderIter", "TorchPasses")
_REMEDIES = {
    "carried": (
        "`{0}` takes data from one iteration of the loop at {1} to the next. No checkpoint holds a variable, so a "
        "resume would go on with its first value. Keep it in run.state, and read it from there inside the loop."
    ),
    "next": (
        "The loop at {1} takes batches from the iterator `{0}`, which a resume would begin anew. Loop over "
        "run.batches(loader, steps=n) instead, or track a Loader's cycle()."
    ),
    "shuffle": (
        "The loop at {1} shuffles `{0}` in place, so its order depends on the iterations that a resume skips. Shuffle "
        "a new copy each time, or pass the array to run.track."
    ),
}


def consuming_frame() -> FrameType | None:
    """From within a loop's generator. Others, such as a progress bar's, may lie between that and the script."""

    def is_generator(frame: FrameType) -> bool:
        return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)

    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    outer = itertools.dropwhile(lambda frame: not is_generator(frame), stack)
    return next((x for x in outer if not is_generator(x) and x.f_code.co_name != "__next__"), None)


class CarriedVariables:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._seen: set[tuple[CodeType, int]] = set()

    def look(self, is_saved: Callable[[Any], bool]) -> None:
        """After an iteration. Each of the script's loops is looked at once."""
        if (frame := consuming_frame()) is None or (place := (frame.f_code, frame.f_lasti)) in self._seen:
            return
        self._seen.add(place)
        uses = dict(reversed(list(_uses(*place))))
        values = {**frame.f_globals, **locals_of(frame)} if uses else {}
        for name, use in uses.items():
            if name in values and not is_saved(value := values[name]) and _matters(value, use):
                self._warn(
                    _REMEDIES[use].format(name, f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}")
                )


def _uses(code: CodeType, offset: int) -> Iterator[tuple[str, str]]:
    """The variables that the body of the `for` at this offset reads before it sets them, and what it does to each."""
    instructions = list(dis.get_instructions(code))
    head = next((x for x in reversed(instructions) if x.offset <= offset), None)
    if head is None or head.opname != "FOR_ITER":
        return
    first: dict[str, str] = {}
    previous = ""
    for x in (x for x in instructions if head.offset < x.offset < head.argval and x.opname != "PUSH_NULL"):
        names = x.argval if isinstance(x.argval, tuple) else (x.argval,)
        for access, name in zip(_ACCESS.findall(x.opname), names, strict=False):
            if first.setdefault(name, access) == "LOAD":
                if access == "STORE":
                    yield name, "carried"
                elif previous in ("next", "shuffle"):
                    yield name, previous
        previous = x.argval if x.opname.startswith("LOAD") and x.opname != "LOAD_CONST" else ""


def _matters(value: Any, use: str) -> bool:
    """Numbers are left out: they are mostly sums and times, to be printed."""
    if use == "shuffle":
        return isinstance(value, (list, np.ndarray))
    if isinstance(value, (GeneratorType, itertools.cycle)) or type(value).__name__.endswith(_LOADER_ITERATORS):
        return True
    parts = value.values() if isinstance(value, Mapping) else value if type(value) is tuple else [value]
    arrays = (x for x in itertools.islice(parts, 16) if isinstance(x, (torch.Tensor, np.ndarray)))
    return use == "carried" and any(x.ndim and x.shape != (1,) for x in arrays)
