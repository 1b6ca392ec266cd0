"""Naming things from other modules without importing them early."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def is_a(value: object, path: str) -> bool:
    """`isinstance` that imports nothing: a class that was never imported has no instances."""
    module, _, name = path.rpartition(".")
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def forwarding(module: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`, which imports each name from its home in sparsecal at first use."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, own_name = homes[name].partition(":")
        return getattr(import_module(f"sparsecal.{home}"), own_name or name)

    return find
