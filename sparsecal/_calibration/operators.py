"""Calls Python code on plain tensors, from inside a compiled graph or a `torch.func` transform."""

from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from sparsecal._model.modes import in_func_transform

# A compiled graph cannot hold a Python object, so it finds its callback by number. The references
# are weak, since a callback leads to its model.
_CALLBACKS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_NUMBERS = count()


class TraceTimeCallback:
    """Wraps a function that `torch.compile` calls while it traces, and leaves out of its graph.

    Without the compiler, the function is simply called.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self.function, self._number = function, next(_NUMBERS)
        _CALLBACKS[self._number] = self

    def __call__(self) -> None:
        _call_now(self._number)


def _call_now(number: int) -> None:
    _CALLBACKS[number].function()


# This is what `torch.compiler.assume_constant_result` does, without its slow import.
_call_now._dynamo_marked_constant = True  # type: ignore[attr-defined]


class TensorCallback:
    """Wraps `function(x, group, *flags)`, where `group` has an entry for each row of x.

    Under `torch.compile` the function runs each time that the graph does. Under `torch.func.vmap`
    it runs once, on the rows of the whole batch. Either tensor may be None.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        _CALLBACKS[number := next(_NUMBERS)] = self
        # The handle must be a plain tensor, whichever mode or transform is active at this moment.
        with torch.inference_mode(False), torch._C._DisableFuncTorch():
            self._handle = torch.tensor([number], device="cpu")

    def __call__(self, x: Tensor | None, group: Tensor | None, *flags: bool) -> None:
        if torch.compiler.is_compiling():
            _call_back(self._handle, None if x is None else x.detach(), group, list(flags))
        elif in_func_transform():
            _Unwrap.apply(None if x is None else x.detach(), group, self.function, flags)
        else:
            self.function(x, group, *flags)


# A compiler would drop a call that returns nothing, unless it is told that the handle changes.
@torch.library.custom_op(
    "sparsecal::call_back", mutates_args=("handle",), tags=(torch.Tag.cudagraph_unsafe,)
)
def _call_back(handle: Tensor, x: Tensor | None, group: Tensor | None, flags: list[bool]) -> None:
    """Call the callback whose number is in `handle`, unless that callback has been freed."""
    if (callback := _CALLBACKS.get(int(handle))) is not None:
        callback.function(x, group, *flags)


class _Unwrap(torch.autograd.Function):
    """Calls a function on the plain tensors inside the wrappers of `torch.func`.

    This works because `torch.func` takes its wrappers off before it calls a custom `forward`.
    """

    @staticmethod
    def forward(x: Any, group: Any, function: Callable[..., None], flags: Any) -> None:
        function(x, group, *flags)

    @staticmethod
    def setup_context(*_: Any, **__: Any) -> None:
        """Save nothing, since there is no output to differentiate."""

    @staticmethod
    def vmap(info: Any, axes: Any, x: Any, group: Any, *others: Any) -> tuple[None, None]:
        """Call the function once for the whole batch, whose axis is moved to the front."""

        def batch_first(tensor: Tensor, axis: int | None) -> Tensor:
            if axis is None:
                return tensor.expand(info.batch_size, *tensor.shape)
            return tensor.movedim(axis, 0)

        group = None if group is None else batch_first(group, axes[1]).flatten()
        _Unwrap.apply(batch_first(x, axes[0]), group, *others)
        return None, None
