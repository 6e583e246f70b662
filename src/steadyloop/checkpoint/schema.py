"""Check that a value from a file has the schema that its readers count on.

A schema looks like the value. A type stands for its instances, a function for whatever it approves, and a set for
its members. `[x]` is any number of x, and `(x, y)` is exactly these. A dict names the keys that must be there, or
with a `?` at the end those that may be, and allows others.

>>> check({"rows": [1, -2]}, {"rows": [is_count], "name?": str}, "meta")
Traceback (most recent call last):
ValueError: meta.rows[1] has a value that steadyloop never writes
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, get_type_hints, is_typeddict

# A config may have 32 levels, and lies a few levels down in its file.
MAX_JSON_DEPTH = 64


@dataclass(frozen=True)
class Maybe:
    """None, or this schema."""

    schema: Any


@dataclass(frozen=True)
class Each:
    """A mapping with any number of entries."""

    key: Any
    value: Any


# A fingerprint's is here, since the code that takes them needs torch, and that which copies them must not.
FINGERPRINT = {"kind": str, "bits": int, "plain": int, "sample": [str], "values": Each(str, str), "eps": float}


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= 1 << 53


def is_number(value: Any) -> bool:
    """Finite, and small enough to stay so in sums."""
    return type(value) in (int, float) and abs(value) <= 1 << 53


@functools.cache
def schema_of(record: type) -> dict[str, Any]:
    """The schema of a TypedDict's required fields: classes, other TypedDicts, or `Annotated[type, schema]`."""
    return {
        name: schema_of(hint) if is_typeddict(hint) else getattr(hint, "__metadata__", [hint])[0]
        for name, hint in get_type_hints(record, include_extras=True).items()
        if name not in getattr(record, "__optional_keys__", ())
    }


def check(value: Any, schema: Any, where: str) -> None:
    """Raise ValueError, naming the place, unless the value has the schema."""
    match schema:
        case type():
            fits = isinstance(value, schema) and not (schema is int and type(value) is bool)
        case set():
            fits = any(type(value) is type(choice) and value == choice for choice in schema)
        case Maybe():
            return None if value is None else check(value, schema.schema, where)
        case dict() | Each():
            return _check_mapping(value, schema, where)
        case list() | tuple():
            return _check_sequence(value, schema, where)
        case _:
            fits = schema(value)
    return None if fits else _refuse(where)


def _check_mapping(value: Any, schema: dict[str, Any] | Each, where: str) -> None:
    check(value, Mapping, where)
    if isinstance(schema, Each):
        for key, item in value.items():
            check(key, schema.key, f"a key of {where}")
            check(item, schema.value, f"{where}[{key!r:.80}]")
        return
    for name, inner in schema.items():
        if (key := name.removesuffix("?")) in value:
            check(value[key], inner, f"{where}.{key}")
        elif key == name:
            raise ValueError(f"{where} has no {key!r}")


def _check_sequence(value: Any, schema: list[Any] | tuple[Any, ...], where: str) -> None:
    if not isinstance(value, list | tuple) or (isinstance(schema, tuple) and len(value) != len(schema)):
        _refuse(where)
    for index, item in enumerate(value):
        check(item, schema[index if isinstance(schema, tuple) else 0], f"{where}[{index}]")


def _refuse(where: str) -> NoReturn:
    raise ValueError(f"{where} has a value that steadyloop never writes")


def check_json(value: Any, levels: int = MAX_JSON_DEPTH) -> None:
    """Raise ValueError unless parsed JSON can be walked by recursion and written again. `1e999` parses as infinity."""
    if type(value) is float and not math.isfinite(value):
        raise ValueError(f"it holds {value}, which JSON does not have")
    if isinstance(value, dict | list):
        if not levels:
            raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} levels deep")
        for item in value.values() if isinstance(value, dict) else value:
            check_json(item, levels - 1)
