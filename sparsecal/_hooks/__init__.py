"""Hooks that see a linear product's input first, to count, mask or round it."""

from sparsecal._released import __getattr__  # noqa: F401
