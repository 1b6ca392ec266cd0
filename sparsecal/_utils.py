"""Small helpers that every folder uses: wording of messages, sizes, and lazy imports."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from sparsecal._errors import InputError

IGNORED_LABEL = -100  # transformers' label for a token that is not scored
_SIZE_UNITS = {"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}
_SIZE_UNITS |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def one_line(error: BaseException) -> str:
    """Return an error's message as one line of a length that fits into another message."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def name_some(names: Iterable[str], most: int = 4) -> str:
    """The first few names, and how many more there are."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def printable(text: str) -> str:
    """The text with control characters spelled out, so that no terminal or file obeys them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"this needs {module}: install sparsecal with its [{extra}] extra"
        ) from error


def check_sparsity(sparsity: float | str) -> float:
    """The sparsity as a plain float with the digits that were typed, or an error."""
    try:
        value = float(str(sparsity))  # str: float(np.float32(0.9)) is 0.89999997...
    except ValueError:
        raise InputError(f"sparsity must be a number, not {sparsity!r}") from None
    if not 0 <= value < 1:
        hint = f" (for {value:g}%, give {value / 100:g})" if 1 < value < 100 else ""
        raise InputError(f"sparsity must be at least 0 and below 1, not {value:g}{hint}")
    return value


def parse_size(size: float | str, what: str) -> int:
    """Return the bytes of a size, which is a number or a text such as "8GB"."""
    value = size if isinstance(size, int | float) and not isinstance(size, bool) else math.nan
    parts = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([a-z]*)", str(size).strip().lower())
    if isinstance(size, str) and parts and parts[2] in _SIZE_UNITS:
        value = float(parts[1]) * _SIZE_UNITS[parts[2]]
    if not 1 <= value < math.inf:
        raise InputError(f"{what} must be a size such as 8GB or 512MiB, not {size!r}")
    return int(value)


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
