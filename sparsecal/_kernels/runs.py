"""Loops over sorted runs of (key, count). They run for every layer at every file update."""

import numpy as np
from numba import njit

BLOCK = 128  # nearly all of a table is empty, and a block is skipped with a few vector loads


@njit(cache=True, nogil=True)
def is_occupied(block: np.ndarray) -> bool:
    seen = block[0]
    for i in range(len(block)):
        seen |= block[i]
    return seen != 0


@njit(cache=True, nogil=True)
def drain(bins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices and counts of the occupied bins, which are set back to zero."""
    starts = [at for at in range(0, len(bins), BLOCK) if is_occupied(bins[at : at + BLOCK])]
    indices = np.empty(len(starts) * BLOCK, np.uint32)
    counts = np.empty(len(starts) * BLOCK, np.int64)
    size = np.uint64(0)
    for start in starts:
        block = bins[start : start + BLOCK]
        for i in range(len(block)):
            indices[size], counts[size] = start + i, block[i]
            size += np.uint64(block[i] != 0)
        block[:] = 0
    return indices[:size], counts[:size]


@njit(cache=True, nogil=True)
def merge(
    left: np.ndarray, left_counts: np.ndarray, right: np.ndarray, right_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The union of two runs, with the counts of equal keys added."""
    keys = np.empty(len(left) + len(right), np.uint32)
    counts = np.empty(len(keys), np.int64)
    i = j = size = 0
    while i < len(left) or j < len(right):
        from_left = j == len(right) or (i < len(left) and left[i] <= right[j])
        from_right = i == len(left) or (j < len(right) and right[j] <= left[i])
        keys[size] = left[i] if from_left else right[j]
        counts[size] = (left_counts[i] if from_left else 0) + (right_counts[j] if from_right else 0)
        i, j, size = i + from_left, j + from_right, size + 1
    return keys[:size].copy(), counts[:size].copy()


@njit(cache=True, nogil=True)
def index_of_kth_largest(counts: np.ndarray, k: int) -> int:
    for i in range(len(counts) - 1, 0, -1):
        k -= counts[i]
        if k <= 0:
            return i
    return 0
