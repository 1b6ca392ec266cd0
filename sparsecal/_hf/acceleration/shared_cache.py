"""Lets the engine write into one of transformers' caches of keys and values.

A DynamicCache copies all its keys and values at every token. Here they move once into a `KVCache`,
and after each token the DynamicCache gets longer views of them. It stays an ordinary cache: whoever
replaces its tensors makes it part from the engine's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import Tensor

from sparsecal._engine.decoder import Decoder
from sparsecal._engine.engine import Engine
from sparsecal._engine.kv_cache import KVCache

_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}


class SharedCache:
    def __init__(self, layers: list[Any], decoder: Decoder) -> None:
        like, self._size = layers[0].keys.new_empty(0), decoder.head_size

        def zeros(shape: tuple[int, ...]) -> Tensor:
            with torch.inference_mode(False):
                return like.new_zeros(shape)

        self.device, self.own = like.device, KVCache(decoder, zeros, list(map(_kept_by, layers)))
        keys, values = ([each[0].detach() for each in half] for half in _halves(layers))
        self.own.take(layers[0].get_seq_length(), keys, values)
        self.cos_sin: dict[int, Any] = {}  # RoPE's, for the next positions
        self._shown = _tensors_in(layers)

    def step(self, engine: Any, token: int, cos_sin: Tensor, dense: int) -> Tensor:
        """Let either kind of engine add one token, and return the fp32 logits that follow it."""
        if isinstance(engine, Engine):
            return torch.from_numpy(engine.run([token], self.own, cos_sin.numpy(), dense))
        return engine.run([token], self.own, cos_sin, dense)

    def prefill(self, engine: Engine, tokens: list[int], cos_sin: Tensor, dense: int) -> Tensor:
        return torch.from_numpy(
            engine.run(tokens, self.own, cos_sin.numpy(), dense, is_prompt=True)
        )

    def serves(self, layers: list[Any]) -> bool:
        """Whether the layers still hold what they were last given."""
        held = _tensors_in(layers)
        return len(held) == len(self._shown) and all(map(is_, held, self._shown))

    def show_in(self, layers: list[Any]) -> None:
        """Give each layer views of its keys and values: [1, kv heads, tokens, head size]."""
        for cache_group in self.own.cache_groups:
            held = slice(cache_group.oldest, cache_group.filled)
            keys = cache_group.keys[:, None, :, :, held].mT.unbind()
            values = cache_group.values[:, None, :, held, : self._size].unbind()
            for block, own_keys, own_values in zip(cache_group.blocks, keys, values, strict=True):
                layers[block].keys, layers[block].values = own_keys, own_values
                if cache_group.window:
                    layers[block].cumulative_length = self.own.tokens
        self._shown = _tensors_in(layers)


def _kept_by(layer: Any) -> int | None:
    """A sliding layer's window, which is one more than the tokens that it keeps."""
    return layer.sliding_window if layer.is_sliding else None


def _halves(layers: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
    return [layer.keys for layer in layers], [layer.values for layer in layers]


def _tensors_in(layers: list[Any]) -> list[Tensor]:
    keys, values = _halves(layers)
    return keys + values


def begin_sharing(cache: Any, decoder: Decoder) -> None:
    """Give a new cache its layers, with no token in them."""
    nothing = decoder.norm.gains.new_empty(1, decoder.kv_heads, 0, decoder.head_size)
    for block in range(len(decoder.blocks)):
        cache.update(nothing, nothing, block)
        cache.layers[block].keys = cache.layers[block].values = nothing


def cache_fallback_reason(cache: Any, decoder: Decoder | None = None) -> str | None:
    """Why this cache cannot be shared, or None. With no decoder, by its kind alone."""
    if (
        type(cache).__name__ != "DynamicCache"
        or cache.offloading
        or not {type(layer).__name__ for layer in cache.layers} <= _PLAIN_LAYERS
        or any(getattr(layer, "record_past", False) for layer in cache.layers)
    ):
        return f"its cache, a {type(cache).__name__}, does more than grow, or keeps drafted tokens"
    if decoder is None:
        return None
    lengths = {layer.get_seq_length() for layer in cache.layers}
    if len(cache.layers) != len(decoder.blocks) or len(lengths) > 1:
        return "the cache is empty, or its layers differ in length"
    if any(layer.keys is None for layer in cache.layers):
        return "the cache is empty"
    like, held = decoder.norm.gains, {_kept_by(each): each.keys.shape[2] for each in cache.layers}
    for layer in cache.layers:
        shape = 1, decoder.kv_heads, held[_kept_by(layer)], decoder.head_size
        for each in (layer.keys, layer.values):
            if (each.shape, each.dtype, each.device) != (shape, like.dtype, like.device):
                return "the cache has another shape, dtype or device than the model"
    return None


@contextmanager
def substituting(cache: Any, keys: Tensor, values: Tensor) -> Iterator[list[Tensor]]:
    """The cache takes `keys[layer]` and `values[layer]` in place of those that a model gives it.

    The list gets the model's own: every layer's keys, and then every layer's values.
    """
    given: list[Tensor] = []

    def update(own_keys: Tensor, own_values: Tensor, layer: int, *more: Any, **named: Any) -> Any:
        given.insert(len(given) // 2, own_keys)
        given.append(own_values)
        return type(cache).update(cache, keys[layer], values[layer], layer, *more, **named)

    cache.update = update
    try:
        yield given
    finally:
        del cache.update
