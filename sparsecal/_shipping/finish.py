"""The last steps of loading, the same for a run and for an exported folder."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from sparsecal._hooks.applied import applied_to
from sparsecal._model.fingerprint import fingerprint
from sparsecal._model.sites import find_sites
from sparsecal._run.manifest import Origin
from sparsecal._run.plan import Plan
from sparsecal._shipping.export import save_pretrained
from sparsecal._sparsify import sparsify

_MADV_PAGEOUT = 21
_OURS: WeakSet[Any] = WeakSet()  # masks that loading put on, unlike those of a user's `sparsify`


def release(tensor: Tensor) -> None:
    """Give back the memory of a weight that has been replaced. Its values stay readable.

    transformers maps a checkpoint's file into memory. Each page that was read would count as this
    process's until the last tensor of that file is gone, which adds up to a whole 16-bit model.
    """
    if sys.platform == "linux" and tensor.is_cpu:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = tensor.data_ptr() + tensor.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)


def switch_on(model: Any, plan: Plan, origin: Origin) -> None:
    """Put the masks and kernels on, and make `to` and `save_pretrained` keep them."""
    plan = _sparsify(model, replace(plan, run=None, fingerprint=fingerprint(find_sites(model))))
    model._apply = partial(convert, model)
    model.save_pretrained = partial(save_pretrained, model, plan, origin)


def _sparsify(model: Any, plan: Plan) -> Plan:
    _OURS.add(masks := sparsify(model, plan, kernels=True))
    return masks.plan()


def convert(model: Any, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """A loaded model's `_apply`, through which `to`, `cuda` and `half` change its tensors.

    Kernels fit one device and dtype, so they are taken off and put on again.
    """
    before = torch.empty(0, dtype=model.dtype, device=model.device)
    after, masks = function(before), applied_to(model)
    if (
        masks is None
        or masks not in _OURS
        or (after.dtype, after.device) == (before.dtype, before.device)
    ):
        return type(model)._apply(model, function, recurse)
    masks.remove()
    try:
        return type(model)._apply(model, function, recurse)
    finally:
        _sparsify(model, masks.plan())
