"""classic.MetricLogger against the usual form of that class. Usage: python benchmarks/meters.py"""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Callable

import torch
from measure import interleaved, report

from steadyloop.classic.meters import MetricLogger


class UsualMeter:
    """Builds a tensor for each median and average."""

    def __init__(self) -> None:
        self.window, self.total, self.count = deque(maxlen=20), 0.0, 0

    def update(self, value: float, n: int = 1) -> None:
        self.window.append(value)
        self.total += value * n
        self.count += n

    def __str__(self) -> str:
        fields = {
            "median": torch.tensor(list(self.window)).median().item(),
            "avg": torch.tensor(list(self.window), dtype=torch.float32).mean().item(),
            "global_avg": self.total / self.count,
            "max": max(self.window),
            "value": self.window[-1],
        }
        return "{median:.4f} ({global_avg:.4f})".format(**fields)


class UsualLogger:
    """Calls `.item()` on each value."""

    def __init__(self) -> None:
        self.meters = defaultdict(UsualMeter)

    def __getattr__(self, name: str) -> UsualMeter:
        return self.meters[name]

    def update(self, **values: torch.Tensor | float) -> None:
        for name, value in values.items():
            if isinstance(value, torch.Tensor):
                value = value.item()
            assert isinstance(value, (float, int))
            self.meters[name].update(value)

    def __str__(self) -> str:
        return "\t".join(f"{name}: {meter}" for name, meter in self.meters.items())


def compare(device: str) -> None:
    steps = [
        dict(zip(("loss", "acc1", "acc5"), row, strict=True))
        for row in torch.rand(1000, 3, device=device, requires_grad=True)
    ]
    loggers = {"ours": MetricLogger(), "usual": UsualLogger()}

    def update(logger: MetricLogger | UsualLogger) -> None:
        for values in steps:
            logger.update(**values)
        str(logger)  # Work that was put off until a read counts too.

    def show(logger: MetricLogger | UsualLogger) -> None:
        for _ in steps:
            str(logger)

    def timed(work: Callable[..., None], name: str) -> float:
        clock = time.process_time if device == "cpu" else time.perf_counter
        start = clock()
        work(loggers[name])
        return clock() - start

    for what, work in (("MetricLogger.update, three tensors", update), ("str(logger), three meters", show)):
        times = interleaved({name: lambda work=work, name=name: timed(work, name) for name in loggers}, rounds=21)
        report(f"{what}, {device}", times["ours"], times["usual"], 1.0, "us", 1e6 / len(steps))
    assert str(loggers["ours"]) == str(loggers["usual"])


if __name__ == "__main__":
    torch.manual_seed(0)
    compare("cpu")
    if torch.cuda.is_available():
        compare("cuda")
