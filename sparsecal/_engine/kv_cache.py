"""The KV cache of one sequence, and its recurrent states, in the layouts that the kernels read.

Keys and values can be cut back to any length. A recurrent state cannot, so a cache that has one
goes back only to a checkpoint: a copy of the states that it took at an earlier length.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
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
# The row of a recurrent block has the addresses of its two states instead.
CONV_STATE, DELTA_STATE = range(2)
# A cache keeps this many checkpoints. The server takes two for each prompt.
_MAX_CHECKPOINTS = 2

# This has, by the index of each recurrent block, the last inputs of its convolution [channels,
# width] in the model's dtype, and then the fp32 state of its delta rule if it has one.
States = dict[int, list[Array]]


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
        cache_groups: One `CacheGroup` for each distinct window of the blocks with attention.
        states: The states of the recurrent blocks, which the kernels update in place.
    """

    def __init__(
        self,
        decoder: Decoder,
        zeros: Callable[[tuple[int, ...]], Array],
        windows: Sequence[int | None] | None = None,
        states: States | None = None,
    ) -> None:
        """Create an empty cache.

        Args:
            decoder: The model.
            zeros: A function that takes a shape, and returns zeros in the model's dtype.
            windows: For each block, the sliding window to keep, or None to keep every token. The
                default is the blocks' own windows.
            states: The arrays to keep the recurrent states in. The default is new zeros.
        """
        self.tokens = 0
        self._decoder, self._zeros = decoder, zeros
        windows = [block.window for block in decoder.blocks] if windows is None else windows
        attending = {i: kept for i, kept in enumerate(windows) if not decoder.blocks[i].recurrence}
        self.cache_groups = []
        for window in dict.fromkeys(attending.values()):
            blocks = [index for index, kept in attending.items() if kept == window]
            self.cache_groups.append(CacheGroup(blocks, window, *self._allocate(len(blocks), 0)))
        self._slots = np.zeros((len(windows), 5), np.int64)
        self._checkpoints: dict[int, States] = {}
        self._use_states(self._zero_states() if states is None else states)
        # A token attends to the shorter of the model's window and the one that the cache keeps.
        model_windows = [block.window or _NO_WINDOW for block in decoder.blocks]
        self._windows = np.minimum(model_windows, [window or _NO_WINDOW for window in windows])

    def take(self, tokens: int, keys: Mapping[int, Array], values: Mapping[int, Array]) -> None:
        """Fill this empty cache with a copy of another cache's keys and values.

        Args:
            tokens: The length of the sequence.
            keys: By the index of each block that has attention, the keys of the last tokens,
                [KV heads, kept tokens, head size].
            values: The values, in the same form.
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

    def checkpoint(self) -> None:
        """Keep a copy of any recurrent states, so that the cache can return to this length."""
        if self.states:
            self._checkpoints[self.tokens] = deepcopy(self.states)
            self._checkpoints = dict(sorted(self._checkpoints.items())[-_MAX_CHECKPOINTS:])

    def reusable_length(self, tokens: int) -> int:
        """Return the longest length, of at most `tokens`, that `trim` and `copy` can give."""
        if tokens >= self.tokens or not self.states:
            return min(tokens, self.tokens)
        return max((length for length in self._checkpoints if length <= tokens), default=0)

    def trim(self, tokens: int) -> None:
        """Shorten the sequence. The cache must have one group, which has dropped no token.

        Args:
            tokens: The most tokens to keep, from the start of the sequence. The new length is
                their `reusable_length`.
        """
        (group,), length = self.cache_groups, self.reusable_length(tokens)
        assert group.filled == self.tokens
        if length < self.tokens:
            self._use_states(self._copy_of_states(length))
        self._checkpoints = self._checkpoints_up_to(length)
        self.tokens = group.filled = length

    def copy(self, tokens: int) -> "KVCache":
        """Copy the start of the sequence. The cache must be one that `trim` accepts.

        Args:
            tokens: The most tokens to copy. The copy has their `reusable_length`.

        Returns:
            A new cache of those tokens, which has no sliding window.
        """
        (group,), length = self.cache_groups, self.reusable_length(tokens)
        windows, head_size = [None] * len(self._slots), self._decoder.head_size
        copy = KVCache(self._decoder, self._zeros, windows, self._copy_of_states(length))
        keys = dict(zip(group.blocks, group.keys[..., :length].mT, strict=True))
        values = dict(zip(group.blocks, group.values[:, :, :length, :head_size], strict=True))
        copy.take(length, keys, values)
        # Nothing writes to a checkpoint, so the two caches can share theirs.
        copy._checkpoints = self._checkpoints_up_to(length)
        return copy

    def _checkpoints_up_to(self, tokens: int) -> dict[int, States]:
        return {length: states for length, states in self._checkpoints.items() if length <= tokens}

    def _copy_of_states(self, length: int) -> States:
        """Return new arrays with the recurrent states at a reusable length."""
        known = self.states if length == self.tokens else self._checkpoints.get(length)
        return deepcopy(known) or self._zero_states()

    def _zero_states(self) -> States:
        """Return the recurrent states of an empty sequence."""
        states = {}
        for block, (weight, _, rule) in self._decoder.recurrences.items():
            delta_states = [np.zeros(rule.state_shape, np.float32)] if rule else []
            states[block] = [self._zeros(tuple(weight.shape)), *delta_states]
        return states

    def _use_states(self, states: States) -> None:
        self.states = states
        for block, arrays in states.items():
            self._slots[block, : len(arrays)] = [address_of(array) for array in arrays]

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
