"""How `steadyloop table` compares with `ls`, and grows with the number of runs. Times are CPU seconds."""

from __future__ import annotations

import json
import shutil
import tempfile
from pathlib import Path

import torch
from commands import LINEAR, compare

import steadyloop as sl

SEEDS, STEPS = 5, 1000


def train(folder: Path, seed: int) -> Path:
    with sl.Run(folder, {"lr": 0.001}, seed=seed, maximize="val/acc", progress=False) as run:
        run.track(model=torch.nn.Linear(8, 8))
        for step in run.steps(STEPS):
            run.log(loss=torch.rand(()), lr=0.001)
            if (step + 1) % 100 == 0:
                run.log({"val/acc": torch.rand(())})
        run.log({"test/acc": torch.rand(())})
    return folder


def lay_out(templates: list[Path], root: Path, count: int) -> Path:
    """Copies with an id each, and with a learning rate for each set of seeds."""
    for index in range(count):
        path = Path(shutil.copytree(templates[index % SEEDS], root / str(index))) / "run.json"
        own = {"id": f"{index:032x}", "folder": str(path.parent), "config": {"lr": 1 + index // SEEDS}}
        path.write_text(json.dumps(json.loads(path.read_text()) | own, indent=2))
    return root


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        templates = [train(Path(name, f"seed-{seed}"), seed) for seed in range(SEEDS)]
        few, many = (lay_out(templates, Path(name, f"{count}-runs"), count) for count in (100, 1000))
        for at in ("last", "best"):
            flags = ["--metric", "val/acc", "--metric", "test/acc", "--at", at, "--baseline", "lr=1"]
            table = ["table", many, *flags]
            compare(f"table --at {at} against ls, 1,000 runs", table, ["ls", many], 1.5, rounds=5)
            compare(f"table --at {at}, 1,000 against 100 runs", table, ["table", few, *flags], LINEAR, rounds=5)
