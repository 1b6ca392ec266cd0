"""What sparsecal raises and warns, and asking about libraries without importing them."""

import warnings


class InputError(ValueError):
    """Something the caller can put right. The command line prints it as one line and exits 2."""


class SparsecalWarning(UserWarning):
    """A result that needs a second look."""


def warn(message: str) -> None:
    warnings.warn(message, SparsecalWarning, stacklevel=3)
