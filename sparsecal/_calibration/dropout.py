"""Repeats a training call in eval mode, so that thresholds fit the model as it will be used.

Dropout zeroes some inputs and scales up the others, and that changes the inputs of every later
layer too. No correction of the counts can undo this, so the call is made once more without dropout.
"""

import copy
import inspect
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from sparsecal._model.hook_points import device_of

# A module may hold a random generator of one of these types. The repeat draws from a copy of it.
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random


def dropout_attributes(module: nn.Module) -> list[str | None]:
    """Return the names of the attributes that hold this module's own dropout rates.

    The result is `[None]` if the module's code has a fixed rate, and empty if it has no dropout.
    """
    if isinstance(module, _DropoutNd):
        return ["p"]
    rates = [name for name, rate in vars(module).items() if "drop" in name and type(rate) is float]
    # A method such as `F.dropout(x, 0.5, self.training)` names a dropout function, but reads no
    # rate and calls no dropout module. A rate of stochastic depth ("drop_path") is not its rate.
    for names in _names_in_training_code(type(module)):  # type: ignore[arg-type]
        reads_rate = any(name in rates and "path" not in name for name in names)
        if not reads_rate and any("dropout" in n and not hasattr(module, n) for n in names):
            return [None]
    return list(rates)


@cache
def _names_in_training_code(module_class: type) -> list[tuple[str, ...]]:
    """List the names that each method uses, for the methods that read `self.training`."""
    members = (member for base in module_class.__mro__ for member in vars(base).values())
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    codes = (method.__code__ for method in methods if inspect.isfunction(method))
    return [code.co_names for code in codes if "training" in code.co_names]


def repeat_in_eval_mode(module: nn.Module, args: Any, kwargs: Any) -> None:
    """Run the module's `forward` with no dropout and no gradients, and then restore its state."""
    device = device_of(module)
    with torch.no_grad(), _random_state_kept(device), _in_eval_mode_with_state_kept(module):
        args, kwargs = tree_map(_copy_of_argument, (args, kwargs))
        # Autocast would keep this call's cast weights, which have no gradients, for the real call.
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            module.forward(*args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(was_caching)


def _copy_of_argument(value: Any) -> Any:
    """Copy an argument, since a forward call may write into it, as it does into a KV cache."""
    if isinstance(value, Tensor):
        return value.clone()
    return value if isinstance(value, nn.Module) else copy.deepcopy(value)


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    """Restore the global random generators of Python, numpy and torch after this block."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerator = None if device.type == "cpu" else device.type
    try:
        with torch.random.fork_rng([device] if accelerator else [], device_type=accelerator):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _in_eval_mode_with_state_kept(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode for this block, and then undo all changes to its attributes.

    A forward call may change a module's state. MoCo's, for example, adds to a queue.
    """
    originals, writes = {module: dict(vars(module)) for module in model.modules()}, _WriteLog()
    try:
        for module, attributes in originals.items():
            state = {name: value for name, value in attributes.items() if "_hooks" not in name}
            vars(module).update(_copy_of_state(state, writes), training=False)
        with writes:
            yield
    finally:
        writes.undo()
        for module, attributes in originals.items():
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]
            vars(module).update(attributes)


def _copy_of_state(value: Any, writes: "_WriteLog") -> Any:
    """Copy containers and random generators. Tensors may be large, so they are only watched."""
    if isinstance(value, Tensor):
        writes.watch(value)
    elif isinstance(value, _GENERATORS):
        return copy.deepcopy(value)
    elif isinstance(value, dict | list | deque | set | np.ndarray):
        value = copy.copy(value)
        if isinstance(value, dict | list | deque):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                value[key] = _copy_of_state(item, writes)
    return value


class _WriteLog(TorchDispatchMode):
    """Saves the old values whenever an operator writes into the memory of a watched tensor."""

    def __init__(self) -> None:
        super().__init__()
        # This holds each watched tensor, with an alias of the data that it had at first.
        self._watched: list[tuple[Tensor, Tensor]] = []
        self._storages: set[int] = set()
        # This holds each tensor that was written into, with a copy of its values before the write.
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def watch(self, tensor: Tensor) -> None:
        if tensor.layout is torch.strided:
            self._watched.append((tensor, tensor.data))
            self._storages.add(tensor.untyped_storage()._cdata)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index, parameter in enumerate(op._schema.arguments if op._schema.is_mutable else ()):
            if parameter.is_write:
                value = args[index] if index < len(args) else kwargs.get(parameter.name)
                for tensor in tree_leaves(value):
                    if tensor is not None and tensor.untyped_storage()._cdata in self._storages:
                        self._overwritten.append((tensor, tensor.clone()))
        return op(*args, **(kwargs or {}))

    def undo(self) -> None:
        """Give every watched tensor its first memory and values back."""
        for tensor, old_values in reversed(self._overwritten):
            tensor.data.copy_(old_values)
        for tensor, data in self._watched:
            if tensor.untyped_storage()._cdata != data.untyped_storage()._cdata:
                tensor.data = data  # The call has assigned to `.data`.
