"""transformers' caches of keys and values: their names, their lengths and their layers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import reduce
from typing import Any

from torch import Tensor

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by model and by release
OTHER_STATES = ("past_buckets_states", "mems")
MANY = 1 << 30  # the length of a cache that only tells that it is not empty
_PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}


def causal_output(model: Any = None) -> tuple[Any, str]:
    """The class of a causal model's output, and what this release calls the cache in it."""
    from transformers import modeling_outputs as outputs

    is_mixture = hasattr(model, "router_aux_loss_coef")
    kind = outputs.MoeCausalLMOutputWithPast if is_mixture else outputs.CausalLMOutputWithPast
    return kind, next(each.name for each in fields(kind) if each.name in CACHE_NAMES)


def cache_in(arguments: Mapping[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def is_static(cache: Any) -> bool:
    return getattr(cache, "is_compileable", False)


def is_plain_dynamic(cache: Any) -> bool:
    """Whether it only appends to its keys and values, or slides a window over them."""
    return (
        type(cache).__name__ == "DynamicCache"
        and not cache.offloading
        and {type(layer).__name__ for layer in cache.layers} <= _PLAIN_LAYERS
        and not any(getattr(layer, "record_past", False) for layer in cache.layers)
    )


def kept_by(layer: Any) -> int | None:
    """A sliding layer's window, which is one more than the tokens that it keeps."""
    return layer.sliding_window if layer.is_sliding else None


def tensors_in(layers: Sequence[Any]) -> list[Tensor]:
    """Every layer's keys, and then every layer's values."""
    return [layer.keys for layer in layers] + [layer.values for layer in layers]


def fill_layers(layers: Sequence[Any], tensors: Sequence[Tensor], tokens: int) -> None:
    """Give plain layers the `tensors_in` of a sequence that has had so many tokens."""
    for layer, keys, values in zip(layers, tensors, tensors[len(layers) :], strict=False):
        layer.keys, layer.values = keys, values
        if layer.is_sliding:
            layer.cumulative_length = tokens


@contextmanager
def substituting(cache: Any, keys: Tensor, values: Tensor) -> Iterator[list[Tensor]]:
    """The cache takes `keys[layer]` and `values[layer]` in place of those that a model gives it.

    The list gets the model's own, in the order of `tensors_in`.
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


def length_of(cache: Any) -> int | Tensor | None:
    """How many tokens a cache has had. None if it does not say."""
    if not hasattr(cache, "get_seq_length"):
        return getattr(cache, "seqlen_offset", None)
    return _longest(getattr(cache, "layers", None) or [cache])


def _longest(layers: Sequence[Any]) -> int | Tensor:
    """The length of a cache. In a hybrid model, some layers keep nothing in it."""
    tensors: dict[str, Tensor] = {}  # one of each kind of layer: reading them would wait for a GPU
    for layer in layers:
        if hasattr(layer, "get_seq_length") and type(layer).__name__ not in tensors:
            length = layer.get_seq_length()
            if isinstance(length, Tensor):
                tensors[type(layer).__name__] = length
            elif length > 0:
                return length
    if tensors:
        return reduce(lambda one, other: one.maximum(other.to(one)), tensors.values())
    return MANY if any(map(_has_state, layers)) else 0


def _has_state(layer: Any) -> bool:
    """All that a recurrent layer tells, in the releases of transformers where it keeps no count."""
    flags = getattr(layer, "has_previous_state", False)
    return flags is True or (isinstance(flags, Mapping) and any(flags.values()))
