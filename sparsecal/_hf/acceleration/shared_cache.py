"""Lets the engine write into a KV cache of transformers.

A `DynamicCache` copies all its keys and values at every token. Here they move once into the
engine's `KVCache`, and after each token the `DynamicCache` gets longer views of that memory. It
stays an ordinary cache: if other code replaces its tensors, it is no longer in sync with the
engine's, and is copied again at the next step.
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

# These kinds of cache layer hold nothing but keys, values and a count of tokens.
_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}


class SharedCache:
    """The engine's side of one `DynamicCache`.

    Attributes:
        kv_cache: The engine's cache, which owns the memory.
        cos_sin: RoPE's table for each of the next positions, by position.
    """

    def __init__(self, layers: list[Any], decoder: Decoder) -> None:
        """Copy the keys and values of a `DynamicCache`'s `layers` into a new `KVCache`."""
        empty, self._head_size = layers[0].keys.new_empty(0), decoder.head_size

        def zeros(shape: tuple[int, ...]) -> Tensor:
            # An inference tensor could not be written to outside inference mode.
            with torch.inference_mode(False):
                return empty.new_zeros(shape)

        self.device, self.kv_cache = empty.device, KVCache(decoder, zeros, [*map(_window, layers)])
        keys = [layer.keys[0].detach() for layer in layers]
        values = [layer.values[0].detach() for layer in layers]
        self.kv_cache.take(layers[0].get_seq_length(), keys, values)
        self.cos_sin: dict[int, Any] = {}
        self._synced_tensors = _tensors_in(layers)

    def step(self, engine: Any, token: int, cos_sin: Tensor, dense: int) -> Tensor:
        """Add one token with a CPU or GPU engine, and return the fp32 logits that follow it.

        The token is not masked if `dense` is above 0.
        """
        if isinstance(engine, Engine):
            return torch.from_numpy(engine.run([token], self.kv_cache, cos_sin.numpy(), dense))
        return engine.run([token], self.kv_cache, cos_sin, dense)

    def prefill(self, engine: Engine, tokens: list[int], cos_sin: Tensor, dense: int) -> Tensor:
        """Add a prompt whose first `dense` tokens are not masked, and return its last logits."""
        logits = engine.run(tokens, self.kv_cache, cos_sin.numpy(), dense, is_prompt=True)
        return torch.from_numpy(logits)

    def is_in_sync(self, layers: list[Any]) -> bool:
        """Say whether the layers still hold the very tensors that they held at the last sync."""
        current, synced = _tensors_in(layers), self._synced_tensors
        return len(current) == len(synced) and all(map(is_, current, synced))

    def update_views(self, layers: list[Any]) -> None:
        """Give each layer views of its keys and values, as [1, kv heads, tokens, head size]."""
        for group in self.kv_cache.cache_groups:
            slots = slice(group.oldest, group.filled)
            keys = group.keys[:, None, :, :, slots].mT.unbind()
            values = group.values[:, None, :, slots, : self._head_size].unbind()
            for block, block_keys, block_values in zip(group.blocks, keys, values, strict=True):
                layers[block].keys, layers[block].values = block_keys, block_values
                if group.window:
                    layers[block].cumulative_length = self.kv_cache.tokens
        self._synced_tensors = _tensors_in(layers)


def _window(layer: Any) -> int | None:
    """Return a cache layer's sliding window, which is one more than the tokens that it keeps."""
    return layer.sliding_window if layer.is_sliding else None


def _tensors_in(layers: list[Any]) -> list[Tensor]:
    return [layer.keys for layer in layers] + [layer.values for layer in layers]


def add_empty_layers(cache: Any, decoder: Decoder) -> None:
    """Give a new `DynamicCache` one layer for each block, with no tokens in it."""
    empty = decoder.norm.gains.new_empty(1, decoder.kv_heads, 0, decoder.head_size)
    for block in range(len(decoder.blocks)):
        cache.update(empty, empty, block)
        cache.layers[block].keys = cache.layers[block].values = empty


def cache_fallback_reason(cache: Any, decoder: Decoder | None = None) -> str | None:
    """Say why the engine cannot share a cache, or return None.

    Without a decoder only the cache's type is checked, and not what the cache holds.
    """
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
    # Layers with the same window share one array in the engine, so they must hold as many tokens.
    tokens_by_window = {_window(layer): layer.keys.shape[2] for layer in cache.layers}
    for layer in cache.layers:
        shape = 1, decoder.kv_heads, tokens_by_window[_window(layer)], decoder.head_size
        expected = shape, decoder.norm.gains.dtype, decoder.norm.gains.device
        if any((t.shape, t.dtype, t.device) != expected for t in (layer.keys, layer.values)):
            return "the cache has another shape, dtype or device than the model"
    return None


@contextmanager
def substituting(cache: Any, keys: Tensor, values: Tensor) -> Iterator[list[Tensor]]:
    """Make a cache store `keys[layer]` and `values[layer]` in place of those that a model gives it.

    Yields:
        A list that collects the model's own: every layer's keys, and then every layer's values.
    """
    replaced: list[Tensor] = []

    def update(new_keys: Tensor, new_values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        replaced.insert(len(replaced) // 2, new_keys)
        replaced.append(new_values)
        return type(cache).update(cache, keys[layer], values[layer], layer, *args, **kwargs)

    cache.update = update
    try:
        yield replaced
    finally:
        del cache.update
