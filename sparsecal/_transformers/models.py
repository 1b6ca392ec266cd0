"""Recognising transformers' models and their parts."""

import inspect
from typing import Any

from torch import nn

from sparsecal._imports import is_a
from sparsecal._transformers.caches import CACHE_NAMES

# A key of config.json that names the file of weights. transformers prints it if there is none.
WEIGHTS_FILE_KEY = "transformers_weights"
CHECKPOINT_PREFIX = "checkpoint"  # of the folders that Trainer saves


def is_transformers_model(module: nn.Module) -> bool:
    return is_a(module, "transformers.modeling_utils.PreTrainedModel")


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [inputs, outputs]."""
    return is_a(module, "transformers.pytorch_utils.Conv1D")


def is_idle_hook(hook: Any) -> bool:
    """These stay after output_hidden_states or gradient checkpointing, and change no decoding."""
    home, name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    return home == "transformers.utils.output_capturing" or name == "make_inputs_require_grads"


def parameter_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def pad_ids_of(model: nn.Module) -> list[int]:
    """The tokens that a collator may pad with: for want of a padding token, the end token."""
    config = getattr(model, "config", None)
    found = [getattr(config, name, None) for name in ("pad_token_id", "eos_token_id")]
    listed = (each if isinstance(each, list) else [each] for each in found)
    return [token for tokens in listed for token in tokens if isinstance(token, int)]


def is_causal(model: nn.Module) -> bool | None:
    """Whether a transformers model reads left to right. None for any other module."""
    if not is_transformers_model(model):
        return None
    config: Any = model.config
    flags = [vars(m)["is_causal"] for m in model.modules() if "is_causal" in vars(m)]
    if flags:
        return any(flag is True for flag in flags)
    if hasattr(config, "is_decoder"):
        return bool(config.is_decoder or getattr(config, "is_encoder_decoder", False))
    from transformers.models.auto import modeling_auto as auto

    kind = config.model_type
    return bool(set(CACHE_NAMES) & set(parameter_names(model))) or (
        kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and kind not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and not config.is_encoder_decoder
    )


def context_of(config: Any) -> int:
    """The most tokens that a sequence may have."""
    config = config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None) or -1
    if stated < 0:  # XLNet's way to say that there is no limit
        return 1 << 40
    rope = getattr(config, "rope_parameters", None) or {}
    # Model cards say to add these kinds of scaling, and to leave the stated length as it is.
    if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * (rope.get("factor") or 1)))


def forget_lost_ties(model: nn.Module) -> None:
    """transformers lists the weights that are tied, and would look for those that are packed."""
    for module in filter(is_transformers_model, model.modules()):
        names = {name for name, _ in module.named_parameters(remove_duplicate=False)}
        ties: Any = getattr(module, "all_tied_weights_keys", {})
        kept = {target: source for target, source in ties.items() if {target, source} <= names}
        if kept != ties:
            vars(module).update(all_tied_weights_keys=kept, _tied_weights_keys=kept or None)


def forget_tie(model: nn.Module, head: nn.Module) -> None:
    """The head has its own weight now, which transformers must save, and never tie again."""
    for module in filter(is_transformers_model, model.modules()):
        own = {f"{name}.weight" for name, each in module.named_modules() if each is head}
        ties: Any = getattr(module, "all_tied_weights_keys", {})
        module.all_tied_weights_keys = {k: v for k, v in ties.items() if own.isdisjoint((k, v))}  # type: ignore[assignment]
