"""Gives the memory of weights back to the operating system."""

import ctypes
import mmap
import sys

from torch import Tensor

# This advice makes Linux reclaim pages and keep their contents. Python's `mmap` has no name for it.
_MADV_PAGEOUT = 21


def release(tensor: Tensor) -> None:
    """Give back the memory of a weight that is not needed for now. Its values stay readable.

    transformers maps a checkpoint's file into memory. Each page that was read would count as this
    process's until the last tensor of that file is gone, which adds up to a whole 16-bit model.

    Args:
        tensor: The weight. Nothing happens unless it is on the CPU of a Linux machine.
    """
    if sys.platform == "linux" and tensor.is_cpu:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        size = tensor.data_ptr() + tensor.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), _MADV_PAGEOUT)
