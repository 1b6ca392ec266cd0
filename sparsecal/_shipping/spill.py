"""Keeps large tensors in a temporary file, so that `ship` does not hold them in memory."""

import ctypes
import mmap
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from weakref import WeakSet, finalize

import torch
from torch import Tensor, nn

from sparsecal._hf.rounded import row_names
from sparsecal._progress import progress

_LEAST_BYTES = 1 << 18  # a smaller activation is not worth a trip to the file


def _memory_of(tensor: Tensor) -> Any:
    return (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())


class Spilled:
    """Stands for one tensor in the file."""

    def __init__(self, spill: "Spill", tensor: Tensor) -> None:
        self._spill, self.offset, self._like = spill, spill.file.tell(), tensor.to("meta")

    def read(self) -> Tensor:
        tensor = torch.empty_like(self._like, device="cpu")
        self._spill.file.seek(self.offset)
        self._spill.file.readinto(_memory_of(tensor))
        return tensor


class Spill:
    """The file has no name, so not even a kill leaves it behind."""

    def __init__(self, folder: Path) -> None:
        self.file = TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as its tensors)
        self._held: WeakSet[Spilled] = WeakSet()
        self._end = 0
        finalize(self, self.file.close)

    def put(self, tensor: Tensor) -> Spilled:
        """A CPU tensor with no gaps. Once all earlier ones are dropped, it takes their room."""
        self.file.seek(self._end if self._held else 0)
        self._held.add(spilled := Spilled(self, tensor))
        self.file.write(_memory_of(tensor))
        self._end = -(-self.file.tell() // mmap.PAGESIZE) * mmap.PAGESIZE
        return spilled


@contextmanager
def activations_spilled(model: nn.Module, folder: Path) -> Iterator[None]:
    """What a backward pass needs waits in a file. That is faster than working it out again."""
    spill, weights = Spill(folder), {w.untyped_storage().data_ptr() for w in model.parameters()}

    def pack(tensor: Tensor) -> Tensor | Spilled:
        is_large = tensor.is_cpu and tensor.nbytes >= _LEAST_BYTES
        if not is_large or tensor.untyped_storage().data_ptr() in weights:
            return tensor.detach()
        has_gaps = torch.empty_like(tensor, device="meta").stride() != tensor.stride()
        return spill.put(tensor.detach().contiguous() if has_gaps else tensor.detach())

    def unpack(kept: Any) -> Tensor:
        return kept.read() if isinstance(kept, Spilled) else kept

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield


def map_rounded_weights(model: nn.Module, folder: Path) -> None:
    """Move them to a mapped file, whose pages the system can drop while another width is tried."""
    spill, places = Spill(folder), [(m, name) for m in model.modules() for name in row_names(m)]
    written = [spill.put(getattr(*place)) for place in places]
    spill.file.flush()
    if places:
        memory = torch.frombuffer(mmap.mmap(spill.file.fileno(), 0), dtype=torch.uint8)
        for (module, name), spilled in zip(places, written, strict=True):
            old = getattr(module, name)
            setattr(module, name, memory[spilled.offset :][: old.numel()].view(old.shape))


def trimming(items: Iterable[Any], label: str) -> Iterator[Any]:
    """`progress`, which gives freed memory back after each item.

    glibc keeps it otherwise, and small lasting objects split it up, so it grows with the data.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    for item in progress(items, label):
        yield item
        if trim:
            trim(0)
