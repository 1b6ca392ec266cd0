"""Small helpers that every folder uses, to word messages, check arguments and import lazily."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from types import ModuleType
from typing import Any

from sparsecal._errors import InputError

# transformers gives this label to a token that the loss leaves out.
IGNORED_LABEL = -100
_BYTES_PER_UNIT = {"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12}
_BYTES_PER_UNIT |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def one_line(error: BaseException) -> str:
    """Return an error's message as one line that is short enough to quote in another message."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def name_some(names: Iterable[str], most: int = 4) -> str:
    """List the first few names for a message, and say how many more there are.

    Args:
        names: All the names.
        most: How many of them to spell out.

    Returns:
        A text such as "a, b, c, d and 3 more".
    """
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def printable(text: str) -> str:
    """Escape the control characters in a text, so that no terminal or file acts on them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module: The name to import, such as "pyarrow.parquet".
        extra: The extra of sparsecal that installs the module.

    Returns:
        The imported module.

    Raises:
        InputError: If the module is not installed. The message names the extra.
    """
    try:
        return import_module(module)
    except ImportError as error:
        message = f"this needs {module}: install sparsecal with its [{extra}] extra"
        raise InputError(message) from error


def check_sparsity(sparsity: float | str) -> float:
    """Check a target sparsity that a user gave.

    Args:
        sparsity: A number of any type, or its text.

    Returns:
        A plain float with the decimal digits that the user typed.

    Raises:
        InputError: If the value is not a number in [0, 1).
    """
    try:
        # Going through the text keeps the digits, whereas float(np.float32(0.9)) is 0.89999997...
        value = float(str(sparsity))
    except ValueError:
        raise InputError(f"sparsity must be a number, not {sparsity!r}") from None
    if not 0 <= value < 1:
        hint = f" (for {value:g}%, give {value / 100:g})" if 1 < value < 100 else ""
        raise InputError(f"sparsity must be at least 0 and below 1, not {value:g}{hint}")
    return value


def parse_size(size: float | str, argument: str) -> int:
    """Convert a size to bytes.

    Args:
        size: A number of bytes, or a text such as "8GB" or "512MiB".
        argument: What the error calls the size, such as the name of the user's argument.

    Returns:
        The number of bytes, which is at least 1.

    Raises:
        InputError: If the value is not such a size.
    """
    value = size if isinstance(size, int | float) and not isinstance(size, bool) else math.nan
    parts = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([a-z]*)", str(size).strip().lower())
    if isinstance(size, str) and parts and parts[2] in _BYTES_PER_UNIT:
        value = float(parts[1]) * _BYTES_PER_UNIT[parts[2]]
    if not 1 <= value < math.inf:
        raise InputError(f"{argument} must be a size such as 8GB or 512MiB, not {size!r}")
    return int(value)


def is_a(value: object, path: str) -> bool:
    """Check `isinstance` against a class of another library, without importing that library.

    Args:
        value: The object to check.
        path: The class's import path, such as "peft.tuners.lora.LoraLayer".

    Returns:
        Whether the value is an instance. A class that was never imported cannot have any.
    """
    module, _, name = path.rpartition(".")
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name, ()))


def forwarding(module: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Make a module-level `__getattr__` that imports each name when it is first used.

    Args:
        module: The name of the module that gets the function, for the `AttributeError`.
        homes: Maps each name to the module that defines it, relative to `sparsecal`. The form
            "module:other_name" is for an object that has another name there.

    Returns:
        The function to assign to `__getattr__`.
    """

    def import_name(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, name_at_home = homes[name].partition(":")
        return getattr(import_module(f"sparsecal.{home}"), name_at_home or name)

    return import_name
