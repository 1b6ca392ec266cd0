"""How transformers calls a model while it generates, and calling one on a made-up input."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

from sparsecal._model.transformers_facts import CACHE_NAMES, parameter_names

# Attention functions take these from a call's other keywords.
_READ_BY_ATTENTION = {"position_bias", "s_aux", "sliding_window", "softcap"}
# These change nothing for one token of text: the first scales a loss, the second marks images.
_HARMLESS = {"num_items_in_batch", "token_type_ids"}


def arguments_read(model: Any) -> set[str]:
    """The keywords that a model's forward acts on. It accepts any other, and ignores it."""
    from transformers.utils import TransformersKwargs

    named = {*parameter_names(model), *TransformersKwargs.__annotations__, *_READ_BY_ATTENTION}
    return named - _HARMLESS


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


def turn_cache_on(model: Any) -> Callable[[], None]:
    """Turn on a KV cache that training has left off, and return a function that undoes this."""
    if getattr(config := getattr(model, "generation_config", None), "use_cache", None) is not False:
        return lambda: None
    config.use_cache = True  # type: ignore[union-attr]
    return partial(setattr, config, "use_cache", False)


def causal_output(model: Any = None) -> tuple[Any, str]:
    """The class of a causal model's output, and what this release calls the cache in it."""
    from transformers import modeling_outputs as outputs

    is_mixture = hasattr(model, "router_aux_loss_coef")
    kind = outputs.MoeCausalLMOutputWithPast if is_mixture else outputs.CausalLMOutputWithPast
    return kind, next(each.name for each in fields(kind) if each.name in CACHE_NAMES)
