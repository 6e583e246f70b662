"""Give the tracked objects the state that a checkpoint has for them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from steadyloop.checkpoint.attributes import Attributes
from steadyloop.checkpoint.encoding import copy_value
from steadyloop.checkpoint.inner import WITHIN, is_stepped
from steadyloop.checkpoint.modules import module_of
from steadyloop.checkpoint.objects import layout_of, load_state, member_states, members_of, named_parameters, state_of
from steadyloop.checkpoint.optimizers import keeping_groups, restore_order
from steadyloop.data.sampler_state import Stateful
from steadyloop.data.samplers import splits_by_rank
from steadyloop.distributed.group import Group
from steadyloop.errors import CheckpointError, DamagedCheckpointError, ResumeError
from steadyloop.folder.checkpoints import SavedCheckpoint
from steadyloop.optim.ema import EMA
from steadyloop.state.data_objects import PREFIX
from steadyloop.state.gradients import restore_gradients
from steadyloop.state.module_extras import restore_buffers, restore_flags, restore_shapes
from steadyloop.state.movable import is_dropped, is_trained, require_movable
from steadyloop.state.optimizer_extras import restore_attributes
from steadyloop.state.registry import Carried, Registry
from steadyloop.state.settings import Changes

_REMEDY = "Restore the script as it was, use another folder, or pass fresh=True to move this run aside."


class Restore:
    """One loading of a checkpoint. `changed` has the old and the new value of each changed setting of the config."""

    def __init__(
        self,
        tracked: Registry,
        saved: SavedCheckpoint,
        extras: Mapping[str, Any],
        group: Group,
        changed: Sequence[tuple[Any, Any]],
    ) -> None:
        self._tracked, self._saved, self._extras, self._group = tracked, saved, extras, group
        self._is_same_count = group.world_size == saved.meta["world_size"]
        self._merge = tracked.settings.merge(extras, changed)
        self._left: dict[int, Any] = {}  # the states that a holder has left to its inner objects, by their ids

    def run(self) -> Changes:
        """Load each saved state, and return the settings that the script now gives differently."""
        tracked, extras = self._tracked, self._extras
        require_movable(self._saved.meta, self._group.world_size)
        for name, epoch in extras["rebuilt"].items():
            if name not in tracked.objects and not self._was_found(name):
                tracked.track(name, Carried(), epoch)
        self._check_names()
        tracked.note_set_up()
        tracked.reads.settle()
        members: dict[str, Any] = {}
        with tracked.held.refilling(extras.get("in_place", ())):
            with keeping_groups(tracked.members.values()):
                for name in filter(self._is_present, self._saved.meta["objects"]):
                    with _refusing(f"the saved {name!r}"):
                        self._load(name, tracked.objects[name])
                    members |= members_of(name, tracked.objects[name])
                    tracked.find_inner(name, is_late=True)  # Its loader may have built them anew.
            members = {label: x for label, x in members.items() if tracked.members.get(label) is x}
            with _refusing("the saved schedule"):
                changes = self._merge.finish(members, tracked.holders)
            spent = restore_gradients(parameters := tracked.parameters(members), self._saved, self._group)
        tracked.reads.needed = tracked.reads.needed or extras.get("reads_gradients", False)
        watched = (parameters[key] for key in extras.get("spent", spent) if key in parameters)
        tracked.reads.watch(watched, "resume" if spent else "step", may_be_zeroed="spent" not in extras)
        tracked.read_by_data.update(extras.get("read_by_data", ()))
        return changes

    def _was_found(self, name: str) -> bool:
        """By the run, and not named by the script. The absence of such an object is no reason to refuse."""
        return name.startswith(PREFIX) or name in self._extras.get("inner", ())

    def _check_names(self) -> None:
        objects, members = self._tracked.objects, self._tracked.members
        if untracked := [x for x in self._saved.meta["objects"] if x not in objects and not self._was_found(x)]:
            raise ResumeError(
                f"Cannot resume: the checkpoint holds {untracked}, and the script tracks only {list(objects)} "
                f"by then. Pass them to run.track before the loop. {_REMEDY}"
            )
        for name, kind in self._extras["optimizers"].items():
            # A member that is gone shows when its bundle's state is divided.
            now = type(members[name]).__name__ if name in members and not self._was_found(name) else kind
            if now not in (kind, Carried.__name__):
                raise ResumeError(f"Cannot resume: {name!r} was saved from {kind}, and is now {now}. {_REMEDY}")

    def _is_present(self, name: str) -> bool:
        if not self._was_found(name):
            return True
        now = type(value := self._tracked.objects.get(name)).__name__
        if value is not None and self._extras["optimizers"].get(name, now) == now:
            return True
        if name not in self._extras["rebuilt"]:
            self._tracked.warn(
                f"The checkpoint holds the state of {name!r}, but the script has no such object by now, so the resume "
                "is not exact. If it is built during training, build it before the loop. If its variable was renamed, "
                "rename it back."
            )
        return False

    def _load(self, name: str, value: Any) -> None:
        tracked, saved, extras = self._tracked, self._saved, self._extras
        is_added = self._group.rank >= saved.meta["world_size"]
        if is_added and tracked.generators.get(name) != extras["generators"].get(name):
            return  # The script seeds this generator by rank, so a copy of rank 0's would be wrong.
        if not self._is_same_count and type(value) is Stateful and splits_by_rank(value.owner):
            tracked.warn(f"{name!r} divides the data among another number of ranks now, so it starts fresh.")
            return
        if not self._is_same_count and is_dropped(value, saved, name):
            tracked.warn(
                f"Each rank had its own state of {name!r}. With another number of ranks, an added one starts from rank "
                "0's, and that of one which is gone is lost."
            )
        for label, member in members_of(name, value).items():
            if isinstance(member, Optimizer) and label in extras.get("trained", ()):
                restore_order(member, extras["trained"][label], named_parameters(tracked.objects))
        # Modules, averages and tensors copy what they load to their device, and need no second copy there.
        moves = module_of(value) is not None or isinstance(value, (torch.Tensor, EMA))
        rank = self._group.rank if self._is_same_count or not is_trained(value) else 0
        state = saved.read(name, rank, layout_of(value), devices=not moves, whole=not self._is_same_count)
        if name in tracked.holders and isinstance(state, str) and state == WITHIN:
            holder = tracked.objects[tracked.holders[name]]
            if isinstance(holder, Optimizer) and holder.param_groups is value.param_groups:
                return  # It has the new settings too, and a rate would be scaled twice.
            # Its holder has loaded it, or has left it. New settings are still to be applied.
            state = self._left[id(value)] if id(value) in self._left else state_of(value)
        for label, part in member_states(name, value, state).items():
            self._load_member(label, tracked.members[label], self._merge.state(label, part))

    def _load_member(self, label: str, member: Any, state: Any) -> None:
        if (module := module_of(member)) is not None and (found := self._extras["modules"].get(label)) is not None:
            restore_flags(module, found)
            restore_shapes(module, found.get("grown", {}), self._tracked.at_first[label], state)
            load_state(member, state)
            restore_buffers(module, found["buffers"])
            return
        if isinstance(member, Attributes):  # What has a name of its own is loaded under that, and only once.
            objects = self._tracked.objects
            named = {id(objects[name]) for name in self._saved.meta["objects"] if name in objects}
            self._left |= member.load_except(state, named)
            return
        load_state(member, state)
        if is_stepped(member):
            restore_attributes(member, copy_value(self._extras.get("attributes", {}).get(label, {}), label))


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except DamagedCheckpointError:
        raise
    except CheckpointError as error:
        raise ResumeError(f"Cannot resume with {what}: {error}. {_REMEDY}") from error
