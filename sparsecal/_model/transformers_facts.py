"""What measuring and masking rely on in transformers' models, caches and fused experts.

Nothing here imports transformers before it is needed. tests/hf/test_transformers_facts.py checks each
assumption.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from sparsecal._utils import is_a

CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by model and by release
OTHER_STATES = ("past_buckets_states", "mems")
MANY = 1 << 30  # the length of a cache that only tells that it is not empty


def cache_in(arguments: Mapping[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def is_static(cache: Any) -> bool:
    return getattr(cache, "is_compileable", False)


def cache_length(cache: Any) -> int | Tensor | None:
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


def is_decoding(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call adds one token to each of the sequences in a cache."""
    ids = kwargs.get("decoder_input_ids", args[0] if args else kwargs.get("input_ids"))
    cache = cache_in(kwargs)
    if cache is None or not isinstance(ids, Tensor) or ids.shape[-1:] != (1,):
        return False
    length = cache_length(cache)
    return not isinstance(length, int) or length > 0  # reading a tensor would wait for a GPU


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


def is_causal_language_model(model: Any) -> bool:
    """Whether a model of transformers continues a prompt, with no encoder."""
    return not model.config.is_encoder_decoder and model.can_generate() and bool(is_causal(model))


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
    """Drop each pair from transformers' list of tied weights that is no longer one parameter.

    transformers would look for a weight that has been quantized, or not save one that was untied.
    """
    for module in filter(is_transformers_model, model.modules()):
        weights = dict(module.named_parameters(remove_duplicate=False))
        ties: Any = getattr(module, "all_tied_weights_keys", {})
        kept = {
            a: b
            for a, b in ties.items()
            if {a, b} <= weights.keys() and (weights[a].is_meta or weights[a] is weights[b])
        }
        if kept != ties:
            vars(module).update(all_tied_weights_keys=kept, _tied_weights_keys=kept or None)


Features = tuple[int, int]  # inputs, outputs
PROJECTIONS = "gate_up_proj", "down_proj"  # of experts that have the usual form


def is_stacked(module: nn.Module) -> bool:
    """Llama 4's experts, which all get every token, and are outside the experts interface."""
    return is_a(module, "transformers.models.llama4.modeling_llama4.Llama4TextExperts")


def _is_unquantised(weight: object) -> TypeGuard[Tensor]:
    return isinstance(weight, Tensor) and weight.is_floating_point() and weight.itemsize > 1


def fused_projections(module: Any) -> dict[str, Features]:
    """The 3-D parameters of fused experts whose inputs can be reached, and each expert's shape."""
    if is_stacked(module):
        has_gate = is_transposed = True
    elif all(hasattr(module, flag) for flag in ("has_gate", "is_transposed", "config")):
        has_gate, is_transposed = module.has_gate, module.is_transposed
    else:
        return {}
    products = {}
    for projection in ("gate_up_proj" if has_gate else "up_proj", "down_proj"):
        weight = getattr(module, projection, None)
        if not _is_unquantised(weight) or weight.dim() != 3:
            return {}
        _, rows, columns = weight.shape
        products[projection] = (rows, columns) if is_transposed else (columns, rows)
    return products


def has_usual_form(module: Any) -> bool:
    """Whether each expert is `down(act_fn(gate(x)) * up(x))`, with no bias, as in Mixtral."""
    flags, gate = vars(module), getattr(type(module), "_apply_gate", None)
    return (
        getattr(gate, "__name__", None) == "_default_apply_gate"
        and tuple(fused_projections(module)) == PROJECTIONS
        and flags.get("is_concatenated", True)
        and not any(map(flags.get, ("has_bias", "is_transposed", "has_post_expert_norm")))
        and set(module._parameters) == set(PROJECTIONS)
        and hasattr(module, "act_fn")
    )


def packed_projections(module: Any) -> dict[str, Features]:
    """The products of quantised fused experts, each as one matrix of all the experts' outputs.

    The sizes come from the module: its packed weights are smaller, and may not even be tensors.
    """

    def size(*names: str) -> int:
        return next((n for name in names if isinstance(n := getattr(module, name, None), int)), 0)

    experts, hidden = size("num_experts"), size("hidden_size", "hidden_dim")
    middle = size("intermediate_size", "intermediate_dim", "expert_dim")
    if not (experts and hidden and middle):
        return {}
    held = [*vars(module), *module._parameters, *module._buffers]
    shapes = {
        "gate_up_proj": (hidden, experts * 2 * middle),
        "gate_proj": (hidden, experts * middle),
        "up_proj": (hidden, experts * middle),
        "down_proj": (middle, experts * hidden),
    }
    if any(_is_unquantised(getattr(module, name, None)) for name in shapes):
        return {}
    return {name: each for name, each in shapes.items() if any(k.startswith(name) for k in held)}


def register_forward(name: str, forward: Callable[..., Tensor]) -> None:
    """Experts call it if their config's `_experts_implementation` is this name."""
    from transformers.integrations import moe

    moe.ALL_EXPERTS_FUNCTIONS.register(name, forward)


def project_experts(
    module: Any, config: Any, projection: str, x: Tensor, expert: Tensor, ends: Tensor
) -> Tensor:
    """Rows sorted by expert, times each one's matrix, in the way that the config asks for."""
    from transformers.integrations import moe

    weight = getattr(module, projection)
    bias = getattr(module, f"{projection}_bias")[expert] if module.has_bias else None
    if config._experts_implementation not in ("eager", "batched_mm", None):
        return moe._grouped_linear(x, weight, ends, bias, module.is_transposed)
    matrices = weight if module.is_transposed else weight.mT
    shares = x.tensor_split(ends[:-1].tolist())
    y = torch.cat([share @ matrix for share, matrix in zip(shares, matrices, strict=True)])
    return y if bias is None else y + bias


def through_experts(
    module: Any, x: Tensor, expert: Tensor, projection: Callable[[str, Tensor], Tensor]
) -> Tensor:
    """Each row through its own expert. `product(name, rows)` multiplies."""
    if module.has_gate:
        middle = module._apply_gate(projection("gate_up_proj", x))
    else:
        middle = module.act_fn(projection("up_proj", x))
    y = projection("down_proj", middle)
    if getattr(module, "has_post_expert_norm", False):
        return module._apply_post_expert_norm(y, expert)
    return y
