"""Room for a cache's keys and values to grow in place, in the layout that a step reads.

A DynamicCache copies all its keys and values at every token. Here they move once into `Slots`, and
after each token the cache gets longer views of them. It stays an ordinary cache: whoever replaces
its tensors makes it part from its slots.
"""

from operator import is_
from typing import Any

import torch
from torch import Tensor

from sparsecal._hf.calls import fill_layers, is_plain_dynamic, kept_by, tensors_in
from sparsecal._hf.describe import Decoder
from sparsecal._jit.simd import LANES

_SPARE_SLOTS = 256
_TURNS_AHEAD = 64


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Slots:
    """The keys and values of one cache. Every block's newest token is in slot `filled - 1`."""

    def __init__(self, layers: list[Any], decoder: Decoder) -> None:
        self._size = size = decoder.head_size
        self._decoder = decoder
        self._turns: dict[int, Tensor] = {}
        held = [layer.keys.shape[2] for layer in layers]
        self.filled = max(held)
        self._forgotten = layers[0].get_seq_length() - self.filled  # by sliding windows
        self._oldest = [self.filled - count for count in held]
        self._kept = list(map(kept_by, layers))
        self._windows = [block.window for block in decoder.blocks]
        self._slides = any(self._kept) or any(self._windows) or any(self._oldest)
        # An odd count of vectors, or the rows of keys would compete for the same cache lines.
        self.capacity = _round_up(self.filled * 5 // 4 + _SPARE_SLOTS, 2 * LANES) + LANES
        blocks, like = (len(layers), decoder.kv_heads), decoder.norm.gains
        with torch.inference_mode(False):
            self.keys = like.new_zeros(*blocks, size, self.capacity)
            self.values = like.new_zeros(*blocks, self.capacity, _round_up(size, LANES))
        self._shown = self._views()
        for view, tensor in zip(self._shown, tensors_in(layers), strict=True):
            view.copy_(tensor)

    @property
    def tokens(self) -> int:
        """How many tokens the sequence has had."""
        return self._forgotten + self.filled

    def serves(self, layers: list[Any]) -> bool:
        """Whether the layers still hold what they were last given, and one more token fits."""
        held = tensors_in(layers)
        has_room = self.filled + LANES < self.capacity  # a kernel reads whole vectors, past the end
        return has_room and len(held) == len(self._shown) and all(map(is_, held, self._shown))

    def advance(self, layers: list[Any]) -> None:
        """Count the token that a step has just written, and show it in the cache."""
        self.filled += 1
        self._shown = self._views()
        fill_layers(layers, self._shown, self.tokens)

    def turns_at(self, position: int, is_next: bool) -> Tensor:
        """RoPE's turns. From one token of `generate` to the next, a run of them is kept."""
        if not is_next or position not in self._turns:
            table = self._decoder.turns(position, _TURNS_AHEAD if is_next else 1)
            self._turns = dict(enumerate(table, position))
        return self._turns[position]

    def firsts(self) -> list[int]:
        """For each block, the first slot that the next token attends to."""
        if not self._slides:
            return self._oldest
        return [self._first(at, self._kept[at], each) for at, each in enumerate(self._windows)]

    def _views(self) -> list[Tensor]:
        """Every block's keys, and then its values: each [1, kv heads, tokens, head size]."""
        keys = self.keys[:, None, :, :, : self.filled].mT
        views = [*keys.unbind(), *self.values[:, None, :, : self.filled, : self._size].unbind()]
        if not self._slides:
            return views
        firsts = [self._first(at, kept) for at, kept in enumerate(self._kept)]
        return [view[:, :, first:] for view, first in zip(views, 2 * firsts, strict=True)]

    def _first(self, index: int, *windows: int | None) -> int:
        return max([self._oldest[index], *(self.filled + 1 - each for each in windows if each)])


def cache_obstacle(cache: Any, decoder: Decoder | None = None) -> str | None:
    """Why this cache cannot be moved into `Slots`, or None. With no decoder, by its kind."""
    if not is_plain_dynamic(cache):
        return f"its cache, a {type(cache).__name__}, does more than grow, or keeps drafted tokens"
    if decoder is None:
        return None
    lengths = {layer.get_seq_length() for layer in cache.layers}
    if len(cache.layers) != len(decoder.blocks) or len(lengths) > 1 or 0 in lengths:
        return "the cache is empty, or its layers differ in length"
    expected = (1, decoder.kv_heads, decoder.head_size), decoder.dtype, decoder.device
    for held in tensors_in(cache.layers):
        if ((*held.shape[:2], *held.shape[3:]), held.dtype, held.device) != expected:
            return "the cache has another shape, dtype or device than the model"
    return None
