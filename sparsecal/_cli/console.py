"""Results go to stdout, and an error becomes one line."""

import errno
import json
from collections.abc import Iterable
from typing import Any

from sparsecal._errors import InputError


def print_json(value: Any) -> None:
    """Strict JSON: what is not finite becomes null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def print_table(rows: Iterable[Iterable[str]], left: int = 1) -> None:
    """Aligned columns: the first `left` to the left, the rest to the right."""
    cells = [list(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.ljust(width) if at < left else cell.rjust(width)
            for at, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(padded).rstrip())


TRACEBACK_VARIABLE = "SPARSECAL_TRACEBACK"

# The path that the user gave cannot be right, whatever the state of the machine.
_BAD_PATH = {
    errno.EEXIST,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
}
# What Python and the libraries raise at an extreme value, wherever that value ends up.
_BAD_VALUE = {
    OverflowError: "a number is too large",
    RecursionError: "the input is nested too deeply",
    UnicodeError: "some text is not valid Unicode",
}


def explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, InputError):
        return 2, str(error)
    if isinstance(error, OSError):
        # A message of sparsecal's own has no error number, but its cause has.
        is_bad_path = (error.errno or getattr(error.__cause__, "errno", None)) in _BAD_PATH
        return 2 if is_bad_path else 1, str(error)
    for kind, cause in _BAD_VALUE.items():
        if isinstance(error, kind):
            return 2, f"{cause}: {error}"
    if isinstance(error, MemoryError):
        return 1, f"out of memory: {error}".removesuffix(": ")
    return 1, f"{type(error).__name__}: {error} ({TRACEBACK_VARIABLE}=1 shows the traceback)"
