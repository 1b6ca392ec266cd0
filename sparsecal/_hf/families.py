"""The families of models that the fused step knows, and where each keeps its parts."""

import sys
from collections.abc import Iterable
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from torch import nn

from sparsecal._engine.decoder import GELU, SILU, Rope
from sparsecal._utils import is_a

# Before attention, after attention, before the MLP and after the MLP.
_PRE_NORMS = "input_layernorm", None, "post_attention_layernorm", None
_POST_NORMS = None, "post_attention_layernorm", None, "post_feedforward_layernorm"
_BOTH_NORMS = _PRE_NORMS[0], _POST_NORMS[1], "pre_feedforward_layernorm", _POST_NORMS[3]


class Family(NamedTuple):
    """How a family differs from Llama. A string is a path of attributes."""

    model_class: str
    windows: Literal["none", "every block", "by layer type"] = "none"
    on_gpu: bool = False  # whether the GPU's step covers it too
    text_model: str = "model"
    # From a block:
    norms: tuple[str | None, ...] = _PRE_NORMS
    qkv: tuple[str, ...] = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    mlp: str = "mlp"
    router: str = "gate"  # from an MLP that has experts
    gate_up: tuple[str, ...] = "mlp.gate_proj", "mlp.up_proj"
    activation: str = "mlp.act_fn"
    rotates: str | None = None
    score_cap: str | None = None
    residual_scale: str | None = None
    renormalises: str | None = None  # the chosen experts' shares; None for always
    # From the text model:
    embedding_scale: str | None = None
    logit_divisor: str | None = None
    logit_cap: str | None = None
    # From a norm:
    epsilon: str = "variance_epsilon"
    gain_offset: float = 0.0
    has_rope_by_layer_type: bool = False


_GEMMA = Family("", "by layer type", norms=_BOTH_NORMS, epsilon="eps", gain_offset=1.0)
_GRANITE = Family(
    "GraniteForCausalLM",
    residual_scale="residual_multiplier",
    embedding_scale="embedding_multiplier",
    logit_divisor="config.logits_scaling",
)
_CAP = "config.final_logit_softcapping"
FAMILIES = {
    "llama": Family("LlamaForCausalLM", on_gpu=True),  # SmolLM and SmolLM2 too
    "mistral": Family("MistralForCausalLM", "every block", on_gpu=True),
    "ministral": Family("MinistralForCausalLM", "by layer type", on_gpu=True),
    "qwen2": Family("Qwen2ForCausalLM", "by layer type", on_gpu=True),
    "qwen3": Family("Qwen3ForCausalLM", "by layer type", on_gpu=True),
    "smollm3": Family(
        "SmolLM3ForCausalLM", "by layer type", on_gpu=True, rotates="self_attn.use_rope"
    ),
    "gemma2": _GEMMA._replace(
        model_class="Gemma2ForCausalLM",
        score_cap="self_attn.attn_logit_softcapping",
        logit_cap=_CAP,
    ),
    "gemma3_text": _GEMMA._replace(
        model_class="Gemma3ForCausalLM", has_rope_by_layer_type=True, logit_cap=_CAP
    ),
    "gemma3": _GEMMA._replace(
        model_class="Gemma3ForConditionalGeneration",
        has_rope_by_layer_type=True,
        text_model="model.language_model",
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        "every block",
        qkv=("self_attn.qkv_proj",),
        gate_up=("mlp.gate_up_proj",),
        activation="mlp.activation_fn",
    ),
    "olmo2": Family("Olmo2ForCausalLM", norms=_POST_NORMS),
    "granite": _GRANITE,
    "granitemoe": _GRANITE._replace(
        model_class="GraniteMoeForCausalLM", mlp="block_sparse_moe", router="router"
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM", "every block", renormalises="mlp.gate.norm_topk_prob"
    ),
    "mixtral": Family("MixtralForCausalLM", "every block"),
}

_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": SILU,
    "transformers.activations.SiLUActivation": SILU,
    "transformers.activations.GELUTanh": GELU,
    "transformers.activations.NewGELUActivation": GELU,
}


# transformers wraps some of its own forwards through its `kernels` library.
_STOCK_PACKAGES = ("transformers.", "kernels.", "torch.", "sparsecal.")


def _home(model: Any) -> str:
    """The name of the module in which transformers defines this kind of model."""
    folder = model.config.model_type.removesuffix("_text")
    return f"transformers.models.{folder}.modeling_{folder}"


def family_of(model: Any) -> Family | None:
    family = FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))
    return family if family and is_a(model, f"{_home(model)}.{family.model_class}") else None


def part(holder: Any, path: str | None, default: Any = None) -> Any:
    """What a path of a `Family` leads to. `default` stands for no path, and for None."""
    found = None if path is None else attrgetter(path)(holder)
    return default if found is None else found


def is_stock(function: Any) -> bool:
    """Say whether a function, and every wrapper around it, is transformers' or torch's own code.

    `functools.wraps` copies a function's name and module, so only its globals tell.
    """
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if not home.startswith(_STOCK_PACKAGES):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def activation_of(module: nn.Module) -> tuple[float, float] | None:
    forward = type(module).forward
    return _ACTIVATIONS.get(f"{forward.__module__}.{forward.__qualname__.partition('.')[0]}")


def is_part_of(model: Any, module: nn.Module) -> bool:
    """Whether the module computes what one of this family's own does."""
    return type(module).forward.__module__ == _home(model) or activation_of(module) is not None


def has_hub_kernel(module: nn.Module) -> bool:
    """`from_pretrained` gives norms and activations a faster `forward` of the same meaning."""
    return "_kernel_repo" in vars(module) and not module._modules


def has_scaled_rows(embedding: Any) -> bool:
    """Gemma's embedding, which multiplies what it looks up by its `embed_scale`."""
    return type(embedding).__name__ in (f"Gemma{n}TextScaledWordEmbedding" for n in (2, 3))


def window_of(family: Family, config: Any, block: int) -> int | None:
    """How many tokens a block attends to, its own included; None for all."""
    if family.windows == "by layer type":
        return config.sliding_window if config.layer_types[block] == "sliding_attention" else None
    return config.sliding_window if family.windows == "every block" else None


def ropes_of(rotary: Any, kinds: Iterable[tuple[str, ...]]) -> list[Rope]:
    """Each kind is empty, or a type of layer. A cast has rounded the model's own frequencies."""
    fresh, prefixes = (
        type(rotary)(rotary.config),
        ("".join(f"{k}_" for k in each) for each in kinds),
    )
    return [
        Rope(getattr(fresh, f"{own}inv_freq").tolist(), getattr(fresh, f"{own}attention_scaling"))
        for own in prefixes
    ]


def attention_function(config: Any) -> Any:
    """None for the one in the family's own file."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation)


def foreign_attention(config: Any) -> str | None:
    """Its name, unless it is transformers' own. Another may differ at any length."""
    function = attention_function(config)
    return None if is_stock(function) else config._attn_implementation


def caps_scores(config: Any) -> bool:
    """torch's own attention has no cap, so it ignores or refuses one."""
    return config._attn_implementation != "sdpa"


def functions_of(model: Any) -> list[Any]:
    """What the family's code looks up by name as it runs, and users patch."""
    config = model.config.get_text_config()
    names = vars(sys.modules[_home(model)])
    return [*filter(callable, names.values()), attention_function(config)]
