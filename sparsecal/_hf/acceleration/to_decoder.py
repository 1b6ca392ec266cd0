"""Converts a transformers model into the engine's `Decoder`, which shares the model's weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._engine.decoder import (
    SILU,
    Block,
    Decoder,
    DeltaRule,
    Matrix,
    Mlp,
    Norm,
    Recurrence,
    Rope,
    RopeTable,
    Router,
    UnsupportedModelError,
)
from sparsecal._hf import families
from sparsecal._hf.acceleration.float_layers import custom_forward, float_weights_in, weight_rows
from sparsecal._hf.families import Family, attribute_at, family_of
from sparsecal._hf.quantization.matmul import is_plain_bias
from sparsecal._hf.quantization.packed_layers import (
    PackedEmbedding,
    PackedExperts,
    PackedLinear,
    TwoStageHead,
)
from sparsecal._hf.quantization.packing import FORMATS
from sparsecal._masking.mask import Mask
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.transformers_facts import PROJECTIONS, context_length
from sparsecal._run.plan import DensePrefix

# A model of any family may hold these modules, besides those that its family defines.
_COMMON_MODULES = (nn.Linear, nn.Conv1d, nn.Embedding, nn.ModuleList, nn.Dropout, Mask)
# Gated DeltaNet has these input projections, in the order that the engine expects.
_DELTA_PROJECTIONS = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"
_QUANTIZED_MODULES = (PackedLinear, TwoStageHead, PackedEmbedding, PackedExperts)


def step_modules(model: Any) -> dict[nn.Module, str]:
    """Return the modules that the fused step replaces, each with its name.

    Those are the text model, the head and their ancestors. A vision tower is left out.
    """
    family = family_of(model)
    assert family is not None
    text = f"{family.text_model}."
    return {
        module: name
        for name, module in model.named_modules()
        if not name or f"{name}.".startswith((text, "lm_head.")) or text.startswith(f"{name}.")
    }


def check_family(model: Any) -> Family:
    """Return a model's family, after checking that each module is as transformers builds it.

    Raises:
        UnsupportedModelError: If the family has no fused step, or a module or `forward` was
            replaced.
    """
    if (family := family_of(model)) is None:
        raise UnsupportedModelError(families.unsupported_reason(model))
    for module, name in step_modules(model).items():
        is_common = type(module) in (*_COMMON_MODULES, *_QUANTIZED_MODULES)
        if not (is_common or families.is_family_module(model, module)):
            raise UnsupportedModelError(f"{name or 'the model'} is a {type(module).__name__}")
        forward = custom_forward(module)
        is_ours = type(forward).__module__.startswith("sparsecal.") or module is model
        is_instance_stock = forward is None or is_ours or families.has_hub_kernel(module)
        if not (is_instance_stock and families.is_stock(type(module).forward)):
            raise UnsupportedModelError(f"{name or 'the model'} has a forward of its own")
    if attention := families.custom_attention_name(model.config.get_text_config()):
        raise UnsupportedModelError(
            f"its attention function, {attention!r}, is not transformers' own"
        )
    return family


def family_fallback_reason(model: Any) -> str | None:
    """Return the reason for which `check_family` refuses a model, or None."""
    try:
        check_family(model)
    except UnsupportedModelError as error:
        return str(error)
    return None


class DecoderConverter:
    """Describes a model as a `Decoder`, and copies no weight.

    Attributes:
        decoder: The description.
        reference: The weight of the final norm. Every other weight must have its device, and every
            unquantized weight its dtype.
        is_laid_out: Whether every weight already has the layout that the kernels read.
    """

    def __init__(
        self, model: Any, masks: Mapping[HookPoint, Mask], dense_prefix: DensePrefix
    ) -> None:
        """Convert a model.

        Args:
            model: A transformers model.
            masks: The mask at each hook point that has one.
            dense_prefix: How many tokens at the start of a sequence are not masked, or "prompt".

        Raises:
            UnsupportedModelError: If the engine cannot run this model.
        """
        self._model, self._family = model, check_family(model)
        self._masks = {(point.module, point.projection): mask for point, mask in masks.items()}
        self._names = step_modules(model)
        # This holds the index of each RoPE. A key is the extra arguments of the rotary embedding's
        # `forward`: `(layer_type,)`, or `()` if the model has only one RoPE.
        self._ropes: dict[tuple[str, ...], int] = {}
        self.is_laid_out = True
        try:
            self._text = attribute_at(model, self._family.text_model)
            self._final_norm = attribute_at(self._text, self._family.final_norm)
            self._config, self.reference = self._text.config, self._final_norm.weight
            self.decoder = self._decoder(dense_prefix)
        except (AttributeError, LookupError, RuntimeError) as error:
            raise UnsupportedModelError(f"it is not built as its family is: {error}") from error

    def cos_sin(self, position: int, count: int = 1) -> Tensor:
        """Compute RoPE's cosines and sines from the frequencies that the model has at a position.

        Args:
            position: The first position.
            count: The number of positions. It counts as 1 if the frequencies depend on the length.

        Returns:
            An fp32 tensor [positions, ropes, 2, rotated pairs].
        """
        rotary, device = self._text.rotary_emb, self.reference.device
        if self.rope_depends_on_length:
            # A call makes the module update its frequencies. It reads only the dtype of the weight.
            count, positions = 1, torch.tensor([[position]], device=device)
            for key in self._ropes:
                rotary.forward(self.reference, positions, *key)
        table = RopeTable(self._read_ropes(rotary))(position, count)
        if table.ndim != 4 or 2 * table.shape[-1] > self.decoder.head_size:
            raise UnsupportedModelError("its RoPE does not fit its heads")
        return torch.from_numpy(table).to(device)

    @property
    def rope_depends_on_length(self) -> bool:
        """Say whether RoPE's frequencies change once the sequence passes a certain length."""
        return any(name in str(self._text.rotary_emb.rope_type) for name in ("dynamic", "longrope"))

    def _read_ropes(self, rotary: Any) -> list[Rope]:
        """Return the RoPEs of a rotary embedding. If the queries have their own, it comes last."""
        ropes = families.ropes_of(rotary, self._ropes)
        if self._family.scales_queries:
            parameters = self._config.rope_parameters
            growth = parameters["llama_4_scaling_beta"]
            period = parameters["original_max_position_embeddings"]
            ropes.append(ropes[0]._replace(growth=growth, growth_period=period))
        return ropes

    def _mixer(self, layer: Any) -> Any:
        """Return a block's attention, or the recurrent layer that takes its place."""
        return getattr(layer, "self_attn", None) or attribute_at(layer, self._family.recurrence)

    def _decoder(self, dense_prefix: DensePrefix) -> Decoder:
        family, text, config, dtype = self._family, self._text, self._config, self.reference.dtype
        layers, embedding = text.layers[: config.num_hidden_layers], text.embed_tokens
        if not layers or [self._mixer(m).layer_idx for m in layers] != list(range(len(layers))):
            raise UnsupportedModelError("its blocks have been removed or reordered")
        if not (attentions := [m.self_attn for m in layers if hasattr(m, "self_attn")]):
            raise UnsupportedModelError("none of its blocks has attention")
        if dtype not in FORMATS:
            raise UnsupportedModelError(f"the kernels do not read {dtype}")
        blocks = [self._block(layer) for layer in layers]
        # Gemma casts its embedding's scale to the model's dtype before it multiplies.
        embed_scale = torch.as_tensor(getattr(embedding, "embed_scale", 1)).to(dtype).item()
        context, head = context_length(config), self._model.lm_head
        if self.rope_depends_on_length:
            # The decoder's fixed frequencies are right only up to the original context.
            stated = config.max_position_embeddings
            context = config.rope_parameters.get("original_max_position_embeddings", stated)
        return Decoder(
            dtype=str(dtype).removeprefix("torch."),
            embedding=self._embedding(embedding),
            embedding_scale=embed_scale * attribute_at(text, family.embedding_scale, 1.0),
            blocks=blocks,
            norm=self._norm(self._final_norm),
            head=self._matrices(head)[0],
            logit_scale=1 / attribute_at(text, family.logit_divisor, 1.0),
            logit_cap=attribute_at(text, family.logit_cap, 0.0),
            kv_heads=config.num_key_value_heads,
            head_size=attentions[0].head_dim,
            # Casting the model rounds its own frequencies, so these are read from a new module.
            ropes=self._read_ropes(type(text.rotary_emb)(text.rotary_emb.config)),
            context=context,
            dense_prefix=dense_prefix,
            token_table=head.table() if isinstance(head, TwoStageHead) else None,
        )

    def _block(self, layer: Any) -> Block:
        family, config, attention = self._family, self._config, self._mixer(layer)
        first, *others = (attribute_at(layer, path) for path in family.norms)
        modules = first, *map(attention._modules.get, family.qk_norms), *others
        norms = tuple(None if norm is None else self._norm(norm) for norm in modules)
        if not hasattr(layer, "self_attn"):
            projections, recurrence = self._recurrence(attention)
            qkv, out = self._matrices(*projections), self._matrices(attention.out_proj)[0]
            no_attention = {"scaling": 0.0, "score_cap": 0.0, "rope": None, "window": None}
            parts: Any = {"residual_scale": 1.0, "recurrence": recurrence} | no_attention
            return Block(qkv, out, self._mlp(layer), norms, **parts)
        if not (attention.is_causal and getattr(config, "is_causal", True)):
            raise UnsupportedModelError("its attention is not causal")
        key = (config.layer_types[attention.layer_idx],) if family.has_rope_by_layer_type else ()
        rope = self._ropes.setdefault(key, len(self._ropes))
        has_cap = families.applies_score_cap(config)
        return Block(
            qkv=self._matrices(*(attribute_at(layer, path) for path in family.qkv)),
            out=self._matrices(attribute_at(layer, family.out))[0],
            mlp=self._mlp(layer),
            norms=norms,
            scaling=attention.scaling,
            score_cap=attribute_at(layer, family.score_cap, 0.0) if has_cap else 0.0,
            residual_scale=attribute_at(layer, family.residual_scale, 1.0),
            rope=rope if attribute_at(layer, family.use_rope, True) else None,
            window=families.window_of(family, config, attention.layer_idx),
            query_rope=len(self._ropes) if family.scales_queries else None,
            gates_attention=family.gates_attention,
        )

    def _recurrence(self, module: Any) -> tuple[list[nn.Module], Recurrence]:
        """Return the input projections of LFM2's convolution or of Gated DeltaNet, and the rest."""
        is_delta_net = hasattr(module, "A_log")
        convolution = module.conv1d if is_delta_net else module.conv
        weight = self._weight(convolution).squeeze(1)
        bias = None if convolution.bias is None else self._weight(convolution, "bias")
        if not is_delta_net:
            return [module.in_proj], Recurrence(weight, bias, None)
        if {module.activation, module.norm.activation} - {"silu", "swish"}:
            raise UnsupportedModelError(f"{self._names[module]} has another activation than SiLU")
        # Unlike the family's other norms, this one adds nothing to its weight.
        norm = Norm(self._weight(module.norm), module.norm.variance_epsilon, 0.0)
        decays = self._weight(module, "A_log"), self._weight(module, "dt_bias")
        rule = DeltaRule(module.num_k_heads, module.head_k_dim, *decays, norm)
        projections = [getattr(module, name) for name in _DELTA_PROJECTIONS]
        return projections, Recurrence(weight, bias, rule)

    def _mlp(self, layer: Any) -> Mlp:
        family, mlp = self._family, attribute_at(layer, self._family.mlp)
        if "experts" not in mlp._modules:
            gate_up = self._matrices(*(attribute_at(layer, path) for path in family.gate_up))
            module = attribute_at(layer, family.activation)
            activation = SILU if module is None else self._activation(module)
            return Mlp(gate_up, self._matrices(attribute_at(layer, family.down)), activation)
        if (gate := attribute_at(mlp, family.router), None) in self._masks:
            raise UnsupportedModelError("its routers are masked")
        matrices = self._matrices(mlp.experts)
        count, renormalises = len(matrices) // 2, attribute_at(layer, family.renormalises, True)
        router = Router(self._weight(gate), gate.top_k, bool(renormalises))
        return Mlp(matrices[:count], matrices[count:], self._activation(mlp.experts.act_fn), router)

    def _activation(self, module: nn.Module) -> tuple[float, float]:
        if (coefficients := families.activation_of(module)) is None:
            raise UnsupportedModelError(f"{self._names[module]} is a {type(module).__name__}")
        return coefficients

    def _matrices(self, *modules: Any) -> list[Matrix]:
        """Return the modules' matrices with their masks.

        Fused experts give every expert's `gate_up_proj`, and then every expert's `down_proj`.
        """
        matrices = []
        for module in modules:
            for projection in PROJECTIONS if hasattr(module, "has_gate") else [None]:
                unmasked = self._unmasked_matrices(module, projection)
                if (mask := self._masks.get((module, projection))) is None:
                    matrices += unmasked
                    continue
                biases = [None] * len(unmasked) if mask.bias is None else mask.bias
                limits = mask.limits.numbers[self.reference.dtype]
                for matrix, numbers, bias in zip(unmasked, limits, biases, strict=True):
                    matrices.append(matrix.masked(numbers, bias))
        return matrices

    def _unmasked_matrices(self, module: Any, projection: str | None) -> list[Matrix]:
        """Return a layer's matrix, or each expert's matrix of one projection."""
        if isinstance(module, PackedLinear):
            matrices = [module.matrix(module.in_features)]
        elif isinstance(module, PackedExperts) and projection:
            inputs = module.features[projection][0]
            matrices = [module.matrix(projection, i, inputs) for i in range(module.num_experts)]
        elif not (weights := float_weights_in(module)) or weights[0].dtype != self.reference.dtype:
            raise self._not_plain(module)
        elif projection:
            matrices = [Matrix(len(rows), rows) for rows in getattr(module, projection).detach().mT]
        else:
            rows = weight_rows(module).detach()
            matrices = [Matrix(len(rows), rows, None, module.bias)]
        # Experts are slices of one tensor, so the first matrix stands for all of them.
        first = matrices[0]
        has_plain_bias = is_plain_bias(first.bias, self.reference, first.outputs)
        if first.rows.device != self.reference.device or not has_plain_bias:
            raise self._not_plain(module)
        self.is_laid_out &= first.rows.is_contiguous()
        return [m if m.bias is None else m._replace(bias=m.bias.detach()) for m in matrices]

    def _norm(self, module: nn.Module) -> Norm:
        epsilon, offset = attribute_at(module, self._family.epsilon), self._family.gain_offset
        biases = self._weight(module, "bias") if isinstance(module, nn.LayerNorm) else None
        return Norm(self._weight(module), epsilon, offset, biases)

    def _embedding(self, module: Any) -> Tensor | Matrix | None:
        """Return the embedding's weight or quantized matrix, or None if it is tied to the head."""
        head = self._model.lm_head
        if isinstance(module, PackedEmbedding):
            if (matrix := module.matrix()).rows.device != self.reference.device:
                raise self._not_plain(module)
            return None if module.heads == (head,) else matrix
        if getattr(module, "max_norm", None):
            raise self._not_plain(module)
        return None if module.weight is head._parameters.get("weight") else self._weight(module)

    def _weight(self, module: nn.Module, name: str = "weight") -> Tensor:
        """Return a parameter that the engine reads as it is, such as the weight of a norm."""
        weight = module._parameters.get(name)
        if type(weight) is not nn.Parameter or not weight.is_contiguous():
            raise self._not_plain(module)
        if (weight.dtype, weight.device) != (self.reference.dtype, self.reference.device):
            raise self._not_plain(module)
        return weight.detach()

    def _not_plain(self, module: nn.Module) -> UnsupportedModelError:
        dtype, device = self.reference.dtype, self.reference.device
        return UnsupportedModelError(
            f"{self._names[module]} has no plain {dtype} weight on {device}"
        )
