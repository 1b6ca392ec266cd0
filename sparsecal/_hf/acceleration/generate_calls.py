"""Describes how transformers calls a causal model while it generates, and what the call returns.

It also calls such a model without its hooks, and turns on a KV cache that was left off.
"""

import copy
import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

from sparsecal._model.transformers_facts import CACHE_NAMES, parameter_names

# No `forward` names these arguments, but attention functions read them from its `**kwargs`.
_READ_BY_ATTENTION = {"position_bias", "s_aux", "sliding_window", "softcap"}
# These change nothing for one token of text: the first scales a loss, and the others describe
# images whose pixels the call does not have.
_HARMLESS = {"num_items_in_batch", "token_type_ids", "mm_token_type_ids", "image_sizes"}
_HARMLESS |= {"image_grid_thw", "video_grid_thw"}


def arguments_read(model: Any) -> set[str]:
    """Return the keywords that a model's `forward` acts on. It accepts and ignores any other."""
    from transformers.utils import TransformersKwargs

    names = {*parameter_names(model), *TransformersKwargs.__annotations__, *_READ_BY_ATTENTION}
    return names - _HARMLESS


def has_default_prepare_inputs(model: Any) -> bool:
    """Say whether a model's class keeps transformers' default `prepare_inputs_for_generation`.

    Phi-3 overrides the method, to throw its cache away when the sequence reaches a certain length.
    """
    from transformers import GenerationMixin

    default = GenerationMixin.prepare_inputs_for_generation
    return type(model).prepare_inputs_for_generation is default


def bare_forward(model: Any, **arguments: Any) -> Any:
    """Call a causal model without the hooks and wrappers on itself and on its base model.

    Such hooks log, count or time the user's own calls, and this call is not the user's.
    """
    shallow_copy, base = copy.copy(model), model.base_model

    def bare_base(return_dict: bool = True, **kwargs: Any) -> Any:
        # Only the decorators that are skipped here know `return_dict`, so it is dropped.
        return inspect.unwrap(type(base).forward)(base, **kwargs)

    vars(shallow_copy)[model.base_model_prefix] = bare_base
    return type(model).forward(shallow_copy, **arguments)


def turn_cache_on(model: Any) -> Callable[[], None]:
    """Turn on the KV cache in a model's generation config, where training has left it off.

    Args:
        model: Any module. One without a generation config is left as it is.

    Returns:
        A function that undoes the change.
    """
    config: Any = getattr(model, "generation_config", None)
    if getattr(config, "use_cache", None) is not False:
        return lambda: None
    config.use_cache = True
    return partial(setattr, config, "use_cache", False)


def causal_output(model: Any = None) -> tuple[Any, str]:
    """Find the class of a causal model's output, and the name of the KV cache in it.

    Args:
        model: The model, or None for one without experts.

    Returns:
        The class, and the name that the installed transformers gives the cache.
    """
    from transformers import modeling_outputs as outputs

    has_experts = hasattr(model, "router_aux_loss_coef")
    cls = outputs.MoeCausalLMOutputWithPast if has_experts else outputs.CausalLMOutputWithPast
    return cls, next(field.name for field in fields(cls) if field.name in CACHE_NAMES)
