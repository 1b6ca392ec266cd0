"""Holds what measuring and masking assume about transformers' models, caches and fused experts.

Nothing here imports transformers before it is needed. tests/hf/test_transformers_facts.py checks
these assumptions against the installed release.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from sparsecal._utils import is_a

# The argument that holds the cache has one of these names, depending on the model and the release.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# Reformer and XLNet keep their past in these arguments, which are not cache objects.
OTHER_STATES = ("past_buckets_states", "mems")
# This is the length of a cache that only tells that it is not empty. It is past any dense prefix.
UNKNOWN_LENGTH = 1 << 30
# This key of config.json names the file of weights. transformers prints its value if no such file
# exists.
WEIGHTS_FILE_KEY = "transformers_weights"
# The names of the folders that Trainer saves begin with this.
CHECKPOINT_PREFIX = "checkpoint"
# These are the projections of fused experts for which `has_usual_form` is True.
PROJECTIONS = "gate_up_proj", "down_proj"

# The shape of a linear layer, as (in_features, out_features).
Features = tuple[int, int]


def cache_in(arguments: Mapping[str, Any]) -> Any:
    """Return the cache among a forward call's keyword arguments or outputs, or None."""
    for name in CACHE_NAMES:
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def is_static(cache: Any) -> bool:
    """Say whether a cache has a fixed capacity, as a `StaticCache` does."""
    return getattr(cache, "is_compileable", False)


def cache_length(cache: Any) -> int | Tensor | None:
    """Return how many tokens have gone into a cache, or None if the cache does not say."""
    if not hasattr(cache, "get_seq_length"):
        return getattr(cache, "seqlen_offset", None)
    return _longest(getattr(cache, "layers", None) or [cache])


def _longest(layers: Sequence[Any]) -> int | Tensor:
    """Return the length of a cache's layers, of which some keep no tokens in a hybrid model."""
    # Reading a length that is a tensor would wait for a GPU. So one such length is kept for each
    # class of layer, and their maximum stays a tensor.
    tensors: dict[str, Tensor] = {}
    for layer in layers:
        if hasattr(layer, "get_seq_length") and type(layer).__name__ not in tensors:
            length = layer.get_seq_length()
            if isinstance(length, Tensor):
                tensors[type(layer).__name__] = length
            elif length > 0:
                return length
    if tensors:
        return reduce(lambda one, other: one.maximum(other.to(one)), tensors.values())
    return UNKNOWN_LENGTH if any(map(_has_state, layers)) else 0


def _has_state(layer: Any) -> bool:
    """Say whether a recurrent cache layer has seen tokens. Some releases do not count them."""
    flags = getattr(layer, "has_previous_state", False)
    return flags is True or (isinstance(flags, Mapping) and any(flags.values()))


def is_decoding(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """Say whether a forward call adds one token to each of the sequences in a cache.

    Args:
        args, kwargs: The arguments of the call.
    """
    ids = kwargs.get("decoder_input_ids", args[0] if args else kwargs.get("input_ids"))
    cache = cache_in(kwargs)
    if cache is None or not isinstance(ids, Tensor) or ids.shape[-1:] != (1,):
        return False
    length = cache_length(cache)
    # A length on a GPU is taken to be positive, since reading it would wait for the GPU.
    return length is None or (isinstance(length, Tensor) and not length.is_cpu) or bool(length > 0)


def is_transformers_model(module: nn.Module) -> bool:
    """Say whether a module is a `PreTrainedModel`, without importing transformers."""
    return is_a(module, "transformers.modeling_utils.PreTrainedModel")


def is_conv1d(module: nn.Module) -> bool:
    """Say whether a module is GPT-2's linear layer, whose weight is [in_features, out_features]."""
    return is_a(module, "transformers.pytorch_utils.Conv1D")


def is_idle_hook(hook: Any) -> bool:
    """Say whether a PyTorch hook is a leftover of transformers that decoding may skip.

    Such hooks stay on a model after `output_hidden_states` or gradient checkpointing.
    """
    home, name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    return home == "transformers.utils.output_capturing" or name == "make_inputs_require_grads"


def parameter_names(module: nn.Module) -> list[str]:
    """Return the parameter names of the `forward` of a module's class, without `self`."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def pad_ids_of(model: nn.Module) -> list[int]:
    """Return the ids that a collator may pad with: the padding token, or the end-of-text token."""
    config = getattr(model, "config", None)
    values = [getattr(config, name, None) for name in ("pad_token_id", "eos_token_id")]
    lists = (value if isinstance(value, list) else [value] for value in values)
    return [token for tokens in lists for token in tokens if isinstance(token, int)]


def is_encoder_decoder(model: nn.Module) -> bool:
    """Say whether a module has a config, and that config describes an encoder-decoder."""
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def is_causal(model: nn.Module) -> bool | None:
    """Say whether a transformers model reads left to right. Return None for any other module."""
    if not is_transformers_model(model):
        return None
    config: Any = model.config
    flags = [vars(m)["is_causal"] for m in model.modules() if "is_causal" in vars(m)]
    if flags:
        return any(flag is True for flag in flags)
    if hasattr(config, "is_decoder"):
        return bool(config.is_decoder or is_encoder_decoder(model))
    from transformers.models.auto import modeling_auto as auto

    return bool(set(CACHE_NAMES) & set(parameter_names(model))) or (
        config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and config.model_type not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        and not config.is_encoder_decoder
    )


def is_causal_language_model(model: Any) -> bool:
    """Say whether a transformers model is decoder-only, and can continue a prompt."""
    return not model.config.is_encoder_decoder and model.can_generate() and bool(is_causal(model))


def context_length(config: Any) -> int:
    """Return the context length of a model.

    Args:
        config: The model's transformers config.

    Returns:
        The most tokens that a sequence may have, with any RoPE scaling. A model that states no
        limit gets a number that no sequence reaches.
    """
    config = config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None) or -1
    # XLNet states -1, to say that it has no limit.
    if stated < 0:
        return 1 << 40
    rope = getattr(config, "rope_parameters", None) or {}
    # Model cards say to add these kinds of scaling, and to leave the stated length as it is.
    if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return stated
    original = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(original * (rope.get("factor") or 1)))


def drop_broken_ties(model: nn.Module) -> None:
    """Drop each pair from transformers' list of tied weights that is no longer one parameter.

    Otherwise transformers would look for a weight that has been quantized, or would not save one
    that has been untied.

    Args:
        model: A module whose transformers models are changed in place.
    """
    for module in filter(is_transformers_model, model.modules()):
        weights = dict(module.named_parameters(remove_duplicate=False))
        ties: Any = getattr(module, "all_tied_weights_keys", {})
        kept = {
            target: source
            for target, source in ties.items()
            if {target, source} <= weights.keys()
            and (weights[target].is_meta or weights[target] is weights[source])
        }
        if kept != ties:
            vars(module).update(all_tied_weights_keys=kept, _tied_weights_keys=kept or None)


def is_stacked(module: nn.Module) -> bool:
    """Say whether a module holds Llama 4's experts, each of which gets every token.

    These experts do not use transformers' common interface for fused experts.
    """
    return is_a(module, "transformers.models.llama4.modeling_llama4.Llama4TextExperts")


def _is_unquantized(weight: object) -> TypeGuard[Tensor]:
    return isinstance(weight, Tensor) and weight.is_floating_point() and weight.itemsize > 1


def fused_projections(module: Any) -> dict[str, Features]:
    """Find the projections of unquantized fused experts, whose inputs hooks can reach.

    Args:
        module: Any module.

    Returns:
        The name of each 3-D parameter, with one expert's (in_features, out_features). The dict is
        empty if the module holds no such experts.
    """
    if is_stacked(module):
        has_gate = is_transposed = True
    elif all(hasattr(module, flag) for flag in ("has_gate", "is_transposed", "config")):
        has_gate, is_transposed = module.has_gate, module.is_transposed
    else:
        return {}
    projections = {}
    for name in ("gate_up_proj" if has_gate else "up_proj", "down_proj"):
        weight = getattr(module, name, None)
        if not _is_unquantized(weight) or weight.dim() != 3:
            return {}
        _, rows, columns = weight.shape
        projections[name] = (rows, columns) if is_transposed else (columns, rows)
    return projections


def has_usual_form(module: Any) -> bool:
    """Say whether fused experts each compute `down(act_fn(gate(x)) * up(x))` with no bias.

    Args:
        module: Any module. Mixtral's experts are an example of the usual form.
    """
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
    """Return the projections of fused experts that another library has quantized.

    Each projection is described as one matrix with the outputs of all the experts. The sizes come
    from the module's attributes, since its packed weights are smaller and may not be tensors.
    """

    def size(*names: str) -> int:
        values = (getattr(module, name, None) for name in names)
        return next((value for value in values if isinstance(value, int)), 0)

    experts, hidden = size("num_experts"), size("hidden_size", "hidden_dim")
    intermediate = size("intermediate_size", "intermediate_dim", "expert_dim")
    if not (experts and hidden and intermediate):
        return {}
    keys = [*vars(module), *module._parameters, *module._buffers]
    shapes = {
        "gate_up_proj": (hidden, experts * 2 * intermediate),
        "gate_proj": (hidden, experts * intermediate),
        "up_proj": (hidden, experts * intermediate),
        "down_proj": (intermediate, experts * hidden),
    }
    if any(_is_unquantized(getattr(module, name, None)) for name in shapes):
        return {}
    return {name: shapes[name] for name in shapes if any(key.startswith(name) for key in keys)}


def register_forward(name: str, forward: Callable[..., Tensor]) -> None:
    """Make fused experts call `forward` if their config's `_experts_implementation` is `name`."""
    from transformers.integrations import moe

    moe.ALL_EXPERTS_FUNCTIONS.register(name, forward)


def project_experts(
    module: Any, config: Any, projection: str, x: Tensor, expert: Tensor, ends: Tensor
) -> Tensor:
    """Multiply each row by its expert's matrix, with the implementation that the config names.

    Args:
        module: The module of fused experts.
        config: Its original config.
        projection: The name of the 3-D parameter to multiply by.
        x: The rows [rows, in_features], sorted by expert.
        expert: The expert of each row, [rows].
        ends: The index at which each expert's rows end, [experts].

    Returns:
        The output [rows, out_features], with any bias added.
    """
    from transformers.integrations import moe

    weight = getattr(module, projection)
    bias = getattr(module, f"{projection}_bias")[expert] if module.has_bias else None
    if config._experts_implementation not in ("eager", "batched_mm", None):
        return moe._grouped_linear(x, weight, ends, bias, module.is_transposed)
    matrices = weight if module.is_transposed else weight.mT
    chunks = x.tensor_split(ends[:-1].tolist())
    y = torch.cat([chunk @ matrix for chunk, matrix in zip(chunks, matrices, strict=True)])
    return y if bias is None else y + bias


def through_experts(
    module: Any, x: Tensor, expert: Tensor, project: Callable[[str, Tensor], Tensor]
) -> Tensor:
    """Run each row through the MLP of its expert.

    Args:
        module: The module of fused experts.
        x: The rows [rows, hidden_size].
        expert: The expert of each row, [rows].
        project: `project(name, rows)` computes the projection of that name.

    Returns:
        The output [rows, hidden_size], before the router's weights are applied.
    """
    if module.has_gate:
        intermediate = module._apply_gate(project("gate_up_proj", x))
    else:
        intermediate = module.act_fn(project("up_proj", x))
    y = project("down_proj", intermediate)
    if getattr(module, "has_post_expert_norm", False):
        return module._apply_post_expert_norm(y, expert)
    return y
