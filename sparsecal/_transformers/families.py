"""The families of models that are shaped like Llama."""

from typing import Any

from torch import nn

from sparsecal._imports import is_a

FAMILIES = {
    "llama": "Llama",  # SmolLM and SmolLM2 too
    "mistral": "Mistral",
    "ministral": "Ministral",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "smollm3": "SmolLM3",
}
_PARTS = ("ForCausalLM", "Model", "DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")


def _class_path(family: str, part: str) -> str:
    return f"transformers.models.{family}.modeling_{family}.{FAMILIES[family]}{part}"


def family_of(model: Any) -> str | None:
    family = getattr(getattr(model, "config", None), "model_type", "")
    return family if family in FAMILIES and is_a(model, _class_path(family, _PARTS[0])) else None


def is_part_of(family: str, module: nn.Module) -> bool:
    """Whether the module computes what one of this family's own does."""
    forward = type(module).forward
    path = f"{forward.__module__}.{forward.__qualname__}".removesuffix(".forward")
    is_silu = is_a(module, "transformers.activations.SiLUActivation")
    return is_silu or any(path == _class_path(family, part) for part in _PARTS)


def window_of(config: Any, block: int) -> int | None:
    """How many tokens a block attends to, its own included; None for all."""
    if config.model_type in ("llama", "mistral"):
        return config.sliding_window if config.model_type == "mistral" else None
    return config.sliding_window if config.layer_types[block] == "sliding_attention" else None
