"""The cost of a Run in one process. Usage: python benchmarks/core.py [step pause resume memory imports]"""

from __future__ import annotations

import contextlib
import io
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from measure import interleaved, report
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import steadyloop as sl

BATCH = 32


def setup(samples: int) -> tuple[nn.Module, torch.optim.Optimizer, TensorDataset]:
    model = nn.Linear(32, 10)
    data = TensorDataset(torch.randn(samples, 32), torch.randint(10, (samples,)))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), data


def update(model: nn.Module, optimizer: torch.optim.Optimizer, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    loss = functional.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def step(steps: int = 4000) -> None:
    """Whole passes are timed, with the writing of the history and the checkpoint at the end."""
    model, optimizer, data = setup(steps * BATCH)
    other = torch.tensor(0.5)  # The three values are two tensors and a float, and computing them is not timed.

    def bare() -> float:
        (inputs, targets), start = data.tensors, time.perf_counter()
        for indices in torch.randperm(len(data)).split(BATCH):
            update(model, optimizer, inputs.index_select(0, indices), targets.index_select(0, indices))
        return time.perf_counter() - start

    def usual() -> float:
        rows, start = [], time.perf_counter()
        for x, y in DataLoader(data, BATCH, shuffle=True):
            rows.append({"loss": update(model, optimizer, x, y).item(), "other": other.item(), "lr": 0.01})
        return time.perf_counter() - start

    def ours() -> float:
        with tempfile.TemporaryDirectory() as folder, sl.Run(folder, progress=False, device="cpu") as run:
            run.track(model=model, opt=optimizer)
            start = time.perf_counter()
            for x, y in run.batches(sl.Loader(data, BATCH, shuffle=True)):
                run.log(loss=update(model, optimizer, x, y), other=other, lr=0.01)
            return time.perf_counter() - start

    times = interleaved({"bare": bare, "usual": usual, "ours": ours}, rounds=11)
    report("step against a bare index_select loop", times["ours"], times["bare"], 1.3, "us", 1e6 / steps)
    report("step against a DataLoader loop with .item()", times["ours"], times["usual"], 0.8, "us", 1e6 / steps)


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def pause() -> None:
    """The first save of a run takes the buffers that were prepared after its first step, and later ones reuse them.

    The resume check reads the whole state at steps 1, 2, 3, 4, 6, 8, 12 and so on after a checkpoint. Few real saves
    fall on one of those, so that case has a line of its own.
    """
    model = nn.ParameterList(torch.randn(1024, 1024) for _ in range(256))
    later: list[float] = []
    checked: list[float] = []

    def copy() -> float:
        """Into memory that is there. What `clone()` takes depends on whether the allocator has kept its pages."""
        start = time.perf_counter()
        for target, tensor in zip(copies, model.state_dict().values(), strict=True):
            target.copy_(tensor)
        return time.perf_counter() - start

    def save() -> float:
        pauses = []
        with tempfile.TemporaryDirectory() as folder, sl.Run(folder, keep=1, progress=False, device="cpu") as run:
            run.track(model=model)
            start = None
            for index in run.steps(12):
                if start is not None:
                    pauses.append(time.perf_counter() - start)
                    start = None
                if index + 1 in (5, 10, 11):
                    sl.read_run(folder)  # Waits for the write, as minutes of training would.
                    run.save()
                    start = time.perf_counter()
        later.append(pauses[1])
        checked.append(pauses[2])
        return pauses[0]

    torch.optim.SGD(model.parameters())  # What this imports is not part of the extra memory.
    before = peak_memory()
    save()
    report("extra memory while saving, against the state", [peak_memory() - before], [2**30], 1.05, "GiB", 2**-30)
    copies = [tensor.clone() for tensor in model.state_dict().values()]
    times = interleaved({"copy": copy, "save": save}, rounds=5)
    report("pause for the first 1 GiB checkpoint against a bare copy", times["save"], times["copy"], 1.5, "ms", 1e3)
    report("pause for a later one", later[-5:], times["copy"], 1.5, "ms", 1e3)
    report("the same at a step that the resume check reads", checked[-5:], times["copy"], 1.5, "ms", 1e3)


class Leave(BaseException):
    """Ends a run without saving."""


def resume(samples: int = 10_000_000) -> None:
    """From opening the Run to the first batch, on a copy of the folder with its real history."""
    model, optimizer, data = setup(samples)

    def go(folder: Path, leave_at: int) -> float:
        start = time.perf_counter()
        with (
            contextlib.suppress(Leave),
            contextlib.redirect_stderr(io.StringIO()),
            sl.Run(folder, progress=False, device="cpu") as run,
        ):
            run.track(model=model, opt=optimizer)
            for x, y in run.batches(sl.Loader(data, BATCH, shuffle=True)):
                if run.step == leave_at:
                    seconds = time.perf_counter() - start
                    raise Leave
                run.log(loss=update(model, optimizer, x, y), other=0.5, lr=0.01)
                if run.step + 1 == leave_at:
                    run.save()
        return seconds

    with tempfile.TemporaryDirectory() as name:
        early, late = Path(name, "early"), Path(name, "late")
        go(early, samples // BATCH // 100)
        shutil.copytree(early, late)
        go(late, samples // BATCH * 99 // 100)
        times = interleaved(
            {
                "early": lambda: go(early, samples // BATCH // 100),
                "late": lambda: go(late, samples // BATCH * 99 // 100),
            },
            rounds=21,
        )
    report("resume at 99% of 10 million samples against 1%", times["late"], times["early"], 1.2, "ms", 1e3)


def memory() -> None:
    model, optimizer, data = setup(32_000)
    peaks = {}
    with tempfile.TemporaryDirectory() as folder, sl.Run(folder, save_every="10s", progress=False, device="cpu") as run:
        run.track(model=model, opt=optimizer)
        for x, y in run.batches(sl.Loader(data, BATCH, shuffle=True), steps=1_000_001):
            run.log(loss=update(model, optimizer, x, y), other=0.5, lr=0.01)
            if run.step in (100_000, 1_000_000):
                peaks[run.step] = [peak_memory()]
    report("peak memory after 1,000,000 steps against 100,000", peaks[1_000_000], peaks[100_000], 1.1, "MiB", 2**-20)


def imports() -> None:
    """Names are imported on first use, so this also asks for Run and Loader."""
    code = (
        "from time import perf_counter as now; a = now(); import torch; b = now(); "
        "from steadyloop import Loader, Run; print(b - a, now() - a)"
    )
    cached = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}  # as installed
    rounds = [subprocess.check_output([sys.executable, "-c", code], env=cached).split() for _ in range(8)][1:]
    alone, both = ([float(seconds) for seconds in column] for column in zip(*rounds, strict=True))
    report("import of torch, Run and Loader against torch alone", both, alone, 1.1, "ms", 1e3)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if len(sys.argv) == 2:
        {"step": step, "pause": pause, "resume": resume, "memory": memory, "imports": imports}[sys.argv[1]]()
    else:  # Each in a process of its own, since peak memory never falls.
        for name in sys.argv[1:] or ["step", "pause", "resume", "memory", "imports"]:
            subprocess.run([sys.executable, __file__, name], check=True)
