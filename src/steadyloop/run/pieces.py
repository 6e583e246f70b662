"""What a run does for a tracked `Stepper(pieces=)`, so that nothing in a step depends on the process count."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from steadyloop import randomness
from steadyloop.checkpoint.attributes import Attributes
from steadyloop.checkpoint.fingerprints import Taken
from steadyloop.checks.conditions import left_out_by_pieces
from steadyloop.data.counting import AUTO, count_of
from steadyloop.data.cycle import Cycle, deal_in, deals_of
from steadyloop.data.generators import Generators
from steadyloop.data.pieces import Deal, cut
from steadyloop.distributed.group import Group
from steadyloop.distributed.wrappers import plain_modules
from steadyloop.errors import UsageError
from steadyloop.optim.piecewise import Cut, Seed, Setting, require_piecewise
from steadyloop.optim.stepper import Stepper, place
from steadyloop.run.cursor import Cursor
from steadyloop.run.seeds import Seeds
from steadyloop.run.topology import Topology
from steadyloop.state.registry import Registry
from steadyloop.trackers.messages import Messages

_DREW = (
    "The script has drawn random numbers between getting a batch and passing it to the stepper. Each rank draws its "
    "own, so the weights will depend on the process count. Move the draws into the loss function or the collator."
)


class Pieces:
    """The owner of how many pieces a batch has, and of the batches that were handed out in pieces."""

    def __init__(
        self, topology: Topology, group: Group, seeds: Seeds, cursor: Cursor, tracked: Registry, messages: Messages
    ) -> None:
        self.count: int | None = None
        self.deal: Deal | None = None  # of the running loop
        self.topology, self.group, self.seeds, self.cursor = topology, group, seeds, cursor
        self.tracked, self.messages = tracked, messages
        self.generators = Generators()
        self._threads: int | None = None  # as they were

    def adopt(self) -> None:
        """Call it when the tracked objects may have changed."""
        steppers = self.tracked.piece_steppers()
        counts = sorted({stepper.pieces or 0 for stepper in steppers.values()})
        if len(counts) > 1:
            raise UsageError(f"The tracked steppers have pieces={counts}, and a batch is cut one way. Make them equal.")
        self.count = counts[0] if counts else None
        for cycle in self._cycles():
            deal_in(cycle, self.count)
        if self.count is not None:
            self._require_possible(self.count)
            self._fix_threads()
            self.generators = Generators(dict(self._own_generators()))
            for name, stepper in steppers.items():
                place(stepper, _InRun(self, name))

    def _require_possible(self, count: int) -> None:
        if self.topology.processes > count:
            raise UsageError(
                f"This job has {self.topology.processes} processes, and the stepper only {count} pieces to give them. "
                f"Start at most {count}, or begin a new run with more pieces."
            )
        if self.topology.stride > 1 or not self.seeds.reseeds:
            name = "reseed=False" if self.topology.stride == 1 else "tensor_parallel"
            raise UsageError(f"Under {name}, results depend on the process count. Leave out that or pieces.")
        for module in self.tracked.modules().values():
            require_piecewise(module)

    def _fix_threads(self) -> None:
        """torchrun gives one thread to each of several processes, and all cores to a single one."""
        given = os.environ.get("OMP_NUM_THREADS", "").strip()
        if (wanted := max(1, int(given)) if given.isdecimal() else 1) != torch.get_num_threads():
            self.messages.say_once(
                f"With pieces, torch uses {wanted} CPU thread{'s' * (wanted > 1)} instead of {torch.get_num_threads()}"
                ", since sums depend on that too. For another count, give every start the same OMP_NUM_THREADS."
            )
            self._threads = self._threads or torch.get_num_threads()
            torch.set_num_threads(wanted)

    def _own_generators(self) -> Iterator[tuple[str, Any]]:
        for name, member in self.tracked.members.items():
            if isinstance(member, (Attributes, *randomness.GENERATORS)):
                yield name, member.value if isinstance(member, Attributes) else member
        for name, module in self.tracked.modules().items():
            for path, layer in plain_modules(module, name):
                yield from ((f"{path}.{k}", x) for k, x in vars(layer).items() if isinstance(x, randomness.GENERATORS))

    def begin_stage(self, variables: Iterable[tuple[str, Any]]) -> None:
        """An outermost loop opens. Say now what will not be equal."""
        self.adopt()
        for name, value in variables:
            if type(value) is Stepper and value.pieces and value not in self.tracked.piece_steppers().values():
                raise UsageError(f"The run must know of the pieces of `{name}`. Add run.track({name}={name}).")
        for text in left_out_by_pieces(self.tracked) if self.count else ():
            self.messages.say_once(f"Despite pieces={self.count}, {text}.")

    def _cycles(self) -> list[Cycle]:
        return [x for x in self.tracked.members.values() if isinstance(x, Cycle)]

    def deals(self) -> list[Deal]:
        return [*filter(None, [self.deal]), *(deal for cycle in self._cycles() for deal in deals_of(cycle))]

    @property
    def draw_alike(self) -> bool:
        """Whether all ranks have the same generators now. A batch that a script draws is then the global batch."""
        loop = self.cursor.inner or self.cursor.outer
        return self.count is not None and not (
            loop and loop.kind != "epochs" and (loop.kind == "batches" or self._cycles())
        )

    @property
    def drawing_rank(self) -> int:
        """What seeds the generators within a loop."""
        return 0 if self.draw_alike else self.topology.share

    def close(self) -> None:
        for stepper in self.tracked.piece_steppers().values():
            place(stepper, Setting())
        if self._threads is not None:
            torch.set_num_threads(self._threads)


class _InRun(Setting):
    def __init__(self, pieces: Pieces, name: str) -> None:
        self.rank, self.processes = pieces.topology.rank, pieces.topology.processes
        self._run, self._name, self._whole_batches = pieces, name, 0

    def modules(self) -> list[nn.Module]:
        found = self._run.tracked.modules().values()
        return [x for x in found if x.training or any(parameter.requires_grad for parameter in x.parameters())]

    @contextlib.contextmanager
    def keyed(self, call: int) -> Iterator[Seed]:
        run = self._run
        if not run.draw_alike and (deals := run.deals()) and deals[0].draws != randomness.mark():
            run.messages.warn_once(_DREW)

        def seed(part: int | str) -> None:
            run.generators.seed(key := run.seeds.piece(self._name, run.cursor.step, call, part))
            randomness.seed_accelerator(key)

        with run.generators.borrowed():
            yield seed

    def cut(self, batch: Any, pieces: int, dims: Any) -> Cut:
        run = self._run
        if (deals := run.deals()) or not run.draw_alike:
            if (found := cut(batch, deals, dims if batch is not None else AUTO)) is not None:
                return Cut(found, -(-deals[0].total // pieces))
        elif self.processes > 1 and count_of(batch, dims if batch is not None else AUTO) is not None:
            self._whole_batches += 1
            if self._whole_batches.bit_count() == 1:
                self._require_alike(batch)
        return super().cut(batch, pieces, dims)

    def _require_alike(self, batch: Any) -> None:
        found = self._run.group.exchange(Taken("", batch, ordered=True).read(), "the batch of a stepper with pieces")
        if any(other != found[0] for other in found):
            raise UsageError(
                "With pieces, a batch that the script makes by itself is the global batch, and each rank takes its "
                "pieces from that. But the ranks have different ones. Draw it alike on all ranks, without the rank in "
                "a seed or a sampler, or take it from run.batches."
            )
