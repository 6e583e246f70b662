"""Keep libraries that work on a background thread off the `random` generator of the training run."""

from __future__ import annotations

import functools
import importlib.util
import random
import sys
from collections.abc import Collection
from types import ModuleType

NETWORK_CLIENTS = ("botocore", "aiobotocore", "aiohttp", "urllib3", "google", "azure")


def keep_off_the_global_generator(packages: Collection[str]) -> None:
    """Give the modules of `packages` that are imported by now a `random` module of their own.

    Clients draw from it for names, and to spread out retries and renewals of credentials. From another thread, that
    would take numbers out of the training run's sequence at unrepeatable moments.
    """
    for name, module in sys.modules.copy().items():  # Another thread may import during list(...).
        if name.partition(".")[0] in packages and getattr(module, "__dict__", {}).get("random") is random:
            vars(module)["random"] = _private()


@functools.cache
def _private() -> ModuleType:
    spec = random.__spec__
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
