"""Lets the engine write into a KV cache of transformers.

A `DynamicCache` copies all its keys and values at every token. Here they move once into the
engine's `KVCache`, and after each token the `DynamicCache` gets longer views of that memory. It
stays an ordinary cache: if other code replaces its tensors, it is no longer in sync with the
engine's, and is copied again at the next step.

Recurrent states are not moved. The engine updates transformers' tensors in place, as a model does.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import Tensor

from sparsecal._engine.decoder import Decoder, Recurrence
from sparsecal._engine.engine import Engine
from sparsecal._engine.kv_cache import KVCache

# These kinds of cache layer hold nothing but keys, values and a count of tokens.
_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
# This kind holds the states of a recurrent block.
_RECURRENT_LAYER = "LinearAttentionLayer"


class SharedCache:
    """The engine's side of one `DynamicCache`.

    Attributes:
        kv_cache: The engine's cache, which owns the memory.
        cos_sin: RoPE's table for each of the next positions, by position.
    """

    def __init__(self, layers: list[Any], decoder: Decoder) -> None:
        """Copy the keys and values of a `DynamicCache`'s `layers` into a new `KVCache`."""
        empty, self._head_size = decoder.norm.gains.new_empty(0), decoder.head_size

        def zeros(shape: tuple[int, ...]) -> Tensor:
            # An inference tensor could not be written to outside inference mode.
            with torch.inference_mode(False):
                return empty.new_zeros(shape)

        states = {block: states_in(layers[block]) for block in decoder.recurrences}
        windows = [*map(_window, layers)]
        self.device, self.kv_cache = empty.device, KVCache(decoder, zeros, windows, states)
        attending = {block: layer for block, layer in enumerate(layers) if block not in states}
        keys = {block: layer.keys[0].detach() for block, layer in attending.items()}
        values = {block: layer.values[0].detach() for block, layer in attending.items()}
        self.kv_cache.take(int(layers[0].get_seq_length()), keys, values)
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
        for block in self.kv_cache.states:
            layers[block].cumulative_length_linear.fill_(self.kv_cache.tokens)
        self._synced_tensors = _tensors_in(layers)


def _window(layer: Any) -> int | None:
    """Return a cache layer's sliding window, which is one more than the tokens that it keeps."""
    return layer.sliding_window if getattr(layer, "is_sliding", False) else None


def is_recurrent(layer: Any) -> bool:
    """Say whether a layer of a transformers cache holds recurrent states."""
    return type(layer).__name__ == _RECURRENT_LAYER


def states_in(layer: Any) -> list[Tensor]:
    """Return a recurrent cache layer's convolution state, and its delta rule's if it has one."""
    states = *layer.conv_states.values(), *layer.recurrent_states.values()
    return [state for state in states if state is not None]


def _tensors_in(layers: list[Any]) -> list[Tensor]:
    tensors: list[Tensor] = []
    for layer in layers:
        tensors += states_in(layer) if is_recurrent(layer) else (layer.keys, layer.values)
    return tensors


def _empty_states(recurrence: Recurrence) -> list[Tensor]:
    """Return tensors with the shapes and dtypes of a recurrent block's states for one sequence."""
    weight, _, rule = recurrence
    delta_states = [weight.new_empty(1, *rule.state_shape, dtype=torch.float32)] if rule else []
    return [weight.new_empty(1, *weight.shape), *delta_states]


def add_empty_layers(cache: Any, decoder: Decoder) -> None:
    """Give a new `DynamicCache` one layer for each block, with no tokens in it.

    A cache that lacks the layers for a model's recurrent blocks is left as it is.
    """
    if not _has_recurrent_layers(cache, decoder):
        return
    empty = decoder.norm.gains.new_empty(1, decoder.kv_heads, 0, decoder.head_size)
    for index, block in enumerate(decoder.blocks):
        if block.recurrence:
            # This fills the states with zeros, which are the states of an empty sequence.
            cache.layers[index].lazy_initialization(*_empty_states(block.recurrence))
            cache.layers[index].has_previous_state[0] = True
        else:
            cache.update(empty, empty, index)
            cache.layers[index].keys = cache.layers[index].values = empty


def _has_recurrent_layers(cache: Any, decoder: Decoder) -> bool:
    """Say whether a cache's recurrent layers are just those of a model's recurrent blocks."""
    indices = {index for index, layer in enumerate(cache.layers) if is_recurrent(layer)}
    return indices == decoder.recurrences.keys()


def _form_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def cache_fallback_reason(cache: Any, decoder: Decoder | None = None) -> str | None:
    """Say why the engine cannot share a cache, or return None.

    Without a decoder only the cache's type is checked, and not what the cache holds.
    """
    if (
        type(cache).__name__ != "DynamicCache"
        or cache.offloading
        or not {type(layer).__name__ for layer in cache.layers}
        <= {*_PLAIN_LAYERS, _RECURRENT_LAYER}
        or any(getattr(layer, "record_past", False) for layer in cache.layers)
    ):
        return f"its cache, a {type(cache).__name__}, does more than grow, or keeps drafted tokens"
    if decoder is None:
        return None
    lengths = {int(layer.get_seq_length()) for layer in cache.layers}
    if len(cache.layers) != len(decoder.blocks) or len(lengths) > 1:
        return "the cache is empty, or its layers differ in length"
    attending = [layer for layer in cache.layers if not is_recurrent(layer)]
    if any(layer.keys is None for layer in attending):
        return "the cache is empty"
    other_form = "the cache has another shape, dtype or device than the model"
    if not _has_recurrent_layers(cache, decoder):
        return other_form
    # Layers with the same window share one array in the engine, so they must hold as many tokens.
    tokens_by_window = {_window(layer): layer.keys.shape[2] for layer in attending}
    for layer in attending:
        shape = 1, decoder.kv_heads, tokens_by_window[_window(layer)], decoder.head_size
        expected = shape, decoder.norm.gains.dtype, decoder.norm.gains.device
        if any(_form_of(tensor) != expected for tensor in (layer.keys, layer.values)):
            return other_form
    for block, recurrence in decoder.recurrences.items():
        layer = cache.layers[block]
        forms = [_form_of(state) for state in states_in(layer) if state.is_contiguous()]
        if forms != [*map(_form_of, _empty_states(recurrence))] or not layer.has_previous_state[0]:
            return other_form
    return None


@contextmanager
def substituting(
    cache: Any, entries: Mapping[int, list[Tensor]]
) -> Iterator[dict[int, list[Tensor]]]:
    """Make a cache store the keys and values `entries[layer]`, and not those that a model gives it.

    Yields:
        A dict that collects the model's own keys and values, by layer.
    """
    replaced: dict[int, list[Tensor]] = {}

    def update(keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        replaced[layer] = [keys, values]
        return type(cache).update(cache, *entries[layer], layer, *args, **kwargs)

    cache.update = update
    try:
        yield replaced
    finally:
        del cache.update


def fork(cache: Any) -> Any:
    """Return a copy of a `DynamicCache` that a model can add to without changing the original.

    Keys and values grow into new tensors, so they are shared. Recurrent states change in place.
    """
    duplicate = copy.copy(cache)
    duplicate.layers = [
        copy.deepcopy(layer) if is_recurrent(layer) else copy.copy(layer) for layer in cache.layers
    ]
    return duplicate
