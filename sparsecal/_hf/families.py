"""Lists the model families that have a fused step, and where each family keeps its parts.

The fused step is one compiled call from a decoded token to its logits. It replaces the model's own
code, so the helpers here also tell whether that code is still transformers' own ("stock").
"""

import sys
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from torch import nn

from sparsecal._engine.decoder import GELU, RELU_SQUARED, SILU, Rope
from sparsecal._utils import is_a

# This maps sparsecal's own attention function to the one of transformers whose results it gives.
ATTENTION_WRAPPERS: dict[Any, Any] = {}
# These name a block's norms before attention, after attention, before the MLP and after the MLP.
_PRE_NORMS = "input_layernorm", None, "post_attention_layernorm", None
_POST_NORMS = None, "post_attention_layernorm", None, "post_feedforward_layernorm"
_BOTH_NORMS = _PRE_NORMS[0], _POST_NORMS[1], "pre_feedforward_layernorm", _POST_NORMS[3]


class Family(NamedTuple):
    """How a family of models differs from Llama.

    From `text_model` on, a string is a dotted path of attributes, which `attribute_at` follows.
    None means that the family has no such part.

    Attributes:
        model_class: The name of the family's class in transformers.
        windows: Which blocks use sliding-window attention.
        on_gpu: Whether the GPU's fused step covers the family too.
        unsupported_variant: Takes the text model's config, and says why the engine cannot run that
            variant of the family, or returns None.
        text_model: The path from the model to the module that holds the blocks.
        recurrence: The recurrent layer of a block that has no attention.
        activation: The MLP's activation, or None if its code always applies SiLU.
        use_rope: The flag that says whether a block applies RoPE. With None, every block does.
        score_cap: The soft cap of the attention scores.
        residual_scale: The factor on what attention and the MLP add to the residual stream.
        renormalises: The flag that says whether the routing weights of the chosen experts are
            scaled to sum to 1. With None, they always are.
        logit_cap: The soft cap of the logits.
        gain_offset: The number that a norm adds to each of its weights.
        has_rope_by_layer_type: Whether sliding and full attention use different frequencies.
        gates_attention: Whether the query projection also gives gates for attention's output.
        scales_queries: Whether the queries grow with the logarithm of their position.
    """

    model_class: str
    windows: Literal["none", "every block", "by layer type"] = "none"
    on_gpu: bool = False
    unsupported_variant: Callable[[Any], str | None] = lambda config: None
    text_model: str = "model"
    # These paths start at a block, except that `qk_norms` start at its attention, and `router` at
    # an MLP that has experts.
    norms: tuple[str | None, ...] = _PRE_NORMS
    qkv: tuple[str, ...] = "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"
    qk_norms: tuple[str, str] = "q_norm", "k_norm"
    out: str = "self_attn.o_proj"
    recurrence: str | None = None
    mlp: str = "mlp"
    router: str = "gate"
    gate_up: tuple[str, ...] = "mlp.gate_proj", "mlp.up_proj"
    down: str = "mlp.down_proj"
    activation: str | None = "mlp.act_fn"
    use_rope: str | None = None
    score_cap: str | None = None
    residual_scale: str | None = None
    renormalises: str | None = None
    # These paths start at the text model.
    final_norm: str = "norm"
    embedding_scale: str | None = None
    logit_divisor: str | None = None
    logit_cap: str | None = None
    # This path starts at a norm.
    epsilon: str = "variance_epsilon"
    gain_offset: float = 0.0
    has_rope_by_layer_type: bool = False
    gates_attention: bool = False
    scales_queries: bool = False


def _unsupported_granite_4(config: Any) -> str | None:
    if "linear_attention" in config.layer_types:
        return "it has Mamba blocks, which the fused step lacks"
    if config.num_local_experts:
        return "it has experts beside a shared MLP, which the fused step lacks"
    if config.position_embedding_type != "rope":
        return "it has no RoPE, which the fused step needs"
    return None


def _unsupported_mistral_3(config: Any) -> str | None:
    is_ministral = config.model_type == "ministral3"
    return None if is_ministral else "the fused step covers only Ministral 3 among such models"


_GEMMA = Family("", "by layer type", norms=_BOTH_NORMS, epsilon="eps", gain_offset=1.0)
_GRANITE = Family(
    "GraniteForCausalLM",
    residual_scale="residual_multiplier",
    embedding_scale="embedding_multiplier",
    logit_divisor="config.logits_scaling",
)
_MINISTRAL_3 = Family("Ministral3ForCausalLM", "every block", scales_queries=True)
_QWEN_3_5 = Family(
    "Qwen3_5ForCausalLM",
    recurrence="linear_attn",
    epsilon="eps",
    gain_offset=1.0,
    gates_attention=True,
)
_LOGIT_CAP = "config.final_logit_softcapping"
# The keys are the values of a config's `model_type`. SmolLM and SmolLM2 have the type "llama".
FAMILIES = {
    "llama": Family("LlamaForCausalLM", on_gpu=True),
    "mistral": Family("MistralForCausalLM", "every block", on_gpu=True),
    "ministral": Family("MinistralForCausalLM", "by layer type", on_gpu=True),
    "ministral3": _MINISTRAL_3,
    "mistral3": _MINISTRAL_3._replace(
        model_class="Mistral3ForConditionalGeneration",
        unsupported_variant=_unsupported_mistral_3,
        text_model="model.language_model",
    ),
    "qwen2": Family("Qwen2ForCausalLM", "by layer type", on_gpu=True),
    "qwen3": Family("Qwen3ForCausalLM", "by layer type", on_gpu=True),
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5": _QWEN_3_5._replace(
        model_class="Qwen3_5ForConditionalGeneration", text_model="model.language_model"
    ),
    "smollm3": Family(
        "SmolLM3ForCausalLM", "by layer type", on_gpu=True, use_rope="self_attn.use_rope"
    ),
    "gemma2": _GEMMA._replace(
        model_class="Gemma2ForCausalLM",
        score_cap="self_attn.attn_logit_softcapping",
        logit_cap=_LOGIT_CAP,
    ),
    "gemma3_text": _GEMMA._replace(
        model_class="Gemma3ForCausalLM", has_rope_by_layer_type=True, logit_cap=_LOGIT_CAP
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
    "olmo3": Family(
        "Olmo3ForCausalLM", "by layer type", norms=_POST_NORMS, has_rope_by_layer_type=True
    ),
    "arcee": Family("ArceeForCausalLM", gate_up=("mlp.up_proj",)),
    "nemotron": Family(
        "NemotronForCausalLM", gate_up=("mlp.up_proj",), epsilon="eps", gain_offset=1.0
    ),
    "lfm2": Family(
        "Lfm2ForCausalLM",
        norms=("operator_norm", None, "ffn_norm", None),
        qk_norms=("q_layernorm", "k_layernorm"),
        out="self_attn.out_proj",
        recurrence="conv",
        mlp="feed_forward",
        gate_up=("feed_forward.w1", "feed_forward.w3"),
        down="feed_forward.w2",
        activation=None,
        final_norm="embedding_norm",
    ),
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE._replace(
        model_class="GraniteMoeHybridForCausalLM",
        unsupported_variant=_unsupported_granite_4,
        mlp="shared_mlp",
        gate_up=("shared_mlp.input_linear",),
        down="shared_mlp.output_linear",
        activation="shared_mlp.activation",
    ),
    "granitemoe": _GRANITE._replace(
        model_class="GraniteMoeForCausalLM", mlp="block_sparse_moe", router="router"
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM", "every block", renormalises="mlp.gate.norm_topk_prob"
    ),
    "mixtral": Family("MixtralForCausalLM", "every block"),
}

# The engine's form of each activation, by the class that defines the activation's `forward`.
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": SILU,
    "transformers.activations.SiLUActivation": SILU,
    "transformers.activations.GELUTanh": GELU,
    "transformers.activations.NewGELUActivation": GELU,
    "transformers.activations.ReLUSquaredActivation": RELU_SQUARED,
}

# The `kernels` library is listed because transformers wraps some of its own forwards with it.
_STOCK_PACKAGES = ("transformers.", "kernels.", "torch.", "sparsecal.")


def _modeling_module(config: Any) -> str:
    """Return the name of the Python module in which transformers defines a config's model."""
    folder = config.model_type.removesuffix("_text")
    return f"transformers.models.{folder}.modeling_{folder}"


def unsupported_reason(model: Any) -> str | None:
    """Say why a module is not a model of a family in `FAMILIES`, or return None."""
    family = FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))
    if not (family and is_a(model, f"{_modeling_module(model.config)}.{family.model_class}")):
        return f"{type(model).__name__} is not a family that the fused step supports"
    return family.unsupported_variant(model.config.get_text_config())


def family_of(model: Any) -> Family | None:
    """Look up the family of a model.

    Args:
        model: Any module.

    Returns:
        The family, or None if there is an `unsupported_reason`.
    """
    return None if unsupported_reason(model) else FAMILIES[model.config.model_type]


def attribute_at(root: Any, path: str | None, default: Any = None) -> Any:
    """Follow a path of a `Family` from `root`. Return `default` if the path or value is None."""
    value = None if path is None else attrgetter(path)(root)
    return default if value is None else value


def is_stock(function: Any) -> bool:
    """Say whether a function, and every function that it wraps, comes from a stock package.

    `functools.wraps` copies a function's name and module, so only its globals tell its origin.
    """
    while function is not None:
        origin = getattr(function, "__globals__", {}).get("__name__", "")
        if not origin.startswith(_STOCK_PACKAGES):
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def activation_of(module: nn.Module) -> tuple[float, float] | None:
    """Return the engine's two coefficients for an activation, or None if the engine lacks it."""
    forward = type(module).forward
    return _ACTIVATIONS.get(f"{forward.__module__}.{forward.__qualname__.partition('.')[0]}")


def is_family_module(model: Any, module: nn.Module) -> bool:
    """Say whether a module runs a `forward` of the model's family, or is a known activation."""
    origin = type(module).forward.__module__
    configs = model.config, model.config.get_text_config()
    return origin in map(_modeling_module, configs) or activation_of(module) is not None


def has_hub_kernel(module: nn.Module) -> bool:
    """Say whether `from_pretrained` gave a norm or activation a faster, equivalent `forward`."""
    return "_kernel_repo" in vars(module) and not module._modules


def is_scaled_embedding(module: Any) -> bool:
    """Say whether a module is Gemma's embedding, which multiplies its output by `embed_scale`."""
    return type(module).__name__ in (f"Gemma{n}TextScaledWordEmbedding" for n in (2, 3, 4))


def window_of(family: Family, config: Any, block: int) -> int | None:
    """Return how many tokens a block attends to, the current one included, or None for all."""
    if family.windows == "by layer type":
        return config.sliding_window if config.layer_types[block] == "sliding_attention" else None
    return config.sliding_window if family.windows == "every block" else None


def ropes_of(rotary: Any, rope_keys: Iterable[tuple[str, ...]]) -> list[Rope]:
    """Read the present frequencies of a model's rotary embeddings.

    Args:
        rotary: The model's rotary embedding module.
        rope_keys: `(layer_type,)` for each RoPE that is wanted, or `()` if the model has only one.

    Returns:
        One `Rope` for each key.
    """
    return [
        Rope(
            getattr(rotary, f"{name}inv_freq").tolist(), getattr(rotary, f"{name}attention_scaling")
        )
        for name in (f"{key[0]}_" if key else "" for key in rope_keys)
    ]


def attention_function(config: Any) -> Any:
    """Return the attention function that a config selects, or None for the family's eager one."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    function = ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation)
    return ATTENTION_WRAPPERS.get(function, function)


def custom_attention_name(config: Any) -> str | None:
    """Return the name of the config's attention function, or None if that function is stock.

    A custom function may differ only at some lengths, so no short parity check can vouch for it.
    """
    return None if is_stock(attention_function(config)) else config._attn_implementation


def applies_score_cap(config: Any) -> bool:
    """Say whether attention applies a soft cap. torch's SDPA ignores or refuses one."""
    return config._attn_implementation != "sdpa"


def patchable_functions(model: Any) -> list[Any]:
    """Return the functions that the family's code looks up by name, and that users may patch."""
    config = model.config.get_text_config()
    namespace = vars(sys.modules[_modeling_module(config)])
    return [*filter(callable, namespace.values()), attention_function(config)]
