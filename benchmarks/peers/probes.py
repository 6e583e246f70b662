"""Watch a contender's script through the model and data that it is given, and bring about the faults.

Each probe runs the script once, and reports through `note`, whose lines survive a kill.
"""

from __future__ import annotations

import copy
import ctypes
import gc
import hashlib
import itertools
import os
import resource
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from job import Job
from judge import STUCK_RANK
from torch import nn
from torch.nn.functional import cross_entropy

Note = Callable[..., None]
MIB = 2**20
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def die(*_: object) -> None:
    """SIGKILL for the whole job, loader workers included."""
    os.killpg(0, signal.SIGKILL)


# A handler written in Python runs only after the write has returned and its writer has had time to clean up.
_die_in_the_write = ctypes.CFUNCTYPE(None, ctypes.c_int)(die)


def weights(net: nn.Module) -> torch.Tensor:
    return nn.utils.parameters_to_vector(net.parameters()).detach()


def digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()[:16]


def before_steps(job: Job, action: Callable[[int, nn.Module, torch.Tensor], torch.Tensor | None]) -> list[nn.Module]:
    """Call `action` before each training forward pass, numbered from 1. The list will hold the script's network."""
    numbers, nets = itertools.count(1), []

    def attach(net: nn.Module) -> None:
        nets.append(net)
        net.register_forward_pre_hook(lambda net, args: action(next(numbers), net, args[0]) if net.training else None)

    job.on_model = attach
    return nets


def stuck_here() -> None:
    threading.Event().wait()


def trace(script: ModuleType, job: Job, note: Note, fault: str | None = None, at: int = 0) -> None:
    """Note the samples and weights of every step, and bring about `fault` as step `at` begins."""

    def step(number: int, net: nn.Module, x: torch.Tensor) -> torch.Tensor | None:
        if number == at:
            time.sleep(1)  # A save in the background gets to finish, as it would between real steps.
            if fault == "kill":
                die()
            if fault == "stuck" and os.environ["RANK"] == str(STUCK_RANK):
                stuck_here()
            if fault == "kill in save":
                ctypes.CDLL(None).signal(signal.SIGXFSZ, _die_in_the_write)
            if fault in ("kill in save", "full"):
                resource.setrlimit(resource.RLIMIT_FSIZE, (job.ballast * MIB // 2,) * 2)
        ids = (x[:, 0] * job.samples).round().int().tolist()
        note(
            "step", ids=ids, inputs=digest(x), weights=digest(weights(net)), finite=bool(weights(net).isfinite().all())
        )
        return x * torch.nan if number == at and fault == "nan" else None

    nets = before_steps(job, step)
    script.main(job)
    loss = cross_entropy(nets[0].eval()(job.valid.inputs), job.valid.targets)
    note("end", weights=digest(weights(nets[0])), valid_loss=loss.item())


def accumulation(script: ModuleType, job: Job, note: Note, pieces: int) -> None:
    """Compare the script's updates with plain SGD on each window of micro-batches as one batch."""
    seen: list[torch.Tensor] = []
    start: list[nn.Module] = []

    def step(number: int, net: nn.Module, x: torch.Tensor) -> None:
        if number == 1:
            start.append(copy.deepcopy(net))
        seen.append((x[:, 0] * job.samples).round().long())

    nets = before_steps(job, step)
    torch.manual_seed(0)
    script.accumulate(job, pieces)
    reference = start[0].eval()
    optimizer, path = job.optimizer(reference), [weights(reference)]
    for first in range(0, len(seen), pieces):
        x, y = job.train[torch.cat(seen[first : first + pieces])]
        optimizer.zero_grad()
        cross_entropy(reference(x), y).backward()
        optimizer.step()
        path.append(weights(reference))
    final = weights(nets[0])
    note(
        "accumulated",
        ids=torch.cat(seen).tolist(),
        last_update=(final - path[-2]).tolist(),
        expected=(path[-1] - path[-2]).tolist(),
    )


def step_time(script: ModuleType, job: Job, note: Note, warm_up: int) -> None:
    """From the end of the warm-up until evaluation begins, so work put off to the end of the pass counts."""
    numbers, started, hooks = itertools.count(), [], []
    # Whether glibc hands the gradients' memory back to the system at each step depends on the heap's history, and
    # changes the mid model's step by a quarter. Here it never does.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_TRIM_THRESHOLD, 1024 * MIB)
        mallopt(M_MMAP_THRESHOLD, 32 * MIB)

    def now() -> float:
        if job.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def step(*_: object) -> None:
        if next(numbers) == warm_up:
            hooks[0].remove()  # The timed steps run with no hook.
            job.valid.on_read = stop
            started.append(now())

    def stop() -> None:
        note("result", step=(now() - started[0]) / (job.samples // job.batch_size - warm_up))
        die()

    job.on_model = lambda net: hooks.append(net.register_forward_pre_hook(step))
    script.main(job)


def peak_memory() -> int:
    """Not ru_maxrss, which a process inherits from the one that started it."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024


def pause(script: ModuleType, job: Job, note: Note) -> None:
    """Time two saves: from the start of the step that saves to the start of the next, and until all is synced."""
    result: dict[str, float] = {}
    clock, before, synced = 0.0, 0, []
    fsync = os.fsync

    def counted(descriptor: int) -> None:
        synced.append(os.fstat(descriptor).st_size)
        fsync(descriptor)

    def files() -> dict[tuple[Path, int], int]:
        """Writers stage a file under a hidden name or outside the folder, or hold up the loop until it is whole."""
        found = {}
        for parent, folders, names in os.walk(job.folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            for path in (Path(parent, name) for name in names):
                try:
                    status = path.stat()
                except FileNotFoundError:
                    continue
                found[path, status.st_mtime_ns] = status.st_size
        return found

    old: dict[tuple[Path, int], int] = {}

    def step(number: int, *_: object) -> None:
        nonlocal clock, before, old
        before = before or peak_memory()  # At the first step, since a writer may get its memory ready ahead.
        if number % job.save_every == 0:
            old = files()
            clock = time.perf_counter()
        elif number % job.save_every == 1 and number > 1:
            which = "first" if number == job.save_every + 1 else "later"
            result[f"{which} pause"] = time.perf_counter() - clock
            while sum(size for key, size in files().items() if key not in old) < job.ballast * MIB:
                time.sleep(0.02)
            for (path, _), size in files().items():
                if size > MIB:
                    with path.open("rb") as file:
                        fsync(file.fileno())
            result[f"{which} safe"] = time.perf_counter() - clock
            if which == "later":
                note("result", **result, extra=peak_memory() - before, syncs=max(synced, default=0) > MIB)
                die()
            time.sleep(0.2)  # The writer gets to tidy up, as it would between real saves.

    os.fsync = counted
    before_steps(job, step)
    script.main(job)


def reach(script: ModuleType, job: Job, note: Note, at: int) -> None:
    """Train until step `at` begins, and be killed."""

    def step(number: int, net: nn.Module, x: torch.Tensor) -> None:
        if number == at:
            time.sleep(1)
            note("result", weights=digest(weights(net)))
            die()

    before_steps(job, step)
    script.main(job)


def first_step(script: ModuleType, job: Job, note: Note) -> None:
    """From the call of the script to its first forward pass, with the weights that show that it resumed."""

    def step(number: int, net: nn.Module, x: torch.Tensor) -> None:
        note("result", seconds=time.perf_counter() - start, weights=digest(weights(net)))
        die()

    before_steps(job, step)
    gc.collect()  # A fork's first collection copies every page that it visits, which a real start does not pay for.
    start = time.perf_counter()
    script.main(job)


def whole(script: ModuleType, job: Job, note: Note) -> None:
    """When the first step began, and the peak memory of the whole job."""
    began: list[float] = []
    before_steps(job, lambda *_: began.append(time.time()))
    script.main(job)
    note("result", began=began[0], memory=peak_memory())
