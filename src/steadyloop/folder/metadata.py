"""What a run keeps in a checkpoint besides its objects: one definition, for the type checker and for reading files.

The names are part of the format. A field that a released checkpoint lacks must be optional.
"""

import json
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

from steadyloop.checkpoint.schema import Each, Maybe, check, check_json, is_count, is_number, schema_of
from steadyloop.errors import UnstorableError


def _is_float_text(value: Any) -> bool:
    """JSON has no NaN or infinity, so a number that may be one is kept as text."""
    try:
        return type(value) is str and float(value) is not None
    except ValueError:
        return False


def _is_hashable(value: Any) -> bool:
    try:
        return hash(value) is not None
    except TypeError:
        return False


def _is_bound(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 1000  # A script may say sys.maxsize, or 10**100, for "no end".


def _is_tensor(value: Any) -> bool:
    import torch  # Listing checkpoints needs no torch.

    return isinstance(value, torch.Tensor)


def _is_integers(value: Any) -> bool:
    return type(value).__name__ == "ndarray" and value.ndim == 1 and value.dtype.kind == "i"


_COUNTERS = (is_count, is_count, is_count)
_LOOP = {
    "kind": {"epochs", "batches", "steps"},
    "bound": Maybe(_is_bound),
    "shape": {f"{name}?": Maybe(_is_bound) for name in ("samples", "batch_size", "batches")},
    "path": [is_count],
    "done": is_count,
    "ending": {None, "done", "early", "late"},
    "seen": [is_count],
    "closed_at": [is_count],
    "datasets": [_is_bound],
}
_CURSOR = {"counters": (*_COUNTERS, is_count), "stages": [_LOOP], "inners": [_LOOP], "finished": bool}
_MARK = {"values": dict, "same": [_is_hashable], "dropped": [_is_hashable]}
_SEGMENT = {"state": _MARK, "calls": [(str, object)], "late": dict, "objects": Each(str, object)}
_LANE = {"batches": is_count, "ended": bool, "state": object, "state_at": is_count}
_EXTRAS = {
    "optimizers": Each(str, str),
    "settings": Each(str, {"state": object, "rates?": list, "kind?": str}),
    "set_up?": Each(str, object),
    "modules": Each(str, {"evaluating": [str], "frozen": [str], "buffers": Each(str, _is_tensor), "grown?": dict}),
    "trained?": Each(str, [[Maybe(str)]]),
    "attributes?": Each(str, Each(str, object)),
    "inner?": [str],
    "spent?": [str],
    "read_by_data?": [str],
    "reads_gradients?": bool,
    "generators": Each(str, int),
    "rebuilt": Each(str, (is_count, is_count)),
    "in_place?": [str],
    "buckets?": Maybe(Each(str, {"order": [is_count], "after": Maybe(is_count), "outside": bool})),
}
_FEED = {**dict.fromkeys(["done", "number", "turn", "workers"], is_count), "lanes": [_LANE]}
_SAMPLER = {
    "passes": [(is_count, is_count, dict)],
    "sizes": _is_integers,
    "indices": Maybe(_is_integers),
    "has_ended": bool,
    "current": dict,
    "length": Maybe(_is_bound),
}
_SIZES = {"batch_sizes?": [(is_count, lambda size: is_count(size) and size > 0)]}
_GENERATORS = {"stored": list, "sources": dict}
_NATIVE = {
    "position": is_count,
    "opening": {"random": dict, "workers?": {"seeding": Maybe(_is_tensor), "workers": Each(int, list)}, **_GENERATORS},
    "draws": [(is_count, dict)],
    **_GENERATORS,
    **_SIZES,
}
_OPTIMIZER = {"state": {"param_groups": [lambda group: isinstance(group, dict) and "params" not in group]}}

Count = Annotated[int, is_count]


class _OptionalMeta(TypedDict, total=False):
    frozen: Any  # fingerprints of the weights that it relies on and does not hold. Their reader checks them.
    kept: bool  # taken at a multiple of `keep_every`, and so never rotated
    per_rank: dict[str, str]  # an entry of each object that differed between the ranks, and cannot be moved


class _RankPrints(TypedDict, total=False):
    prints: Any  # fingerprints of the state as it was saved. Their reader checks them.


class WeightsMeta(_OptionalMeta):
    """The metadata of every checkpoint. With no more than this, it holds the tracked objects and cannot be resumed."""

    serial: Count
    step: Count
    epoch: Count
    names: Annotated[list[str], [str]]
    best: bool
    objects: Annotated[list[str], [str]]
    world_size: Annotated[int, lambda value: is_count(value) and value > 0]


class BestState(TypedDict):
    """The watched value. Numbers that may be infinite are text, since JSON has none."""

    name: Annotated[str | None, Maybe(str)]
    sign: Annotated[int, {-1, 1}]
    best: Annotated[str | None, Maybe(_is_float_text)]
    checkpoint: Annotated[int | None, Maybe(is_count)]
    stale: Count
    seen: Count


class _OptionalHistory(TypedDict, total=False):
    digest: Any  # the latest and the best values up to `history`. Its reader checks it.


class HistoryMeta(_OptionalHistory):
    """What had been logged. It is known only once the ranks have pooled their rows."""

    history: Annotated[Mapping[str, int], dict.fromkeys(["bytes", "rows", "tail"], is_count)]
    time: Annotated[float, is_number]
    seconds: Annotated[dict[str, float], Each(str, is_number)]
    means: Annotated[dict[str, list[str]], Each(str, (_is_float_text, _is_float_text))]
    nonfinite: Count


class PositionMeta(WeightsMeta):
    """Where the script was, and under which settings."""

    place: Annotated[dict[str, Any], {"stage": int, "after": {None, "loop", "script"}}]
    cursor: Annotated[dict[str, Any], _CURSOR]
    watch: BestState
    config: Annotated[dict[str, Any], dict]
    seed: int
    conditions: Annotated[dict[str, Any], dict]


class ResumeMeta(PositionMeta, HistoryMeta):
    """The metadata of a checkpoint that a run can resume from."""


class RankState(_RankPrints):
    """What one rank needs for a resume besides the tracked objects: the part `@run`."""

    random: Annotated[dict[str, Any], {"accelerator?": {"type": {"cuda", "xpu", "mps"}}}]
    state: Annotated[dict[str, Any], _MARK]
    journal: Annotated[Any, Each([is_count], _SEGMENT)]
    extras: Annotated[dict[str, Any], _EXTRAS]
    feed: Annotated[Any, object]  # a stream's position or a sampler's, if there is one


def check_meta(meta: dict[str, Any]) -> None:
    """Raise ValueError unless this is the meta of a run's checkpoint."""
    check_json(meta)
    check(meta, schema_of(WeightsMeta) | {"per_rank?": Each(str, str)}, "meta")
    if "place" not in meta:
        return
    check(meta, schema_of(ResumeMeta), "meta")
    for loop in (*meta["cursor"]["stages"], *meta["cursor"]["inners"]):
        if unknown := loop.keys() - _LOOP.keys():
            raise ValueError(f"a loop has the unknown entries {sorted(unknown)}")
        if loop["ending"] is not None:
            check(loop, {"seen": _COUNTERS, "closed_at": _COUNTERS}, "a loop that has ended")


def check_new_meta(meta: Any) -> None:
    """Refuse to write what `check_meta` would refuse to read. Earlier saves have checked the earlier loops."""
    if "cursor" in meta:
        meta = {**meta, "cursor": meta["cursor"] | {"stages": meta["cursor"]["stages"][-1:]}}
    try:
        check_meta(json.loads(json.dumps(meta)))
    except ValueError as error:
        raise UnstorableError(
            f"The checkpoint of step {meta['step']} was not saved, since it could not be read back: {error}. "
            "Use a smaller or plainer value for that."
        ) from error


def check_rest(rest: Any, meta: dict[str, Any]) -> None:
    """Raise ValueError unless this is what a resume needs besides the objects."""
    check(rest, schema_of(RankState), "it")
    feed = rest["feed"]
    kinds = {"passes": _SAMPLER, "opening": _NATIVE, "batch_sizes": _SIZES}
    kind = next((schema for key, schema in kinds.items() if isinstance(feed, dict) and key in feed), _FEED)
    check(feed, Maybe(kind), "it.feed")
    extras, journal = rest["extras"], rest["journal"]
    if (0,) not in journal:
        raise ValueError("its journal lacks the top of the script")
    if any(stage >= len(meta["cursor"]["stages"]) for stage, _ in extras["rebuilt"].values()):
        raise ValueError("an object was tracked in a loop that the run did not have")
    for states in (extras["settings"], *(segment["objects"] for segment in journal.values())):
        for name in states.keys() & extras["optimizers"].keys():
            check(states[name], _OPTIMIZER, f"the settings of {name!r}")
