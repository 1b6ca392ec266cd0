"""Keeps large tensors in a temporary file, so that `ship` does not hold them in memory."""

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

_LEAST_BYTES = 1 << 18  # a smaller activation is not worth a trip to the file


def on_disk(tensor: Tensor, folder: Path) -> Tensor:
    """Return a copy of a CPU tensor that is mapped from a file, so its pages can be dropped.

    The file loses its name at once, so its space is free again when the copy is.
    """
    has_gaps = torch.empty_like(tensor, device="meta").stride() != tensor.stride()
    tensor = tensor.detach().contiguous() if has_gaps else tensor.detach()
    path = folder / f".spill-{uuid4().hex}.tmp"
    try:
        tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().tofile(path)
        mapped = torch.from_file(str(path), size=tensor.numel(), dtype=tensor.dtype)
    finally:
        with suppress(OSError):  # Windows cannot delete a mapped file, so the next writer does.
            path.unlink()
    return mapped.as_strided(tensor.shape, tensor.stride())


def activations_spilled(model: nn.Module, folder: Path) -> AbstractContextManager[None]:
    """Keep what a backward pass needs in files, which is faster than computing it again."""
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def pack(tensor: Tensor) -> Tensor:
        is_large = tensor.is_cpu and tensor.nbytes >= _LEAST_BYTES
        is_activation = is_large and tensor.untyped_storage().data_ptr() not in weights
        return on_disk(tensor, folder) if is_activation else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


def map_quantized_weights(model: nn.Module, folder: Path) -> None:
    """Move the quantized weights to files, so that they take no memory while others are tried."""
    for module in model.modules():
        for name in row_names(module):
            setattr(module, name, on_disk(getattr(module, name), folder))


def trimming(items: Iterable[Any], label: str) -> Iterator[Any]:
    """`progress`, which gives freed memory back after each item.

    glibc keeps it otherwise, and small lasting objects split it up, so it grows with the data.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    for item in progress(items, label):
        yield item
        if trim:
            trim(0)
