"""Fit a state dict from elsewhere to a module: without other tools' prefixes, and if asked only in part."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from steadyloop.checkpoint.modules import Trainable, check_state_dict, compare, module_state, renamed, require_fit
from steadyloop.errors import CheckpointError


def fitted_state(name: str, value: Any, module: nn.Module, state: Any, strict: bool) -> Any:
    """The state to load into a module, under the module's own names."""
    check_state_dict(state)
    state = under_names(state, module_state(module))
    if strict:
        require_fit(module, state, value.frozen() if isinstance(value, Trainable) else ())
        return state
    mismatch = compare(module, state)
    left_out = {*mismatch.unexpected, *mismatch.reshaped}
    if len(left_out) == len(state):
        raise CheckpointError(f"none of it fits the model ({mismatch})")
    if mismatch:
        warnings.warn(f"Loaded only a part of {name!r} ({mismatch}).", stacklevel=3)
    return {key: item for key, item in state.items() if key not in left_out}


def under_names(state: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """The state without those prefixes of DDP and torch.compile whose removal gives it more of `names`."""
    # Other tools save wrappers' prefixes. Only a better match tells DDP's `module.` from a real child.
    candidates = [state, *(_without_prefixes(state, depth) for depth in range(3))]
    return max(candidates, key=lambda candidate: sum(name in candidate for name in names))


def _without_prefixes(state: Mapping[str, Any], depth: int) -> dict[str, Any]:
    def strip(key: str) -> str:
        parts = [part for part in key.split(".") if part != "_orig_mod"]
        return ".".join(parts[depth:] if parts[:depth] == ["module"] * depth else parts)

    return renamed(state, strip)
