"""Tells what kind of forward call is running: the user's, a traced one, or sparsecal's own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

_thread = threading.local()
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def is_being_traced() -> bool:
    """Say whether the model is being turned into a graph that will run without its hooks.

    `torch.compile` does not count, since its graph keeps the hooks.
    """
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    has_fake_tensors = torch._C._get_dispatch_mode(_FAKE_MODE) is not None
    return torch.jit.is_tracing() or is_fx_symbolic_tracing() or has_fake_tensors


def in_func_transform() -> bool:
    """Say whether `torch.func.vmap`, `grad` or the like has wrapped the tensors."""
    return torch._C._are_functorch_transforms_active()


@contextmanager
def internal_calls(caller: object = "sparsecal") -> Iterator[None]:
    """Mark this thread's forward calls inside the block as sparsecal's, and not the user's.

    Args:
        caller: Identifies the part of sparsecal that makes the calls. `internal_caller` returns it.
    """
    outer, _thread.caller = internal_caller(), caller
    try:
        yield
    finally:
        _thread.caller = outer


def internal_caller() -> object:
    """Return the `caller` of the innermost `internal_calls` block, or None outside all of them."""
    return getattr(_thread, "caller", None)
