"""What going back costs: a replay, a fork, and thinned checkpoints. Usage: python benchmarks/visiting.py"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from measure import interleaved, report
from torch import nn

import steadyloop as sl

CHECKPOINT, STEPS = 2000, 1999


def train(folder: str, steps: int) -> None:
    """Prints how long the steps after the checkpoint took."""
    torch.set_num_threads(1)
    data = torch.Generator().manual_seed(0)
    loader = sl.Loader((torch.randn(4096, 128, generator=data), torch.arange(4096) % 10), 64, shuffle=True)
    with sl.Run(folder, keep_every=CHECKPOINT, progress=False, device="cpu") as run:
        model = nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10))
        optimizer, began = torch.optim.AdamW(model.parameters()), 0.0
        run.track(model=model, opt=optimizer)
        for x, y in run.batches(loader, steps=steps):
            began = time.perf_counter() if run.step == CHECKPOINT else began
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            run.log(loss=loss)
        print(time.perf_counter() - began)


def launch(*words: object) -> tuple[float, str]:
    began = time.perf_counter()
    output = subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True, text=True).stdout
    return time.perf_counter() - began, output


def reaching(root: Path) -> None:
    """A start-up is the script's time up to its first step, which a run of one step takes with its exit."""
    last, runs = CHECKPOINT + STEPS, iter(range(10**6))
    launch(__file__, root / "run", last + 10)
    variants = {
        "replay": lambda: launch("-m", "steadyloop", "replay", root / "run", "--step", last, "--yes")[0],
        "start-up": lambda: launch(__file__, root / str(next(runs)), 1)[0],
        "training": lambda: float(launch(__file__, root / str(next(runs)), last)[1]),
    }
    found = interleaved(variants, 5)
    beyond = [replay - start for replay, start in zip(found["replay"], found["start-up"], strict=True)]
    report(f"a replay of {STEPS} steps less one start-up, against training them", beyond, found["training"], 1.2, "s")


def forking(root: Path) -> None:
    with sl.Run(root / "large", progress=False, device="cpu") as run:
        run.track(model=nn.ParameterList(torch.randn(1024, 1024) for _ in range(256)))
        for _ in run.steps(1):
            pass
    began = time.perf_counter()
    sl.fork(root / "large", root / "fork", 1)
    seconds, files = time.perf_counter() - began, [x.stat() for x in (root / "fork").rglob("*") if x.is_file()]
    own, shared = (sum(x.st_size for x in files if (x.st_nlink > 1) == linked) for linked in (False, True))
    print(f"a fork shares {shared / 2**30:.2f} GiB and writes {own:,} bytes, in {seconds:.1f} s with the checksums")


def thinning(root: Path) -> None:
    """With `watched`, each save also has best weights of its own."""
    for watched in (None, "loss"):
        most, folder = 0, root / f"thinned-{watched}"
        with sl.Run(folder, save_every=1, keep="thinned", minimize=watched, progress=False, device="cpu") as run:
            run.track(weight=torch.zeros(1))
            for step in run.steps(10_000):
                run.log(loss=-step)
                most = max(most, len(list(folder.glob("checkpoints/0*"))))
        count = len(sl.read_run(folder).checkpoints)
        print(f"after 10,000 saves with minimize={watched!r}: {count} checkpoints, {most} at most; target under 40")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(sys.argv[1], int(sys.argv[2]))
    else:
        for benchmark in (reaching, forking, thinning):
            with tempfile.TemporaryDirectory() as name:
                benchmark(Path(name))
