"""Defines the error that sparsecal raises for bad input, and the warning that it issues."""

import warnings


class InputError(ValueError):
    """An error that the caller can fix. The command line prints it as one line and exits with 2."""


class SparsecalWarning(UserWarning):
    """A warning that a result needs a second look."""


def warn(message: str) -> None:
    """Issue a `SparsecalWarning`, attributed to the caller of the function that warns."""
    warnings.warn(message, SparsecalWarning, stacklevel=3)
