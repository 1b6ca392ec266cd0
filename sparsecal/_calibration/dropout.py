"""Repeats a training call in eval mode, so that thresholds fit the model as it will be used.

Dropout zeroes some inputs and scales up the others, and that changes the inputs of every later
layer too. No correction of the counts can undo this, so the call is made once more without dropout.
"""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_map

from sparsecal._model.sites import device_of

_LARGEST_STATE = 1 << 16  # values. A larger tensor is taken for a weight or a constant


def has_dropout(module: nn.Module) -> bool:
    """Say whether this module itself, apart from its children, drops values in training mode."""
    if isinstance(module, _DropoutNd):
        return module.p > 0
    rates = [rate for name, rate in vars(module).items() if "drop" in name and type(rate) is float]
    if rates:
        return max(rates) > 0
    # Otherwise only its code tells, as in `F.dropout(x, 0.5, self.training)`.
    names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    return "training" in names and any("dropout" in n and not hasattr(module, n) for n in names)


def repeat_in_eval_mode(module: nn.Module, args: Any, kwargs: Any) -> None:
    """Run the module's `forward` with no dropout and no gradients, and leave no trace of that."""
    device = device_of(module)
    with torch.no_grad(), _random_state_kept(device), _in_eval_mode_with_copied_state(module):
        args, kwargs = tree_map(_copy_of_argument, (args, kwargs))
        # Autocast would keep this call's cast weights, which have no gradients, for the real call.
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            module.forward(*args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(was_caching)


def _copy_of_argument(value: Any) -> Any:
    """A forward call may write into its arguments, as it does into a KV cache."""
    if isinstance(value, Tensor):
        return value.clone()
    return value if isinstance(value, nn.Module) else copy.deepcopy(value)


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    of_python, of_numpy = random.getstate(), np.random.get_state()
    accelerator = None if device.type == "cpu" else device.type
    try:
        with torch.random.fork_rng([device] if accelerator else [], device_type=accelerator):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextmanager
def _in_eval_mode_with_copied_state(model: nn.Module) -> Iterator[None]:
    """Give each module copies of its attributes, since a forward call may keep state in those."""
    originals = {module: dict(vars(module)) for module in model.modules()}
    try:
        for module, attributes in originals.items():
            vars(module).update(_copy_of_state(attributes), training=False)
        yield
    finally:
        for module, attributes in originals.items():
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]
            vars(module).update(attributes)


def _copy_of_state(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy_of_state(item) for key, item in value.items()}
    if type(value) is Tensor and value.numel() <= _LARGEST_STATE:
        return value.clone()
    return value.copy() if type(value) in (list, set) else value
