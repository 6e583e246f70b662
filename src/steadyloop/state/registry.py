"""The tracked objects of a run: what they are, and what a checkpoint takes from them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Dataset

from steadyloop.checkpoint.attributes import Attributes
from steadyloop.checkpoint.blocks import is_finite
from steadyloop.checkpoint.encoding import check_storable, copy_value
from steadyloop.checkpoint.inner import WITHIN, inner_objects, is_stepped, is_within
from steadyloop.checkpoint.modules import module_of, plain_parameters
from steadyloop.checkpoint.objects import (
    check_stateful,
    load_state,
    members_of,
    named_parameters,
    state_of,
)
from steadyloop.checkpoint.optimizers import parameters_of
from steadyloop.checkpoint.shards import local, tensor_places, tensors_by_path, to_pieces
from steadyloop.data.cycle import Cycle
from steadyloop.data.sampler_state import Stateful
from steadyloop.distributed.buckets import BucketOrders
from steadyloop.distributed.parallel import is_sharded
from steadyloop.errors import CheckpointError, ResumeError, UnstorableError, UsageError
from steadyloop.metrics.torch_metrics import empty_metrics, metric_states, restore_metrics
from steadyloop.optim.ema import EMA
from steadyloop.optim.stepper import Stepper
from steadyloop.randomness import GENERATORS, derive
from steadyloop.state.data_objects import PREFIX, stateful_data
from steadyloop.state.gradient_reads import GradientReads
from steadyloop.state.gradients import StepWatcher, capture_gradients, spent_parameters
from steadyloop.state.held_tensors import HeldTensors, slots_of
from steadyloop.state.module_extras import (
    module_extras,
    plain_buffers,
    shapes_of,
)
from steadyloop.state.optimizer_extras import (
    attribute_marks,
    changed_attributes,
    parameter_names,
)
from steadyloop.state.rank_states import states_to_save
from steadyloop.state.saved_state import is_small
from steadyloop.state.settings import Settings, settings_of

_METRICS = "@metrics"


class Carried:
    """Stands for an object that the script builds and tracks in each epoch, until it does so again."""

    state: Any = None

    def state_dict(self) -> Any:
        return self.state

    def load_state_dict(self, state: Any) -> None:
        self.state = state


class Registry:
    """Objects by name.

    States are stored by name. All else goes by member, so that a bundle's are treated as if tracked one by one.
    """

    def __init__(
        self, current_step: Callable[[], int], buckets: BucketOrders, warn: Callable[[str], None] = lambda _: None
    ) -> None:
        self.buckets, self.reads, self.warn = buckets, GradientReads(current_step, warn), warn
        self.holders: dict[str, str] = {}  # for each object that was found within another, the name of that one
        self.read_by_data: set[str] = set()  # A replayed epoch needs them, to build and measure its loader.
        self._watched: list[str] = []  # the gradients that are watched after the latest checkpoint
        self.at_first: dict[str, Any] = {}  # a module's shapes, or an optimizer's attributes, when it was tracked
        self.objects: dict[str, Any] = {}
        self.members: dict[str, Any] = {}
        self._current_step = current_step
        self._watchers: dict[str, StepWatcher] = {}
        self.held = HeldTensors(lambda: slots_of(self._optimizers(), self.parameters(self.members)))
        self.settings = Settings(self.members)
        self._epochs: dict[str, tuple[int, int] | None] = {}
        self.generators: dict[str, int] = {}  # a fingerprint of each one's state when it was tracked
        self._not_finite: dict[str, set[str]] = {}  # weights that were so from the start, such as masks
        self._inner_weights: dict[str, list[str]] = {}  # of each `attributes` view, in the latest `states`

    def track(self, name: str, value: Any, epoch: tuple[int, int] | None = None) -> None:
        """`epoch` is the stage and the epoch within which the script does this, if any."""
        if not name or "@" in name:
            raise UsageError(f"Cannot track an object as {name!r}. Choose a name that is not empty and has no '@'.")
        check_stateful(name, value)
        if isinstance(value, Attributes) and self.objects.get(name) is not value:
            value.note_set_up(name, self._named())
        state = to_pieces(state_of(value))
        if module_of(value) is not None:
            state = {key: item for key, item in state.items() if not is_lazy(item)}
        check_storable(state, name)
        members = members_of(name, value)
        former = members_of(name, self.objects[name]) if name in self.objects else {}
        if taken := [label for label in members if label in self.members and label not in former]:
            raise UsageError(f"Cannot track {name!r}: {taken[0]!r} already names an object. Choose another name.")
        is_again = self.objects.get(name) is value
        for inner, holder in list(self.holders.items()):
            is_named_now = inner != name and any(self.objects.get(inner) is x for x in members.values())
            if is_named_now or (holder == name and not is_again):
                self._drop(inner)
        for label, member in former.items():
            self._forget(label, keep_settings=members.get(label) is member)
        for label, member in members.items():
            self.members[label] = member
            if (module := module_of(member)) is not None:
                self.at_first.setdefault(label, shapes_of(module))
            if isinstance(member, Optimizer):
                with contextlib.suppress(AttributeError):  # A wrapper that skips Optimizer.__init__ takes no hooks.
                    self._watchers[label] = StepWatcher(member, self._current_step)
        self._epochs[name] = epoch
        self.generators.pop(name, None)
        if isinstance(value, GENERATORS):
            self.generators[name] = derive(repr(state.tolist() if isinstance(state, torch.Tensor) else state))
        self.objects[name] = value
        self._not_finite[name] = {key for key, weight in _weights(value).items() if not is_finite(local(weight))}
        self.find_inner(name)

    def find_inner(self, name: str, *, is_late: bool = False) -> None:
        """Track what an object holds now. If that `is_late`, training has built or replaced it."""
        if isinstance(value := self.objects[name], Attributes):
            found = value.inner(name)
        else:
            found = dict(x for item in members_of(name, value).items() for x in inner_objects(*item))
        for label in [label for label, holder in self.holders.items() if holder == name]:
            if label in self.holders and found.get(label) is not self.objects[label]:
                self._drop(label)
        for label, inner in found.items():
            if not any(inner is x for x in self.members.values()):
                with contextlib.suppress(UnstorableError):  # The holder may save what matters of it.
                    self.track(label, inner, self._epochs[name])
                    self.holders[label] = name
                    if is_late:
                        self.settings.ignore(label)
                        self.at_first[label] = {}

    def _named(self) -> dict[str, Any]:
        """The members that the script itself has tracked, with a module in place of a view of it."""
        named = ((label, x) for label, x in self.members.items() if label not in self.holders)
        return {label: x if (module := module_of(x)) is None else module for label, x in named}

    def _find_all_inner(self, *, is_late: bool) -> None:
        for name in list(self.objects):
            if name in self.objects:
                self.find_inner(name, is_late=is_late)

    def note_set_up(self) -> None:
        """Record how the newly tracked objects were set up. Not done by `track`: the script may not be done."""
        self.settings.note()
        for label, member in self.members.items():
            if label not in self.at_first and is_stepped(member):
                self.at_first[label] = attribute_marks(member)

    def adopt_data(self, variables: Iterable[tuple[str, Any]]) -> None:
        """Track the data objects with a state dict that these variables of the script lead to."""
        for path, value in stateful_data(variables):
            is_sampler = hasattr(type(value), "__iter__") and not isinstance(value, Dataset)
            is_tracked = any(x is value for x in self.members.values())
            is_adopted = any(type(x) is Stateful and x.owner is value for x in self.members.values())
            if not is_adopted and (is_sampler or not is_tracked):
                with contextlib.suppress(Exception):  # Nobody may have meant its state dict to be called, or saved.
                    self.track(PREFIX + path, Stateful(value, since_now=True))
                    self.read_by_data.add(PREFIX + path)

    def _drop(self, name: str) -> None:
        """Forget an object that was found within another, and those within it."""
        if self.holders.pop(name, None) is not None:
            for label in members_of(name, self.objects.pop(name)):
                self._forget(label, keep_settings=False)
            del self._epochs[name]
            for inner in [inner for inner, holder in self.holders.items() if holder == name]:
                self._drop(inner)

    def _forget(self, label: str, *, keep_settings: bool) -> None:
        del self.members[label]
        if label in self._watchers:
            self._watchers.pop(label).close()
        if not keep_settings:
            self.settings.forget(label)
            self.at_first.pop(label, None)

    def _optimizers(self) -> dict[str, Optimizer]:
        return {label: x for label, x in self.members.items() if isinstance(x, Optimizer)}

    def optimized(self) -> set[int]:
        """The ids of the tensors that the tracked optimizers train."""
        return set(map(id, self.parameters(self._optimizers()).values()))

    def modules(self) -> dict[str, torch.nn.Module]:
        return {name: module for name, value in self.objects.items() if (module := module_of(value)) is not None}

    def has_stepped_at(self, step: int) -> bool:
        return any(watcher.stepped_at == step for watcher in self._watchers.values())

    def piece_steppers(self) -> dict[str, Stepper]:
        return {label: x for label, x in self.members.items() if isinstance(x, Stepper) and x.pieces}

    def metric_states(self) -> dict[str, Any]:
        """What this rank's torchmetrics objects have accumulated, under a label for each module that has some."""
        return {name + _METRICS: states for name, x in self.modules().items() if (states := metric_states(x))}

    def note_stage_start(self, stage: int) -> None:
        for name, value in self.objects.items():
            if isinstance(value, Attributes):
                value.note_set_up(name, self._named())
        self._find_all_inner(is_late=False)
        self.note_set_up()
        self.buckets.catch_up(stage)
        self.held.begin_stage()

    def note_stage_end(self) -> None:
        self.settings.end_stage()
        self.held.end_stage()

    def states(self) -> dict[str, Any]:
        """What a checkpoint holds of each object. One that is in its holder's state is not saved again."""
        self._find_all_inner(is_late=True)
        states, within = states_to_save(self.objects), {}
        for name, holder in self.holders.items():
            is_own = isinstance(self.objects[name], Optimizer) and is_within(states[name], states[holder])
            if is_own or isinstance(self.objects[holder], Attributes):
                within[name] = WITHIN
        views = [name for name, x in self.objects.items() if isinstance(x, Attributes)]
        self._inner_weights = {name: self._weights_within(name, states[name]) for name in views}
        return states | within

    def _weights_within(self, holder: str, state: Any) -> list[str]:
        """The names of the blocks that hold the weights of its inner modules."""
        inner = [name for name in self.holders if self.holders[name] == holder]
        weights = (x for n in inner for key, x in _weights(self.objects[n]).items() if key not in self._not_finite[n])
        places = tensor_places(list(weights))
        tensors = tensors_by_path(state) if places else {}
        return [".".join(map(str, path)) for path, x in tensors.items() if tensor_places(x) & places]

    def watch_gradients(self) -> None:
        """Between two steps: see whether the next one reads what the last one has spent."""
        if not self.reads.needed:
            self.reads.watch(spent_parameters(self._watchers.values(), zeroed_too=False).values())

    def gradients(self, *, is_early: bool = False) -> dict[str, Any]:
        """`is_early` says that the next step is the first that could show whether the script reads spent ones."""
        self.reads.settle()
        self.reads.is_missed, spent = False, spent_parameters(self._watchers.values(), zeroed_too=True)
        left_out = {} if self.reads.needed or (is_early and not any(map(is_sharded, spent.values()))) else spent
        parameters = self.parameters(self.members)
        unzeroed = spent_parameters(self._watchers.values(), zeroed_too=False)
        self._watched = [key for key, x in parameters.items() if id(x) in unzeroed]
        gradients: dict[str, Any] = to_pieces(capture_gradients(parameters, left_out))
        self.reads.watch(unzeroed.values(), "save" if left_out else "step")
        return gradients

    def weight_keys(self) -> dict[str, list[str]]:
        """The entries of each state that must be finite. An empty key is the state itself."""
        return {
            name: [key for key in _weights(value) if key not in self._not_finite[name]]
            for name, value in self.objects.items()
        } | self._inner_weights

    def small_states(self) -> dict[str, Any]:
        """Copies of what the lines of an epoch commonly read, and what is cheap to keep for each of its segments."""
        states = {name: state_of(x) for name, x in self.members.items() if _is_small(x)}
        for name in [name for name in sorted(self.read_by_data) if name in self.members and name not in states]:
            if module_of(x := self.members[name]) is None and is_small(state := to_pieces(state_of(x))):
                states[name] = state
        states |= {name: settings_of(x) for name, x in self._optimizers().items()}
        return dict(copy_value(states | self.metric_states(), "tracked"))

    def restore_small_states(self, states: Mapping[str, Any], *, is_added: bool) -> None:
        """An added rank has read rank 0's, and takes only what its metrics need to be gathered."""
        for name, state in copy_value(states, "tracked").items():
            if is_added and not name.endswith(_METRICS):
                continue
            value = self.members.get(name.removesuffix(_METRICS))
            with contextlib.suppress(CheckpointError, ResumeError):  # The place reports what does not fit.
                if isinstance(value, Optimizer):
                    for group, saved in zip(value.param_groups, state["state"]["param_groups"], strict=False):
                        group.update(saved)
                elif value is not None and not name.endswith(_METRICS):
                    load_state(value, state)
                elif name.endswith(_METRICS) and (module := module_of(value)) is not None:
                    restore_metrics(module, state)
                    if is_added:
                        empty_metrics(module)

    def unowned_parameters(self) -> list[str]:
        """The optimizers that train a tensor which no tracked object would save."""
        optimizers = self._optimizers()
        if not all(map(_is_known, self.members.values())):
            return []  # An object of the user's own may hold it.
        owned = set(map(id, self.parameters(set(self.members) - set(optimizers)).values()))
        return [name for name in optimizers if not owned.issuperset(map(id, self.parameters([name]).values()))]

    def extras(self, epochs_done: Callable[[int], int]) -> dict[str, Any]:
        """What state dicts leave out. `epochs_done` counts the finished iterations of a stage."""
        if applied := [name for name, x in self.objects.items() if isinstance(x, EMA) and x.is_applied]:
            raise UsageError(
                f"A checkpoint is due inside `with {applied[0]}.applied():`, and would hold the averages in place of "
                "the trained weights. In that block use run.evaluate, run.predict or a plain loop, not the run's loops."
            )
        self.note_set_up()
        names = {id(x): key for key, x in reversed(named_parameters(self.objects).items())}
        return {
            "trained": {label: parameter_names(x, names) for label, x in self._optimizers().items()},
            "attributes": {
                label: found
                for label, x in self.members.items()
                if is_stepped(x) and (found := changed_attributes(x, self.at_first[label]))
            },
            "reads_gradients": self.reads.needed,
            "inner": list(self.holders),
            "spent": self._watched,
            "read_by_data": sorted(self.read_by_data),
            "optimizers": {name: type(x).__name__ for name, x in self._optimizers().items()},
            **self.settings.stored(),
            "modules": {name: module_extras(module, self.at_first[name]) for name, module in self.modules().items()},
            "generators": self.generators,
            "rebuilt": {name: at for name, at in self._epochs.items() if at and at[1] >= epochs_done(at[0]) - 1},
            "buckets": self.buckets.state_dict(),
            "in_place": self.held.kept(),
        }

    def parameters(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Every parameter of these objects once, under a key that is the same at the next start."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        for name in sorted(names):
            value = self.members[name]
            named: list[tuple[Any, torch.Tensor]] = []
            if (module := module_of(value)) is not None:
                named = list(plain_parameters(module))
            elif isinstance(value, Optimizer):
                named = list(enumerate(parameters_of(value)))
            elif isinstance(value, torch.Tensor) and value.is_leaf:
                named = [("", value)]
            for key, parameter in named:
                found.setdefault(id(parameter), (f"{name}/{key}", parameter))
        return dict(found.values())

    def close(self) -> None:
        self.reads.settle()
        while self._watchers:
            self._watchers.popitem()[1].close()


def _is_known(value: Any) -> bool:
    """Whether it is certain which parameters the object's state holds."""
    kinds = (Stateful, Optimizer, EMA, torch.Tensor, Stepper, torch.amp.GradScaler)
    return module_of(value) is not None or _is_small(value) or isinstance(value, kinds)


def _is_small(value: Any) -> bool:
    return isinstance(value, (*GENERATORS, LRScheduler, Cycle))


def _weights(value: Any) -> dict[str, torch.Tensor]:
    """The tensors that training changes, and that a NaN ruins for good."""
    if isinstance(value, torch.Tensor):
        return {"": value} if value.requires_grad else {}
    if (module := module_of(value)) is None:
        return {}
    weights: dict[str, torch.Tensor] = {key: x for key, x in plain_parameters(module) if x.requires_grad}
    weights |= {key: x for key, x in plain_buffers(module).items() if key.endswith(("running_mean", "running_var"))}
    return {key: weight for key, weight in weights.items() if not is_lazy(weight)}
