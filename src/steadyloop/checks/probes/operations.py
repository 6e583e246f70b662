"""Trace a step's operations, to find the one from which a bad loss, gradient or weight descends.

A healthy step may be full of values that are not finite: masks, padding, memory that was never written. So each such
value carries its origin along, and only an origin that reaches the loss, a gradient or a weight is reported.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from steadyloop.checks.libraries import source_of
from steadyloop.checks.probes.owners import Owners, memory_of
from steadyloop.checks.probes.samples import is_readable

_LARGE = 10  # times what the same operation gave in the step before
_UNWRITTEN = ("empty", "new_empty", "resize", "set_", "record_stream")
_OVERWRITING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "_foreach_copy_", "_foreach_zero_")
_SUMS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward", "sum", "mean")
_POLES = ("log1p", "logit", "atanh", "erfinv", "lgamma", "digamma")
_DIVISORS = {"div": 1, "addcdiv": 2, "log": 0, "log2": 0, "log10": 0, "reciprocal": 0, "rsqrt": 0, "xlogy": 1}


class Site(NamedTuple):
    name: str
    module: str | None
    file: str | None
    line: int | None
    backward: bool = False


@dataclasses.dataclass
class Origin:
    """`how` is "arrived" for a value that no traced operation made. The site is then the first to read it."""

    site: Site
    how: str  # or "written", "overflow", "masked", "undefined" or "large"
    value: str
    dtype: str
    owners: list[int]
    is_usual: bool  # The step before had it too.
    has_zero: bool = False
    is_sudden: bool = False  # Its inputs were large already.

    @property
    def is_meant(self) -> bool:
        return self.is_usual or self.how == "written"


class _Call(NamedTuple):
    name: str  # In the backward pass, the site has that of the forward operation.
    site: Site
    sources: list[tuple[str, Origin]]
    has_zero: bool
    is_written: bool


class Tracer(TorchDispatchMode):
    """Enter it for the step before, which shows what is usual, call `begin`, and enter it for the step itself."""

    supports_higher_order_operators = True

    def __init__(self, guarded: Callable[[Callable[[], Any]], Any]) -> None:
        super().__init__()
        self._is_paused = False
        self._guarded = guarded
        self._peaks: dict[Site, float] = {}
        self._seen: set[tuple[Site, str]] = set()
        self.begin({})

    def begin(self, modules: Mapping[int, str]) -> None:
        self._usual_peaks, self._usual, self._peaks, self._seen = self._peaks, self._seen, {}, set()
        self._modules, self.owners = modules, Owners()
        self._origins: dict[int, dict[str, Origin]] = {}  # by storage, and then "NaN", "inf" or "large"
        self._nodes: dict[int, Site] = {}
        self._ends: dict[str, Origin] = {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as operations on this rank's shards.
        is_plain = isinstance(func, torch._ops.OpOverload) and "c10d" not in func.namespace
        finish = self._guarded(lambda: self._watch(func, args, kwargs)) if is_plain and not self._is_paused else None
        result = func(*args, **kwargs)
        if finish is not None:
            self._guarded(lambda: finish(result))
        return result

    def _watch(self, func: Any, args: Any, kwargs: Any) -> Callable[[Any], None] | None:
        """Look at the inputs, which the operation may overwrite, and return what looks at its results."""
        name = func.overloadpacket.__name__
        site = self._site("the cast" if name == "_to_copy" else name.strip("_"))
        if func.is_view or name == "_unsafe_view":
            return None
        given = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | kwargs
        changed = [x for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]
        written = _tensors([given.get(x.name) for x in changed])
        if "batch_norm" in name and not site.backward:  # Its schema does not say so.
            written += _tensors([given.get("running_mean"), given.get("running_var")])
        unread = {x.name for x in changed if x.is_out or name in _OVERWRITING}
        is_blank = name.startswith(_UNWRITTEN)
        inputs = [] if is_blank else _tensors([x for key, x in given.items() if key not in unread])
        if name == "ones_like" and inputs and inputs[0].numel() == 1:  # as `backward` begins
            self.reach("loss", inputs[0], site)
        sources = [] if name.endswith("_like") else [x for y in inputs for x in self._origins_of(y, site).items()]
        plain = name.strip("_").removeprefix("foreach_")
        is_written = any(isinstance(x, float) and not math.isfinite(x) for x in tree_leaves(given))
        call = _Call(plain, site, sources, _meets_zero(plain, args), is_written and "norm" not in name)

        def finish(result: Any) -> None:
            made = [y for y in _tensors(result) if all(memory_of(x) != memory_of(y) for x in (*inputs, *written))]
            self.owners.pass_on(name, torch.Tag.pointwise in func.tags, inputs, made)
            for y in made:
                self._origins.pop(memory_of(y), None)
            for y in () if is_blank else (*made, *written):
                self._note(y, call)

        return finish

    def _note(self, y: torch.Tensor, call: _Call) -> None:
        name, site, sources, has_zero, is_written = call
        is_pole = has_zero or name in _POLES
        kinds, peak = _examine(y)
        self._peaks[site] = max(peak, self._peaks.get(site, 0.0))
        limit = _LARGE * self._usual_peaks.get(site, 0.0)
        if y.numel() * y.element_size() >= y.untyped_storage().nbytes():
            self._origins.pop(memory_of(y), None)
        by_kind = {kind: [x for key, x in sources if key == kind] for kind in ("NaN", "inf", "large")}
        for kind in [*kinds, "large"] if 0 < limit < peak else kinds:
            earlier = by_kind[kind]
            is_masked = kind == "NaN" and not site.backward and ("softmax" in name or "attention" in name)
            if kind == "NaN" and not earlier:  # An infinity that was meant is not at fault for what becomes of it.
                earlier = [x for x in by_kind["inf"] if not (x.is_meant or (is_masked and x.value == "-inf"))]
            elif kind == "inf" and not earlier and not is_pole:
                earlier = [x for x in by_kind["NaN"] if not x.is_meant]
            if earlier:
                origin = min(earlier, key=lambda x: x.is_meant)
                if kind != "large" and (origin.is_meant or origin.how == "arrived"):
                    # Of all the samples that are padded with NaN, say, only some may get it past the mask.
                    owners = self.owners.owning(y, y.isnan() if kind == "NaN" else y.isinf())
                    kept = [x for x in owners if x in origin.owners or not origin.owners]
                    origin = dataclasses.replace(origin, owners=kept or origin.owners)
            elif kind == "large":
                origin = self._origin(y, site, "large", f"{peak:.3g}", y.abs() > max(limit, peak / _LARGE))
            else:
                is_overflow = name in _SUMS if kind == "NaN" else not is_pole
                how = "overflow" if is_overflow and not by_kind["inf"] else "undefined"
                how = "written" if is_written else "masked" if is_masked and by_kind["inf"] else how
                origin = self._not_finite(y, site, how, kind)
                origin.has_zero, origin.is_sudden = has_zero, bool(by_kind["large"])
                if site.backward and not origin.is_meant:
                    self._ends.setdefault("backward", origin)
            self._origins.setdefault(memory_of(y), {})[kind] = origin
            if kind != "large" and y.numel() == 1 and not origin.is_usual:
                self._ends.setdefault("number", origin)

    def _origins_of(self, x: torch.Tensor, site: Site) -> dict[str, Origin]:
        known = self._origins.setdefault(memory_of(x), {})
        kinds = _examine(x)[0]
        for kind in kinds:
            if kind not in known:
                known[kind] = self._not_finite(x, site, "arrived", kind)
        return {kind: origin for kind, origin in known.items() if kind in kinds or kind == "large"}

    def _not_finite(self, x: torch.Tensor, site: Site, how: str, kind: str) -> Origin:
        value = kind if kind == "NaN" or x.isposinf().any() else "-inf"
        return self._origin(x, site, how, value, x.isnan() if kind == "NaN" else x.isinf())

    def _origin(self, x: torch.Tensor, site: Site, how: str, value: str, marked: torch.Tensor) -> Origin:
        if not site.backward:  # There, what is usual is an overflow for which the loss scaler skips the step.
            self._seen.add((site, value))
        dtype = str(x.dtype).removeprefix("torch.")
        return Origin(site, how, value, dtype, self.owners.owning(x, marked), (site, value) in self._usual)

    def _site(self, name: str) -> Site:
        """For an operation of the backward pass, the forward operation that it differentiates."""
        node = torch._C._current_autograd_node()
        if node is not None and not torch.is_grad_enabled():
            forward = self._nodes.get(node._sequence_nr(), Site(node.name(), None, None, None))
            return forward._replace(backward=True)
        module, place, frame = None, None, sys._getframe().f_back
        while frame is not None and (module is None or place is None):
            if module is None and frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
                module = self._modules.get(id(frame.f_locals.get(frame.f_code.co_varnames[0])))
            if place is None and source_of(frame.f_globals) != "library":
                place = (frame.f_code.co_filename, frame.f_lineno)
            frame = frame.f_back
        site = Site(name, module, *(place or (None, None)))
        self._nodes.setdefault(torch._C._autograd._get_sequence_nr() - 1, site)  # Autograd has just made its node.
        return site

    def reach(self, end: str, x: torch.Tensor, site: Site | None = None) -> None:
        """This tensor is a "loss", a "gradient" or a "weight"."""
        if is_readable(x):
            origins = self._origins_of(x, site or Site("", None, None, None))
            for kind in ("NaN", "inf", "large"):
                if kind in origins:
                    self._ends.setdefault(f"large {end}" if kind == "large" else end, origins[kind])

    def results(self) -> dict[str, dict[str, Any]]:
        """The origins by what they reached. A collective loses them, so "backward" is the first of that pass."""
        return {end: vars(x) | {"site": x.site._asdict()} for end, x in self._ends.items()}


def _tensors(value: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if is_readable(x)]


def _meets_zero(name: str, args: Any) -> bool:
    """Whether it divides by zero, or the like."""
    is_inverse = name == "pow" and isinstance(args[1], (int, float)) and args[1] < 0
    if name not in _DIVISORS and not is_inverse:
        return False
    divisors = tree_leaves(args[_DIVISORS.get(name, 0)])
    return any(bool((x == 0).any()) if is_readable(x) else isinstance(x, (int, float)) and x == 0 for x in divisors)


def _examine(x: torch.Tensor) -> tuple[list[str], float]:
    """Which kinds of values that are not finite it holds, and the largest magnitude of the rest."""
    if not x.is_floating_point() or x.element_size() == 1:
        return [], 0.0
    sizes = x.detach().abs()
    if math.isfinite(peak := sizes.max().item()):
        return [], peak
    kinds = [kind for kind, mask in (("NaN", sizes.isnan()), ("inf", sizes.isinf())) if mask.any()]
    return kinds, sizes.nan_to_num(0.0, 0.0).max().item()
