"""Find each recipe's source, and read its settings from there, so that `--help` need not import torch."""

from __future__ import annotations

import ast
import functools
import sys
from pathlib import Path
from types import ModuleType

RECIPES = ("image", "pointcloud", "noisy-labels", "neural-process", "neural-ode")


def source_of(name: str) -> Path:
    return Path(__file__).with_name(name.replace("-", "_") + ".py")


@functools.cache
def settings_of(name: str) -> type:
    """A twin of the recipe's `Config`: its source is run with nothing but that class and the light imports above it."""
    path = source_of(name)
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if _is_light_import(node) or getattr(node, "name", None) == "Config"]
    module = ModuleType(f"{__name__}.{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Where dataclasses and typing look for the names in annotations.
    exec(compile(tree, path, "exec"), vars(module))
    config: type = module.Config
    return config


def _is_light_import(node: ast.stmt) -> bool:
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return False
    module = node.names[0].name if isinstance(node, ast.Import) else node.module or ""
    return module.partition(".")[0] in {"steadyloop", *sys.stdlib_module_names}


def __getattr__(name: str) -> type:
    if name != "ImageConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return settings_of("image")
