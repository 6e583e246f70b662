"""DeiT's meters: smooth and print the metrics of a training loop, and sum them over ranks."""

from __future__ import annotations

import collections
import contextlib
import logging
import math
import time
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor

from steadyloop.classic.failures import FailedTypeCheck
from steadyloop.classic.old_pickles import OpensOldPickles
from steadyloop.distributed import ranks
from steadyloop.errors import UnstorableError, UsageError
from steadyloop.metrics.rows import Sum, capture, combine, reduce_by_name, resolve
from steadyloop.run.iterable import numbered

T = TypeVar("T")

MAX_UNREAD = 4096


class SmoothedValue(OpensOldPickles):
    """A metric's last `window_size` values and its overall weighted mean, printed as `fmt`. If empty, it reads NaN.

    GPU tensors are copied to the CPU only when the meter is read, or when 4096 are waiting. `median` and `avg` have
    float32 precision. The modern equivalent is `run.log` with `run.mean`, or `Mean`.

    >>> meter = SmoothedValue()
    >>> meter.update(1.0)
    >>> meter.update(3.0, n=9)
    >>> print(meter)
    1.0000 (2.8000)
    """

    def __init__(self, window_size: int | None = 20, fmt: str | None = None) -> None:
        self.fmt = "{median:.4f} ({global_avg:.4f})" if fmt is None else fmt
        self._window: collections.deque[float] = collections.deque(maxlen=window_size)
        self._unread: list[tuple[Any, Any]] = []
        # Since the last synchronization; this rank's before it; all ranks' before it. Keeping these apart
        # means that the others' parts are never sent back to them.
        self._total = self._own_total = self._pooled_total = 0.0
        self._count: float = 0
        self._own_count: float = 0
        self._pooled_count: float = 0

    def update(self, value: Any, n: Any = 1) -> None:
        """Add `value`, a number or a one-element tensor, with the weight `n` in `global_avg`."""
        self._add(_captured("value", value), _captured("n", n))

    def _add(self, value: Any, n: Any) -> None:
        if self._unread or type(value) not in (float, int) or type(n) not in (int, float):
            self._unread.append((value, n))
            if len(self._unread) >= MAX_UNREAD:
                self._read()
            return
        self._window.append(value)
        self._total += value * n
        self._count += n

    def _read(self) -> None:
        if self._unread:
            rows = [{"value": value, "n": n} for value, n in self._unread]
            resolve(rows)
            self._unread = []
            for row in rows:
                self._add(row["value"], row["n"])

    def synchronize_between_processes(self) -> None:
        """Sum `count` and `total` over the ranks, but not the window. Every rank must call this."""
        if ranks.is_initialized():
            self._adopt(combine(_gather(self._share())))

    def _share(self) -> Sum:
        self._read()
        return Sum(self._own_total + self._total, self._own_count + self._count, True)

    def _adopt(self, pooled: Sum) -> None:
        self._own_total, self._own_count, _ = self._share()
        self._total, self._count = 0.0, 0
        self._pooled_total = pooled.total
        self._pooled_count = int(pooled.n) if float(pooled.n).is_integer() else pooled.n

    @property
    def deque(self) -> collections.deque[float]:
        """The latest values, up to `window_size` of them."""
        self._read()
        return self._window

    @deque.setter
    def deque(self, window: collections.deque[float]) -> None:
        self._read()
        self._window = window

    @property
    def total(self) -> float:
        """The weighted sum of all values."""
        self._read()
        return self._pooled_total + self._total

    @total.setter
    def total(self, total: float) -> None:
        self._read()
        self._total, self._own_total, self._pooled_total = total, 0.0, 0.0

    @property
    def count(self) -> float:
        """The sum of their weights."""
        self._read()
        return self._pooled_count + self._count

    @count.setter
    def count(self, count: float) -> None:
        self._read()
        self._count, self._own_count, self._pooled_count = count, 0, 0

    @property
    def median(self) -> float:
        """The middle of the window, or the lower of the two middle values."""
        window = self.deque
        total = sum(window)
        # Infinities of both signs also sum to NaN, but can be sorted.
        if not window or (math.isnan(total) and any(map(math.isnan, window))):
            return math.nan
        middle = sorted(window)[(len(window) - 1) // 2]
        return middle if isinstance(total, int) else _float32(middle)

    @property
    def avg(self) -> float:
        """The unweighted mean of the window."""
        window = self.deque
        return _float32(sum(window) / len(window)) if window else math.nan

    @property
    def global_avg(self) -> float:
        """The weighted mean of all values."""
        count = self.count
        return self.total / count if count else math.nan

    @property
    def max(self) -> float:
        """The largest value in the window."""
        return max(self.deque, default=math.nan)

    @property
    def value(self) -> float:
        """The latest value."""
        window = self.deque
        return window[-1] if window else math.nan

    def __str__(self) -> str:
        return self.fmt.format(
            median=self.median, avg=self.avg, global_avg=self.global_avg, max=self.max, value=self.value
        )

    def __getstate__(self) -> dict[str, Any]:
        self._read()  # so that the pickle opens on a machine without this device
        return self.__dict__

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        SmoothedValue.__init__(self)
        super().__setstate__(state)


class MetricLogger:
    """`SmoothedValue`s by name, printed with `delimiter` between them. The modern equivalent is `run.log`.

    >>> logger = MetricLogger(delimiter="  ")
    >>> logger.update(loss=torch.tensor(0.5), acc=80)
    >>> print(logger)
    loss: 0.5000 (0.5000)  acc: 80.0000 (80.0000)
    """

    def __init__(self, delimiter: str = "\t") -> None:
        self.meters: dict[str, Any] = collections.defaultdict(SmoothedValue)
        self.delimiter = delimiter

    def update(self, /, **kwargs: Any) -> None:
        """Add a number or a one-element tensor to each meter named in `kwargs`, with no GPU sync."""
        meters = self.meters
        for name, given in kwargs.items():
            # This runs at every step, so the common case is inlined: a call per value would cost more than the work.
            value = given
            if type(given) is Tensor and given.is_cpu:
                try:  # noqa: SIM105
                    value = given.item()
                except RuntimeError:
                    pass  # Not one element, which _captured reports.
            plain = type(value) is float
            if not plain:
                value = _captured(name, given)
            meter = meters[name]
            if type(meter) is not SmoothedValue:  # The user's own class expects a number.
                meter.update(value.item() if isinstance(value, Tensor) else value)
            elif plain and not meter._unread:
                meter._window.append(value)
                meter._total += value
                meter._count += 1
            else:
                meter._add(value, 1)

    def add_meter(self, name: str, meter: Any) -> None:
        """Use `meter` for the values of `name`, in place of a default `SmoothedValue`."""
        self.meters[name] = meter

    def __getattr__(self, attr: str) -> Any:
        # copy and pickle ask for attributes before there are any.
        meters = self.__dict__.get("meters", {})
        if attr in meters:
            return meters[attr]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {attr!r}. Its meters: {list(meters)}.")

    def __str__(self) -> str:
        return self.delimiter.join([f"{name}: {meter!s}" for name, meter in self.meters.items()])

    def synchronize_between_processes(self) -> None:
        """Sum each meter over the ranks that have it, and give the result to all. Every rank must call this.

        Meters of other classes than `SmoothedValue` synchronize themselves, so every rank must have those.
        """
        if not ranks.is_initialized():
            return
        shares = {name: meter._share() for name, meter in self.meters.items() if isinstance(meter, SmoothedValue)}
        others = sorted(self.meters.keys() - shares.keys())
        for name, pooled in reduce_by_name(_gather(shares)).items():
            self.meters[name]._adopt(combine([pooled]))
        for name in others:
            self.meters[name].synchronize_between_processes()

    def log_every(self, iterable: Iterable[T], print_freq: int, header: str | None = None) -> Iterator[T]:
        """Yield from `iterable`, and log `header` and the meters after every `print_freq`-th item and the last.

        The lines go to `logging.info`, or are printed on rank 0 while the root logger has its default level. Around a
        resumed loop of a `Run`, the count goes on from where that continues.
        """
        if not print_freq:
            raise UsageError(f"print_freq is {print_freq!r}. Pass the number of items between reports, at least 1.")
        header = header or ""
        length = None
        # A DataLoader has __len__ even when its dataset does not.
        with contextlib.suppress(TypeError, NotImplementedError):
            length = len(iterable)  # type: ignore[arg-type]
        step_time, data_time = SmoothedValue(fmt="{avg:.4f}"), SmoothedValue(fmt="{avg:.4f}")
        start = previous = time.time()
        for index, item in numbered(iterable, length):
            data_time.update(time.time() - previous)
            yield item
            step_time.update(time.time() - previous)
            if index % print_freq == 0 or index + 1 == length:
                progress = _counter_and_eta(index, length, step_time.global_avg)
                fields = [header, *progress, str(self), f"time: {step_time}", f"data: {data_time}"]
                if torch.cuda.is_available():
                    fields.append(f"max mem: {torch.cuda.max_memory_allocated() / 2**20:.0f}")
                _report(self.delimiter.join(fields))
            previous = time.time()
        elapsed = time.time() - start
        each = elapsed / step_time.count if step_time.count else 0.0
        _report(f"{header} Total time: {timedelta(seconds=int(elapsed))} ({each:.4f} s / it)")


def _report(line: str) -> None:
    root = logging.getLogger()
    if root.isEnabledFor(logging.INFO):
        logging.info(line)
    elif root.level == logging.WARNING and root.manager.disable < logging.INFO and ranks.is_main():
        print(line, flush=True)


def _counter_and_eta(index: int, length: int | None, seconds_each: float) -> Sequence[str]:
    if length is None:
        return f"[{index}/?]", "eta: ?"
    left = timedelta(seconds=int(seconds_each * max(length - index, 0)))
    return f"[{index:{len(str(length))}d}/{length}]", f"eta: {left}"


def _captured(name: str, value: Any) -> Any:
    """A plain number, or a private copy of a tensor on an accelerator."""
    if type(value) is float or type(value) is int:
        return value
    with contextlib.suppress(UnstorableError):
        if not isinstance(entry := capture(name, value), Sum):
            return entry
    found = f"of shape {tuple(value.shape)}" if hasattr(value, "shape") else f"{value!r:.40}"
    raise FailedTypeCheck(
        f"A meter takes a real number or a one-element tensor, but {name!r} is a {type(value).__name__} {found}. "
        "Reduce it first, with .mean() or float()."
    )


def _float32(value: float) -> float:
    """Rounded as a float32 tensor would hold it, which keeps the printed digits those of older logs."""
    return array("f", (value,))[0]


def _gather(value: T) -> list[T]:
    # Evaluation often runs in inference mode, whose tensors gloo's threads may not write to.
    with torch.inference_mode(False):
        return ranks.gather(value)
