"""Every key that a run derives from its seed.

The words and the order of the numbers are part of the format: changing one changes the results of released runs.
"""

from __future__ import annotations

from dataclasses import dataclass

from steadyloop.randomness import derive, seed_all
from steadyloop.run.cursor import LoopPath


@dataclass(frozen=True)
class Seeds:
    seed: int
    reseeds: bool = True  # Otherwise the global generators are the script's to seed.

    def apply(self, key: int) -> None:
        if self.reseeds:
            seed_all(key)

    def epoch(self, loop: LoopPath, epoch: int) -> int:
        """For the global generators at the top of an epoch. Equal on all ranks."""
        return derive(self.seed, "epoch", *loop, epoch)

    def loop(self, loop: LoopPath, rank: int) -> int:
        """For the global generators within `batches` or `steps`. Each rank draws differently."""
        return derive(self.seed, "loop", *loop, rank)

    def after_loop(self, loop: LoopPath) -> int:
        return derive(self.seed, "exit", *loop)

    def skipped(self, step: int, rank: int) -> int:
        """For the global generators after a step in `skip_steps`."""
        return derive(self.seed, "skipped", step, rank)

    def piece(self, stepper: str, step: int, call: int, part: int | str) -> int:
        """For one piece of a batch, or for the "update", in the call of a stepper with that number."""
        return derive(self.seed, "piece", stepper, step, call, part)

    def data(self, loop: LoopPath) -> int:
        """For the order and the augmentation of a loop's batches."""
        return derive(self.seed, "data", *loop)

    def cycle(self, name: str) -> int:
        return derive(self.seed, "cycle", name)

    def evaluation(self, call: str, segment: LoopPath, step: int, repeat: int) -> int:
        """`call` is text such as `run.evaluate('val')`, and `repeat` counts the same call at the same position."""
        return derive(self.seed, call, *segment, step, repeat)

    def added_rank(self, step: int, rank: int) -> int:
        """For a rank that the checkpoint has no generators for, after a resume on more processes."""
        return derive(self.seed, "added", step, rank)
