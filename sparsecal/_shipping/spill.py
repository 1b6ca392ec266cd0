"""Keeps `ship`'s memory low, by moving large tensors to temporary memory-mapped files."""

import ctypes
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from sparsecal._hf.quantization.packed_layers import row_names
from sparsecal._progress import progress
from sparsecal._run.files import SPILL

# An activation of fewer bytes is not worth writing to a file.
_MIN_SPILLED_BYTES = 1 << 18


def on_disk(tensor: Tensor, folder: Path) -> Tensor:
    """Return a copy of a CPU tensor that is mapped from a file, so its pages can be dropped.

    The file is created in `folder` and unlinked at once, so its disk space is freed with the copy.
    The copy keeps the tensor's strides, unless its elements have gaps or overlap in memory.
    """
    has_gaps = torch.empty_like(tensor, device="meta").stride() != tensor.stride()
    tensor = tensor.detach().contiguous() if has_gaps else tensor.detach()
    path = folder / f".{SPILL}.{uuid4().hex}.tmp"
    try:
        tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().tofile(path)
        mapped = torch.from_file(str(path), size=tensor.numel(), dtype=tensor.dtype)
    finally:
        # Windows cannot delete a mapped file, so there the run's next writer deletes it.
        with suppress(OSError):
            path.unlink()
    return mapped.as_strided(tensor.shape, tensor.stride())


def activations_spilled(model: nn.Module, folder: Path) -> AbstractContextManager[None]:
    """Return a context in which autograd saves large CPU activations to files in `folder`.

    Reading them back in the backward pass is faster than computing them again.
    """
    weight_addresses = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def pack(tensor: Tensor) -> Tensor:
        is_large = tensor.is_cpu and tensor.nbytes >= _MIN_SPILLED_BYTES
        is_activation = is_large and tensor.untyped_storage().data_ptr() not in weight_addresses
        return on_disk(tensor, folder) if is_activation else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


def map_quantized_weights(model: nn.Module, folder: Path) -> None:
    """Move a model's quantized weights to files, to free memory while other schemes are tried."""
    for module in model.modules():
        for name in row_names(module):
            setattr(module, name, on_disk(getattr(module, name), folder))


def progress_with_trim(items: Iterable[Any], label: str) -> Iterator[Any]:
    """Yield the items under a progress bar, and return freed memory to the system after each.

    glibc would otherwise keep that memory. Small, long-lived objects fragment it, so the process
    would grow with the amount of data.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    for item in progress(items, label):
        yield item
        if trim:
            trim(0)
