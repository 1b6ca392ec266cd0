"""The KV cache of one sequence, in the layout that the attention kernels read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sparsecal._engine.decoder import Array, Decoder, address_of
from sparsecal._jit.simd import LANES

# A cache that grows gets this many spare slots, plus a sixteenth of its size, so that it is seldom
# copied. A small sliding window gets fewer.
_SPARE_SLOTS = 128
# No sequence is this long, so this stands for the lack of a sliding window.
_NO_WINDOW = 1 << 62
# A slot mapping has a row for each block, with these columns:
#   KEYS, VALUES  the addresses of the block's keys and values
#   CAPACITY      the number of slots that those arrays have
#   SLOT          the slot that the next token goes into
#   FIRST_SLOT    the first slot that the next token attends to
KEYS, VALUES, CAPACITY, SLOT, FIRST_SLOT = range(5)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass
class CacheGroup:
    """The keys and values of all the blocks that keep the same number of tokens.

    Attributes:
        blocks: The indices of the blocks.
        window: A sliding window, for which `window - 1` earlier tokens are kept, or None for all.
        keys: [blocks, KV heads, head size, capacity].
        values: [blocks, KV heads, capacity, head size padded to a multiple of `LANES`].
        filled: The number of slots in use, including any that have left the window.
    """

    blocks: list[int]
    window: int | None
    keys: Array
    values: Array
    filled: int = 0

    @property
    def oldest(self) -> int:
        """Return the first slot that a later token may still attend to."""
        return max(self.filled + 1 - self.window, 0) if self.window else 0


class KVCache:
    """A KV cache that grows as needed. A block with a sliding window keeps little more than that.

    Attributes:
        tokens: The length of the sequence, including any tokens that a window has dropped.
        cache_groups: One `CacheGroup` for each distinct window.
    """

    def __init__(
        self,
        decoder: Decoder,
        zeros: Callable[[tuple[int, ...]], Array],
        windows: Sequence[int | None] | None = None,
    ) -> None:
        """Create an empty cache.

        Args:
            decoder: The model.
            zeros: A function that takes a shape, and returns zeros in the model's dtype.
            windows: For each block, the sliding window to keep, or None to keep every token. The
                default is the blocks' own windows.
        """
        self.tokens = 0
        self._decoder, self._zeros = decoder, zeros
        windows = [block.window for block in decoder.blocks] if windows is None else windows
        self.cache_groups = []
        for window in dict.fromkeys(windows):
            blocks = [index for index, kept in enumerate(windows) if kept == window]
            self.cache_groups.append(CacheGroup(blocks, window, *self._allocate(len(blocks), 0)))
        self._slots = np.zeros((len(windows), 5), np.int64)
        # A token attends to the shorter of the model's window and the one that the cache keeps.
        model_windows = [block.window or _NO_WINDOW for block in decoder.blocks]
        self._windows = np.minimum(model_windows, [window or _NO_WINDOW for window in windows])

    def take(self, tokens: int, keys: Sequence[Array], values: Sequence[Array]) -> None:
        """Fill this empty cache with a copy of another cache's keys and values.

        Args:
            tokens: The length of the sequence.
            keys: For each block, the keys of the last tokens, [KV heads, kept tokens, head size].
            values: For each block, the values, in the same shape.
        """
        self.tokens, head_size = tokens, self._decoder.head_size
        for group in self.cache_groups:
            count = keys[group.blocks[0]].shape[1]
            self._grow(group, count)
            for index, block in enumerate(group.blocks):
                group.keys[index, :, :, :count] = keys[block].mT
                group.values[index, :, :count, :head_size] = values[block]
            group.filled = count

    def slot_mapping(self, count: int = 1) -> np.ndarray:
        """Make room for more tokens, and say where each block stores the first of them.

        Args:
            count: The number of tokens to make room for.

        Returns:
            int64 [blocks, 5], with the columns from `KEYS` to `FIRST_SLOT`. The next call
            overwrites this array.
        """
        for group in self.cache_groups:
            # The kernels read whole vectors, which may reach `LANES` slots past the last token.
            if group.filled + count + LANES > group.values.shape[2]:
                self._grow(group, count)
            self._slots[group.blocks, SLOT] = group.filled
        np.maximum(self._slots[:, SLOT] + 1 - self._windows, 0, out=self._slots[:, FIRST_SLOT])
        return self._slots

    def advance(self, count: int = 1) -> None:
        """Record that a kernel has written `count` more tokens."""
        self.tokens += count
        for group in self.cache_groups:
            group.filled += count

    @property
    def capacity(self) -> int:
        """Return the number of slots that are allocated in the largest group."""
        return max(group.values.shape[2] for group in self.cache_groups)

    def trim(self, tokens: int) -> None:
        """Shorten the sequence. The cache must have one group, which has dropped no token.

        Args:
            tokens: The most tokens to keep, from the start of the sequence.
        """
        (group,) = self.cache_groups
        assert group.filled == self.tokens
        self.tokens = group.filled = min(tokens, self.tokens)

    def copy(self, tokens: int) -> "KVCache":
        """Copy the start of the sequence. The cache must be one that `trim` accepts.

        Args:
            tokens: The number of tokens to copy.

        Returns:
            A new cache of those tokens, which has no sliding window.
        """
        (group,), head_size = self.cache_groups, self._decoder.head_size
        copy = KVCache(self._decoder, self._zeros, [None] * len(self._slots))
        copy.take(tokens, group.keys[..., :tokens].mT, group.values[:, :, :tokens, :head_size])
        return copy

    def _grow(self, group: CacheGroup, count: int) -> None:
        """Move the tokens that are still needed into arrays that have room for `count` more.

        The arrays are always new ones, since transformers' cache may hold views of the old ones.
        """
        kept, size = slice(group.oldest, group.filled), group.filled - group.oldest
        spare = (size + count) // 16 + min(_SPARE_SLOTS, (group.window or _NO_WINDOW) // 2)
        # With an even number of vectors, the rows of keys would compete for the same cache lines.
        capacity = _round_up(size + count + spare, 2 * LANES) + LANES
        keys, values = self._allocate(len(group.blocks), capacity)
        keys[..., :size], values[:, :, :size] = group.keys[..., kept], group.values[:, :, kept]
        group.keys, group.values, group.filled = keys, values, size
        for block, block_keys, block_values in zip(group.blocks, keys, values, strict=True):
            self._slots[block, :SLOT] = address_of(block_keys), address_of(block_values), capacity

    def _allocate(self, blocks: int, capacity: int) -> tuple[Array, Array]:
        """Return zeroed keys and values for a `CacheGroup`."""
        heads, head_size = self._decoder.kv_heads, self._decoder.head_size
        keys = self._zeros((blocks, heads, head_size, capacity))
        return keys, self._zeros((blocks, heads, capacity, _round_up(head_size, LANES)))
