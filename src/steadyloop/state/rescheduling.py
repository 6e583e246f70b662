"""Bring a schedule whose settings have changed to the step at which the checkpoint was taken."""

from __future__ import annotations

import warnings
from collections.abc import Container, Mapping
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from steadyloop.checkpoint.encoding import copy_value
from steadyloop.checkpoint.objects import load_state, state_of

# The count comes from a file, and a script may set it to anything, as by `scheduler.step(tokens)`.
MAX_RERUN_STEPS = 10_000_000


def rerun_schedules(
    objects: Mapping[str, Any],
    settings: Mapping[str, Any],
    changed: set[str],
    positions: Mapping[str, int],
    inner: Container[str],
) -> list[str]:
    """Step the changed schedules from their new beginning to where they were, and tell the rates that follow.

    Most of torch's schedulers compute each rate from the one before, so a new setting alone is not enough:
    a cosine schedule that has reached zero would stay there however far `T_max` grows.
    `positions` are those of schedulers that could not load their state. An `inner` one may be stepped by its holder.
    """
    results = []
    schedulers = {name: value for name, value in objects.items() if isinstance(value, LRScheduler)}
    for optimizer in {id(value.optimizer): value.optimizer for value in schedulers.values()}.values():
        # One name for each, since a scheduler may be tracked both alone and in a bundle.
        names = {id(value): name for name, value in schedulers.items() if value.optimizer is optimizer}
        own = {name: schedulers[name] for name in names.values()}
        touched = any(name in own or objects.get(name) is optimizer for name in changed)
        # A change to what a LambdaLR's function closes over shows in no state.
        touched = touched or any(_has_lambda(value.state_dict()) for value in own.values())
        # A plateau schedule depends on past metrics, so it keeps its rescaled rate.
        if not touched or any(isinstance(value, ReduceLROnPlateau) for value in own.values()):
            continue
        before = [float(group["lr"]) for group in optimizer.param_groups]
        goals = {name: positions.get(name, position(state_of(own[name]))) for name in own}
        counts = {name: goals[name] - position(settings[name]["state"]) for name in own}
        if (most := max(counts.values())) > MAX_RERUN_STEPS:
            results.append(
                f"{', '.join(own)}: not stepped anew, since the count is past {MAX_RERUN_STEPS:,}. "
                "The rate keeps its share of the base rate."
            )
            continue
        for name, scheduler in own.items():
            load_state(scheduler, copy_value(settings[name]["state"], name))
            for group, rate in zip(optimizer.param_groups, settings[name]["rates"], strict=False):
                group["lr"] = copy_value(rate, name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about stepping a scheduler before its optimizer
            for index in range(most):
                for name, scheduler in own.items():
                    if index < counts[name] and name not in inner:
                        scheduler.step()
            for name in [name for name in own if name in inner]:
                for _ in range(goals[name] - position(state_of(own[name]))):
                    own[name].step()
        if (after := [float(group["lr"]) for group in optimizer.param_groups]) != before:
            results.append(f"{', '.join(own)}: the rate at this step is now {', '.join(f'{x:.6g}' for x in after)}")
    return results


def _has_lambda(state: Mapping[str, Any]) -> bool:
    return "lr_lambdas" in state or any(map(_has_lambda, state.get("_schedulers", ())))


def position(state: Mapping[str, Any]) -> int:
    """How often a scheduler has stepped. ChainedScheduler keeps that only in its parts."""
    return int(state["last_epoch"]) if "last_epoch" in state else position(state["_schedulers"][0])
