"""Chooses the transformers classes that open a checkpoint's model and its tokenizer."""

from collections.abc import Callable
from typing import Any


def load_tokenizer(fetch: Callable[[Any, str], Any], name: str) -> Any:
    """Load a checkpoint's tokenizer.

    Where mistral-common is installed, transformers gives Mistral's checkpoints that library's
    tokenizer. That tokenizer has no chat template, reads special tokens as plain text and saves no
    tokenizer.json, so the checkpoint's own tokenizer.json is taken instead.

    Args:
        fetch: `fetch(tokenizer_class, name)` calls `from_pretrained` with the caller's options.
        name: A Hub id or a folder.

    Returns:
        The tokenizer.
    """
    import transformers

    tokenizer = fetch(transformers.AutoTokenizer, name)
    return (
        fetch(transformers.TokenizersBackend, name)
        if is_mistral_common_tokenizer(tokenizer)
        else tokenizer
    )


def is_mistral_common_tokenizer(tokenizer: Any) -> bool:
    """Say whether a tokenizer comes from the mistral-common library."""
    return type(tokenizer).__name__ == "MistralCommonBackend"


def opens_as_causal(model: Any) -> bool:
    """Say whether users would load a model with `AutoModelForCausalLM`.

    Args:
        model: A transformers model.

    Returns:
        True if that class can load it. Of a multimodal model, it may load only the text model.
    """
    from transformers.models.auto import modeling_auto as auto

    is_listed = model.config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return is_listed and model.can_generate() and not model.config.is_encoder_decoder


def text_class(config: Any) -> Any:
    """Return the class that loads this config as a model that runs on text, or None."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    model_type, has_encoder = config.model_type, config.is_encoder_decoder
    for name in ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM"):
        # A checkpoint with remote code lists the Auto classes that it supports.
        if name in (getattr(config, "auto_map", None) or ()):
            return getattr(transformers, name)
    saved_class = getattr(transformers, (config.architectures or [""])[0], None)
    if saved_class is not None and saved_class.main_input_name == "input_ids":
        return saved_class
    if has_encoder and model_type in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForSeq2SeqLM
    if model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and saved_class is None:
        return transformers.AutoModelForMaskedLM
    if model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not has_encoder:
        return transformers.AutoModelForCausalLM
    if class_name := auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(model_type):
        multimodal = getattr(transformers, class_name)
        # A model with a Q-Former, such as BLIP-2, needs images but holds a plain language model.
        if multimodal.main_input_name == "input_ids" or hasattr(config, "qformer_config"):
            return multimodal
    return None
