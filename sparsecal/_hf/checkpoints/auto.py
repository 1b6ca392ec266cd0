"""Finding a checkpoint's files, and the class that opens it."""

from collections.abc import Callable
from typing import Any


def load_tokenizer(fetch: Callable[[Any, str], Any], name: str) -> Any:
    """Load a checkpoint's tokenizer through `fetch(tokenizer_class, name)`.

    Where mistral-common is installed, transformers gives Mistral's checkpoints that library's
    tokenizer. It has no chat template, reads special tokens as plain text and saves no
    tokenizer.json, so the checkpoint's own tokenizer.json is taken instead.
    """
    import transformers

    tokenizer = fetch(transformers.AutoTokenizer, name)
    return fetch(transformers.TokenizersBackend, name) if is_of_mistral(tokenizer) else tokenizer


def is_of_mistral(tokenizer: Any) -> bool:
    return type(tokenizer).__name__ == "MistralCommonBackend"


def opens_as_causal(model: Any) -> bool:
    """Whether users would load it with AutoModelForCausalLM, which may take only its text model."""
    from transformers.models.auto import modeling_auto as auto

    is_listed = model.config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return is_listed and model.can_generate() and not model.config.is_encoder_decoder


def text_class(config: Any) -> Any:
    """The class that loads this config as a model that runs on text, or None."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    kind = config.model_type
    if remote := getattr(config, "auto_map", None):
        for name in ("AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "AutoModelForMaskedLM"):
            if name in remote:
                return getattr(transformers, name)
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    if saved_as is not None and saved_as.main_input_name == "input_ids":
        return saved_as
    if config.is_encoder_decoder and kind in auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForSeq2SeqLM
    if kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and saved_as is None:
        return transformers.AutoModelForMaskedLM
    if kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    if multimodal := auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(kind):
        found = getattr(transformers, multimodal)
        if found.main_input_name == "input_ids" or hasattr(config, "qformer_config"):
            return found
    return None
