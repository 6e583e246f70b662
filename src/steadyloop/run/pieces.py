"""What a run does for a tracked `Stepper(pieces=)`, so that nothing in a step depends on the process count."""

from __future__ import annotations

import contextlib
import os
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from steadyloop import randomness
from steadyloop.checkpoint.attributes import Attributes
from steadyloop.checkpoint.fingerprints import Taken
from steadyloop.checks.conditions import left_out_by_pieces
from steadyloop.data.batches import is_column, map_leaves
from steadyloop.data.counting import AUTO, count_of
from steadyloop.data.cycle import Cycle, deal_in, deals_of
from steadyloop.data.generators import Generators
from steadyloop.data.pieces import Deal, cut
from steadyloop.distributed.group import Group
from steadyloop.distributed.wrappers import plain_modules
from steadyloop.errors import UsageError
from steadyloop.optim.piecewise import Cut, Seed, Setting, open_runs, require_piecewise
from steadyloop.optim.stepper import place
from steadyloop.run.cursor import Cursor
from steadyloop.run.seeds import Seeds
from steadyloop.run.topology import Topology
from steadyloop.state.registry import Registry
from steadyloop.trackers.messages import Messages

_DREW = (
    "The script has drawn random numbers in a step, before calling the stepper. Each rank draws its "
    "own, so the weights will depend on the process count. Move the draws into the loss function or the collator."
)
_BY_HAND = (
    "An optimizer has stepped without the stepper that has pieces. Such a step depends on the process count, and in "
    "run.steps all ranks draw the same batch for it. Use the stepper there too, or track it only after that loop."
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
        self._draws: bytes | None = None  # the generators' states as this step began
        self._begun_at: int | None = None  # the latest step
        self._called_at: int | None = None  # the latest with a call of a stepper
        open_runs.add(self)

    def adopt(self) -> None:
        """Call it when the tracked objects may have changed."""
        steppers = self.tracked.piece_steppers()
        counts = sorted({stepper.pieces or 0 for stepper in steppers.values()})
        if len(counts) > 1:
            raise UsageError(f"The tracked steppers have pieces={counts}, and a batch is cut one way. Make them equal.")
        self.count = counts[0] if counts else None
        for cycle in self.cycles():
            deal_in(cycle, self.count)
        self.generators = Generators(dict(self._own_generators()) if self.count else {})
        if self.count is not None:
            self._require_possible(self.count)
            self._fix_threads()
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
                " from here on, since sums depend on that too. To cover the script's set-up as well, or for another "
                "count, give every start the same OMP_NUM_THREADS."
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

    def begin_stage(self) -> None:
        """An outermost loop opens. Say now what will not be equal."""
        self.adopt()
        for text in left_out_by_pieces(self.tracked) if self.count else ():
            self.messages.say_once(f"Despite pieces={self.count}, {text}.")

    def cycles(self) -> list[Cycle]:
        return [x for x in self.tracked.members.values() if isinstance(x, Cycle)]

    def deals(self) -> list[Deal]:
        """The loop's own, and then the newest."""
        drawn = sorted((deal for cycle in self.cycles() for deal in deals_of(cycle)), key=lambda deal: -deal.serial)
        return [*filter(None, [self.deal]), *drawn]

    def begin_step(self) -> None:
        if self.count is not None:
            last, self._begun_at = self._begun_at, self.cursor.step
            if last is not None and last != self._called_at and self.tracked.has_stepped_at(last):
                self.messages.warn_once(_BY_HAND)
            self._draws = None if self.draw_alike else self._states()

    def begin_call(self) -> None:
        self._called_at = self.cursor.step
        if self._draws is not None and self.cursor.in_steps and self._draws != self._states():
            self.messages.warn_once(_DREW)

    def _states(self) -> bytes:
        states = [randomness.get_state(), self.generators.stored_state()]
        return pickle.dumps(map_leaves(states, lambda x: x.numpy() if torch.is_tensor(x) else x, is_column))

    @property
    def draw_alike(self) -> bool:
        """Whether all ranks have the same generators now. A batch that a script draws is then the global batch."""
        loop = self.cursor.inner or self.cursor.outer
        has_shares = loop is not None and (loop.kind == "batches" or (loop.kind == "steps" and bool(self.cycles())))
        return self.count is not None and not has_shares

    @property
    def drawing_rank(self) -> int:
        """What seeds the generators within a loop."""
        return 0 if self.draw_alike else self.topology.share

    def close(self) -> None:
        open_runs.discard(self)
        for stepper in self.tracked.piece_steppers().values():
            place(stepper, Setting())
        if self._threads is not None:
            torch.set_num_threads(self._threads)


class _InRun(Setting):
    def __init__(self, pieces: Pieces, name: str) -> None:
        self.rank, self.processes = pieces.topology.rank, pieces.topology.processes
        self._run, self._name, self._whole_batches = pieces, name, 0

    def modules(self) -> list[nn.Module]:
        return list(self._run.tracked.modules().values())

    @contextlib.contextmanager
    def keyed(self, call: int) -> Iterator[Seed]:
        run = self._run
        run.begin_call()
        positions = [cycle.position for cycle in run.cycles()]

        def seed(part: int | str) -> None:
            run.generators.seed(key := run.seeds.piece(self._name, run.cursor.step, call, part))
            randomness.seed_accelerator(key)

        with run.generators.forked():
            yield seed
        if positions != [cycle.position for cycle in run.cycles()]:
            raise UsageError(
                "The loss function has taken a batch from a cycle, which each rank would do once for each of its "
                "pieces. Take it in the loop, and pass it on: stepper(loss_fn, (batch, next(cycle)))."
            )

    def cut(self, batch: Any, pieces: int, dims: Any) -> Cut:
        run = self._run
        if (deals := run.deals()) or not run.draw_alike:
            if (found := cut(batch, deals, dims if batch is not None else AUTO)) is not None:
                # Not by the batches that a cycle has given, of which a resume knows nothing.
                total = run.deal.total if run.deal else run.cycles()[0].loader.batch_size or 1
                return Cut(found, -(-total // pieces))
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
