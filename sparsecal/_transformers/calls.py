"""How transformers calls a model while it generates."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from sparsecal._transformers.caches import cache_in, length_of
from sparsecal._transformers.models import parameter_names

# Attention functions take these from a call's other keywords.
_READ_BY_ATTENTION = {"position_bias", "s_aux", "sliding_window", "softcap"}
# These change nothing for one token of text: the first scales a loss, the second marks images.
_HARMLESS = {"num_items_in_batch", "token_type_ids"}


def arguments_read(model: Any) -> set[str]:
    """The keywords that a model's forward acts on. It accepts any other, and ignores it."""
    from transformers.utils import TransformersKwargs

    named = {*parameter_names(model), *TransformersKwargs.__annotations__, *_READ_BY_ATTENTION}
    return named - _HARMLESS


def is_decoding(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call adds one token to each of the sequences in a cache."""
    ids = kwargs.get("decoder_input_ids", args[0] if args else kwargs.get("input_ids"))
    cache = cache_in(kwargs)
    if cache is None or not isinstance(ids, Tensor) or ids.shape[-1:] != (1,):
        return False
    length = length_of(cache)
    return not isinstance(length, int) or length > 0  # reading a tensor would wait for a GPU


def prepares_as_usual(model: Any) -> bool:
    """Phi-3 does not: at one length, it throws its cache away."""
    from transformers import GenerationMixin

    usual = GenerationMixin.prepare_inputs_for_generation
    return type(model).prepare_inputs_for_generation is usual


def bare_forward(model: Any, **arguments: Any) -> Any:
    """Run a causal model past the hooks and wrappers around it and around its base model.

    Those log, count or time the user's own calls, and this is none of them.
    """
    twin, base = copy.copy(model), model.base_model

    def unwrapped(return_dict: bool = True, **given: Any) -> Any:
        return inspect.unwrap(type(base).forward)(base, **given)

    vars(twin)[model.base_model_prefix] = unwrapped
    return type(model).forward(twin, **arguments)


def turn_cache_on(model: Any) -> None:
    """Training leaves `use_cache: false` in a checkpoint, which makes each token a whole pass."""
    if getattr(getattr(model, "generation_config", None), "use_cache", None) is False:
        model.generation_config.use_cache = True


@contextmanager
def cache_turned_on(model: Any) -> Iterator[None]:
    config = getattr(model, "generation_config", None)
    was_off = getattr(config, "use_cache", None) is False
    turn_cache_on(model)
    try:
        yield
    finally:
        if config is not None and was_off:
            config.use_cache = False
