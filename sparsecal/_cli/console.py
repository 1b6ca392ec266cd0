"""Prints the commands' results to stdout, and turns an error into an exit status and a message."""

import errno
import json
from collections.abc import Iterable
from typing import Any

from sparsecal._errors import InputError


def print_json(value: Any) -> None:
    """Print a value as strict JSON, in which NaN and infinity become null."""
    print(json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=2))


def print_table(rows: Iterable[Iterable[str]], left: int = 1) -> None:
    """Print a table with aligned columns.

    Args:
        rows: The cells of each row. All rows have the same number of cells.
        left: How many of the first columns are aligned to the left. The rest are aligned right.
    """
    cells = [list(row) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  ".join(padded).rstrip())


# If this environment variable is set, an error is raised with its traceback.
TRACEBACK_VARIABLE = "SPARSECAL_TRACEBACK"

# These errors mean that the user's path is wrong, and not that the machine has a problem.
_BAD_PATH_ERRNOS = {
    errno.EEXIST,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
}
# Python and the libraries raise these for an extreme input value, wherever that value ends up, so
# they count as bad input too.
_BAD_VALUE_ERRORS = {
    OverflowError: "a number is too large",
    RecursionError: "the input is nested too deeply",
    UnicodeError: "some text is not valid Unicode",
}


def explain_error(error: Exception) -> tuple[int, str]:
    """Return the exit status for an error (2 for bad input, otherwise 1), and its message."""
    if isinstance(error, InputError):
        return 2, str(error)
    if isinstance(error, OSError):
        # An OSError that sparsecal has reworded has no error number, but its cause has one.
        is_bad_path = (error.errno or getattr(error.__cause__, "errno", None)) in _BAD_PATH_ERRNOS
        return 2 if is_bad_path else 1, str(error)
    for error_type, cause in _BAD_VALUE_ERRORS.items():
        if isinstance(error, error_type):
            return 2, f"{cause}: {error}"
    if isinstance(error, MemoryError):
        return 1, f"out of memory: {error}".removesuffix(": ")
    return 1, f"{type(error).__name__}: {error} ({TRACEBACK_VARIABLE}=1 shows the traceback)"
