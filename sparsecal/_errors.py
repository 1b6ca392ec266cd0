"""What sparsecal raises and warns."""

import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """Something the caller can put right. The command line prints it as one line and exits 2."""


class SparsecalWarning(UserWarning):
    """A result that needs a second look."""


def warn(message: str) -> None:
    warnings.warn(message, SparsecalWarning, stacklevel=3)


def name_some(names: Iterable[str], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs {module}: install sparsecal with its [{extra}] extra"
        ) from error
