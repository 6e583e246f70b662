"""Describe the public interface as text, one name a line.

Annotations, and whatever is inherited from another library, are left out, since they vary between versions.
"""

import argparse
import ast
import dataclasses
import functools
import importlib
import inspect
import re
import textwrap
import types
from pathlib import Path

import steadyloop as sl
from steadyloop.cli.command import build_parser

ROOT = Path(__file__).parent.parent.parent
PINNED = ROOT / "tests" / "interface.txt"
REGENERATE = "python tests/support/interface.py > tests/interface.txt"
_OPERATIONS = re.compile(r"__(call|enter|exit|iter|next|len|contains|[gs]etitem|getattr|r?add|float)__")


def _is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] == "steadyloop"


def _shown(value):
    """A default, without addresses or a library's private paths."""
    if isinstance(value, list | tuple) and value:
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, Path):
        return repr(value.as_posix())
    if value is None or isinstance(value, int | float | str | bytes | list | tuple) or str(value).startswith("torch."):
        return repr(value)
    return getattr(value, "__name__", f"<{type(value).__name__}>")


class _Verbatim(str):
    __repr__ = str.__str__


def _signature(function, bound):
    parameters = [
        x.replace(annotation=x.empty, default=x.empty if x.default is x.empty else _Verbatim(_shown(x.default)))
        for x in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters[bound:]))


def _field(field):
    if field.default is not dataclasses.MISSING:
        return f"{field.name}={_shown(field.default)}"
    return field.name + ("" if field.default_factory is dataclasses.MISSING else "=...")


@functools.cache
def _imports_of(module):
    """Where each imported name comes from, also if only type checkers import it."""
    nodes = ast.walk(ast.parse(inspect.getsource(module)))
    return {name.name: node.module for node in nodes if isinstance(node, ast.ImportFrom) for name in node.names}


def _set_in(method):
    """The public attributes that a method assigns to, with their annotations."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
    notes = {id(node.target): ast.unparse(node.annotation) for node in ast.walk(tree) if type(node) is ast.AnnAssign}
    stores = (node for node in ast.walk(tree) if type(node) is ast.Attribute and type(node.ctx) is ast.Store)
    return {node.attr: notes.get(id(node), "") for node in stores if ast.unparse(node.value) == "self"}


class _Walk:
    def __init__(self):
        self.lines, self.named, self.returned = [], set(), []

    def add(self, name, value):
        if isinstance(value, types.ModuleType):
            own = [key for key, x in vars(value).items() if _is_ours(x) and isinstance(x, type)]
            for key in getattr(value, "__all__", own):
                self.add(f"{name}.{key}", getattr(value, key))
        elif isinstance(value, type):
            self.add_class(name, value)
        elif callable(value):
            self.add_function(name, value)
        else:
            self.lines.append(name)

    def add_function(self, name, function, bound=False):
        self.lines.append(name + _signature(function, bound))
        self.note(inspect.unwrap(function), getattr(function, "__annotations__", {}).get("return"))

    def note(self, owner, annotation):
        """Remember the classes of ours that an annotation names."""
        module = inspect.getmodule(owner)
        for word in re.findall(r"\b[A-Z]\w+", str(annotation)):
            home = module.__name__ if word in vars(module) else _imports_of(module).get(word, "")
            found = getattr(importlib.import_module(home), word) if home.startswith("steadyloop") else None
            if isinstance(found, type) and _is_ours(found):
                self.returned.append(found)

    def add_class(self, name, cls):
        self.named.add(cls)
        ours = [base for base in reversed(cls.__mro__) if _is_ours(base)]
        members = {key: value for base in ours for key, value in vars(base).items()}
        attributes = {key: note for base in ours for key, note in inspect.get_annotations(base).items()}
        if issubclass(cls, BaseException):
            self.lines.append(f"{name} is {', '.join(base.__name__ for base in cls.__bases__)}")
        elif dataclasses.is_dataclass(cls) and cls.__dataclass_params__.init:
            self.lines.append(f"{name}({', '.join(_field(x) for x in dataclasses.fields(cls) if x.init)})")
        elif _is_ours(members.get("__init__")):
            self.lines.append(name + _signature(members["__init__"], bound=True))
            for base in (base for base in ours if _is_ours(vars(base).get("__init__"))):
                attributes = _set_in(vars(base)["__init__"]) | attributes
        else:
            self.lines.append(name + (f"({', '.join(cls._fields)})" if issubclass(cls, tuple) else ""))
        for key in {*members, *attributes}:
            value = members.get(key)
            function = getattr(value, "__func__", value)
            if key.startswith("_") and not (_OPERATIONS.fullmatch(key) and _is_ours(function)):
                continue
            if inspect.isfunction(function):
                self.add_function(f"{name}.{key}", function, bound=not isinstance(value, staticmethod))
                continue
            self.lines.append(f"{name}.{key}")
            getter = getattr(value, "fget", None) or getattr(value, "func", None)
            self.note(getter or cls, getter.__annotations__.get("return") if getter else attributes.get(key))


def _imported_by_the_manual():
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for module, names in re.findall(r"from (steadyloop\.[\w.]+) import ([\w, ]+)", page.read_text("utf-8")):
            yield from ((module, name.split()[0]) for name in names.split(",") if name.strip())


def _commands(name, parser):
    yield name
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, child in action.choices.items():
                yield from _commands(f"{name} {word}", child)
        elif not isinstance(action, argparse._HelpAction):
            facts = {
                "values": action.nargs,
                "choices": action.choices and sorted(map(str, action.choices)),
                "default": None if action.default == argparse.SUPPRESS else action.default,
                "required": (action.option_strings and action.required) or None,
            }
            flags = " ".join(action.option_strings) or f"<{action.dest}>"
            yield f"{name} {flags}" + "".join(f"  {key}={_shown(x)}" for key, x in facts.items() if x is not None)


def describe():
    walk = _Walk()
    walk.add("sl", sl)
    walk.add("sl.classic.PyTorchLightningPruningCallback", sl.classic.PyTorchLightningPruningCallback)
    for module, name in _imported_by_the_manual():
        walk.add(f"{module.replace('steadyloop', 'sl', 1)}.{name}", getattr(importlib.import_module(module), name))
    while walk.returned:
        if (cls := walk.returned.pop()) not in walk.named:
            walk.add_class(f"result {cls.__name__}", cls)  # Its module is no part of the interface.
    lines = sorted(set(walk.lines), key=lambda line: (line.startswith("result"), line))
    return [f"# Written by: {REGENERATE}", *lines, *sorted(_commands("steadyloop", build_parser()))]


if __name__ == "__main__":
    print(*describe(), sep="\n")
