"""The observer that puts the probes on a step, and takes them off again."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch

from steadyloop.checks.observers import Observer
from steadyloop.checks.probes.layers import Layers
from steadyloop.checks.probes.operations import Tracer
from steadyloop.checks.probes.samples import Part, measure, parts_of
from steadyloop.data.counting import AUTO, count_of, handed
from steadyloop.data.cycle import Cycle, deals_of
from steadyloop.distributed.wrappers import plain_modules


def observer_for(orders: Mapping[str, Any], report: Callable[..., None]) -> Observer:
    """Report a "probed" event for each step from `orders["first"]` on. `orders["trace"]` adds the operations."""
    return _Probes(orders["first"], orders.get("trace", False), report)


class _Probes(Observer):
    watches_steps = True

    def __init__(self, first: int, trace: bool, report: Callable[..., None]) -> None:
        self._first, self._report = first, report
        self._tracer = Tracer(self._guarded) if trace else None
        self._stack = contextlib.ExitStack()
        self._step: int | None = None

    def before_step(self, batch: Any) -> None:
        self._finish()  # The script may have left a loop by `break`.
        if self.run.position.step + 1 < self._first:
            return
        self._step = self.run.position.step + 1
        self._fields: dict[str, dict[str, Any]] = {}
        self._indices: list[int] = []
        self._faults: list[str] = []
        self._is_reordered = False
        self._layers: Layers | None = None
        self._guarded(lambda: self._attach(batch))
        if self._tracer is not None:
            self._stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._stack.enter_context(self._tracer)

    def after_step(self, loop: tuple[int, ...]) -> None:
        self._finish()

    def close(self) -> None:
        self._finish()

    def _attach(self, batch: Any) -> None:
        tracked, tracer = self.run.tracked, self._tracer
        if tracer is not None:
            modules = (x for name, model in tracked.modules().items() for x in plain_modules(model, name))
            tracer.begin({id(module): name for name, module in modules})
        self._note_batch("batch", batch, self.run.indices(), handed.size)
        reach = functools.partial(tracer.reach, "gradient") if tracer else lambda _: None
        self._layers = Layers(tracked, self._stack, self._hooked, reach)
        for name, model in tracked.modules().items():
            if not isinstance(model, torch.jit.ScriptModule):  # It takes no hooks.
                hook = self._hooked(functools.partial(self._note_inputs, name), needs_grad=True)
                self._stack.enter_context(model.register_forward_pre_hook(hook, with_kwargs=True))
        cycles, draw = {id(x): name for name, x in tracked.members.items() if isinstance(x, Cycle)}, Cycle.__next__

        def drawing(cycle: Cycle) -> Any:
            with self._untraced():
                drawn = draw(cycle)
            if id(cycle) in cycles:
                self._hooked(self._note_drawn)(cycles[id(cycle)], drawn, cycle)
            return drawn

        if cycles:
            self._stack.enter_context(mock.patch.object(Cycle, "__next__", drawing))

    def _note_drawn(self, name: str, batch: Any, cycle: Cycle) -> None:
        indices = cycle.indices
        count = deals[0].rows if (deals := deals_of(cycle)) else count_of(batch, AUTO, len(indices or ())) or 0
        self._note_batch(f"next({name})", batch, indices, count)

    def _note_batch(self, name: str, batch: Any, given: Any, count: int) -> None:
        are_numbers = given is not None and all(isinstance(index, numbers.Integral) for index in given)
        indices = [int(index) for index in given] if are_numbers else None
        self._indices += indices or []
        is_aligned = indices and len(indices) == count  # A collator may have dropped samples.
        for part in parts_of(batch, name, count or None):
            self._note(part, "batch", [indices[x] for x in part.places or ()] if indices and is_aligned else None)

    def _note_inputs(self, name: str, _: Any, args: Any, kwargs: Any) -> None:
        """The script may draw its batches by hand, or change them. Micro-batches add up to one field."""
        for key, value in (*enumerate(args), *kwargs.items()):
            for part in parts_of(value, f"input {key!r} of {name}", None):
                if part.tensor.grad_fn is None:
                    self._is_reordered |= self._tracer is not None and self._tracer.owners.is_mixed(part.tensor)
                    self._note(part, "input", None)

    def _note(self, part: Part, source: str, indices: list[int] | None) -> None:
        empty: dict[str, Any] = {"source": source, "indices": [], "low": [], "high": [], "holds": []}
        field = self._fields.get(part.name, empty)
        if self._tracer is not None and part.places:
            rows = [len(field["low"]) + place for place in part.places]
            if indices or not self._indices:
                self._tracer.owners.declare(part.tensor, part.dim, indices or rows)
        if part.tensor.is_floating_point():
            self._fields[part.name] = field
            for key, values in (measured := measure(part)).items():
                field[key] += values
            field["indices"].extend(indices or itertools.repeat(None, len(measured["low"])))

    def _hooked(self, function: Callable[..., None], needs_grad: bool = False) -> Callable[..., None]:
        """A hook that the compiler sees nothing of. With `needs_grad` it passes over evaluations."""

        def hook(*args: Any) -> None:
            if not torch.compiler.is_compiling() and (torch.is_grad_enabled() or not needs_grad):
                self._guarded(lambda: function(*args))

        return hook

    def _guarded(self, function: Callable[[], Any]) -> Any:
        """A probe is not traced, and one that fails is reported instead of ending the script."""
        try:
            with self._untraced():
                return function()
        except Exception as error:
            self._faults.append(f"{type(error).__name__}: {error}"[:200])
            return None

    def _untraced(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._tracer is None else self._tracer.paused()

    def _finish(self) -> None:
        if (step := self._step) is None:
            return
        self._step = None
        self._stack.close()
        results = self._guarded(self._results) or {}
        details = {"indices": self._indices, "fields": self._fields, "faults": self._faults[:1]}
        self._report("probed", step=step, compiled=_has_compiled(), **details, **results)

    def _results(self) -> dict[str, Any]:
        if self._layers is None:
            return {}
        results = self._layers.results()
        if self._tracer is None:
            return results
        for key, weight in self._layers.weights().items():
            if key not in results["broken_before"]:
                self._tracer.reach("weight", weight)
        return results | {"origins": self._tracer.results(), "reordered": self._is_reordered}


def _has_compiled() -> bool:
    utils = sys.modules.get("torch._dynamo.utils")
    return bool(utils and utils.counters["stats"]["unique_graphs"])
