"""The keys and values of one sequence, in the layout that attention reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from sparsecal._engine.decoder import Array, Decoder, address_of
from sparsecal._jit.simd import LANES

_SPARE_SLOTS = 128
# The columns of `KVCache.places`. A token attends to the slots from FIRST to its own.
KEYS, VALUES, CAPACITY, SLOT, FIRST = range(5)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


@dataclass
class CacheGroup:
    """The keys and values of all the blocks that keep the same number of tokens."""

    blocks: list[int]
    window: int | None  # a sliding window, which needs `window - 1` earlier tokens; or None
    keys: Array  # [blocks, kv heads, head size, capacity]
    values: Array  # [blocks, kv heads, capacity, head size rounded up to whole vectors]
    filled: int = 0  # slots

    @property
    def oldest(self) -> int:
        """The first slot that a later token may need."""
        return max(self.filled + 1 - self.window, 0) if self.window else 0


class KVCache:
    """It grows as needed. A block with a sliding window holds little more than that window."""

    def __init__(
        self,
        decoder: Decoder,
        zeros: Callable[[tuple[int, ...]], Array],
        kept: Sequence[int | None] | None = None,
    ) -> None:
        """`zeros` makes an array. `kept` has a window for each block, if not the block's own."""
        self.tokens = 0  # that the sequence has had
        self._decoder, self._zeros = decoder, zeros
        kept = [block.window for block in decoder.blocks] if kept is None else kept
        self.cache_groups = []
        for window in dict.fromkeys(kept):
            blocks = [at for at, each in enumerate(kept) if each == window]
            self.cache_groups.append(CacheGroup(blocks, window, *self._arrays(len(blocks), 0)))
        self._places = np.zeros((len(kept), 5), np.int64)
        pairs = zip(decoder.blocks, kept, strict=True)
        self._windows = np.array([min(b.window or 1 << 62, own or 1 << 62) for b, own in pairs])

    def take(self, tokens: int, keys: Sequence[Array], values: Sequence[Array]) -> None:
        """Start from another cache's. Each block's are [kv heads, the last tokens, head size]."""
        self.tokens, size = tokens, self._decoder.head_size
        for cache_group in self.cache_groups:
            self._move(cache_group, held := keys[cache_group.blocks[0]].shape[1])
            for at, block in enumerate(cache_group.blocks):
                cache_group.keys[at, :, :, :held] = keys[block].mT
                cache_group.values[at, :, :held, :size] = values[block]
            cache_group.filled = held

    def places(self, count: int = 1) -> np.ndarray:
        """Make room for so many more tokens, and say where each block's next one goes."""
        for cache_group in self.cache_groups:
            # A kernel reads whole vectors, past the last token.
            if cache_group.filled + count + LANES > cache_group.values.shape[2]:
                self._move(cache_group, count)
            self._places[cache_group.blocks, SLOT] = cache_group.filled
        np.maximum(self._places[:, SLOT] + 1 - self._windows, 0, out=self._places[:, FIRST])
        return self._places

    def advance(self, count: int = 1) -> None:
        """Count the tokens that have just been written."""
        self.tokens += count
        for cache_group in self.cache_groups:
            cache_group.filled += count

    @property
    def capacity(self) -> int:
        """How many tokens its memory would hold."""
        return max(cache_group.values.shape[2] for cache_group in self.cache_groups)

    def trim(self, tokens: int) -> None:
        """Forget all but so many first tokens. No block may have dropped any to its window."""
        (cache_group,) = self.cache_groups
        assert cache_group.filled == self.tokens
        self.tokens = cache_group.filled = min(tokens, self.tokens)

    def copy(self, tokens: int) -> "KVCache":
        """Of so many first tokens, as `trim` would leave them."""
        twin, (cache_group,) = (
            KVCache(self._decoder, self._zeros, [None] * len(self._places)),
            self.cache_groups,
        )
        size = self._decoder.head_size
        twin.take(
            tokens, cache_group.keys[..., :tokens].mT, cache_group.values[:, :, :tokens, :size]
        )
        return twin

    def _move(self, cache_group: CacheGroup, count: int) -> None:
        """Into new arrays, since others may still hold views of the old ones."""
        held = slice(cache_group.oldest, cache_group.filled)
        size = cache_group.filled - cache_group.oldest
        spare = (size + count) // 16 + min(_SPARE_SLOTS, (cache_group.window or 1 << 62) // 2)
        # An odd count of vectors, or the rows of keys would compete for the same cache lines.
        capacity = _round_up(size + count + spare, 2 * LANES) + LANES
        keys, values = self._arrays(len(cache_group.blocks), capacity)
        keys[..., :size], values[:, :, :size] = (
            cache_group.keys[..., held],
            cache_group.values[:, :, held],
        )
        cache_group.keys, cache_group.values, cache_group.filled = keys, values, size
        for block, own_keys, own_values in zip(cache_group.blocks, keys, values, strict=True):
            self._places[block, :SLOT] = address_of(own_keys), address_of(own_values), capacity

    def _arrays(self, blocks: int, capacity: int) -> tuple[Array, Array]:
        heads, size = self._decoder.kv_heads, self._decoder.head_size
        shapes = (blocks, heads, size, capacity), (blocks, heads, capacity, _round_up(size, LANES))
        return self._zeros(shapes[0]), self._zeros(shapes[1])
