"""Reads a model of transformers into the engine's `Decoder`, which shares its weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._engine.decoder import (
    Block,
    Decoder,
    Matrix,
    Mlp,
    Norm,
    NotCoveredError,
    Router,
)
from sparsecal._hf import families
from sparsecal._hf.acceleration.float_layers import own_forward, weight_rows, weights_in
from sparsecal._hf.families import Family, family_of, part
from sparsecal._hf.quantization.matmul import is_plain_bias
from sparsecal._hf.quantization.packed_layers import PackedEmbedding, PackedExperts, PackedLinear
from sparsecal._hf.quantization.packing import FORMATS
from sparsecal._masking.mask import Mask, no_mask
from sparsecal._model.hook_points import HookPoint
from sparsecal._model.transformers_facts import PROJECTIONS, context_of
from sparsecal._run.plan import DensePrefix

_STOCK = (nn.Linear, nn.Embedding, nn.ModuleList, nn.Dropout, Mask)
_ROUNDED = (PackedLinear, PackedEmbedding, PackedExperts)


def step_modules(model: Any) -> dict[nn.Module, str]:
    """The modules that a step does the work of, with their names. It leaves out a vision tower."""
    family = family_of(model)
    assert family is not None
    inside = f"{family.text_model}."
    return {
        module: name
        for name, module in model.named_modules()
        if not name or f"{name}.".startswith((inside, "lm_head.")) or inside.startswith(f"{name}.")
    }


def check_family(model: Any) -> Family:
    """Raise unless every module is the one that transformers builds for a family known here."""
    if (family := family_of(model)) is None:
        raise NotCoveredError(f"{type(model).__name__} is of no family that the step knows")
    for module, name in step_modules(model).items():
        if not (type(module) in (*_STOCK, *_ROUNDED) or families.is_part_of(model, module)):
            raise NotCoveredError(f"{name or 'the model'} is a {type(module).__name__}")
        forward = own_forward(module)
        is_ours = type(forward).__module__.startswith("sparsecal.") or module is model
        is_class_stock = families.is_stock(type(module).forward)
        if not (is_class_stock and (forward is None or is_ours or families.has_hub_kernel(module))):
            raise NotCoveredError(f"{name or 'the model'} has a forward of its own")
    if attention := families.foreign_attention(model.config.get_text_config()):
        raise NotCoveredError(f"its attention function, {attention!r}, is not transformers' own")
    return family


def family_fallback_reason(model: Any) -> str | None:
    try:
        check_family(model)
    except NotCoveredError as error:
        return str(error)
    return None


class DecoderConverter:
    """Describes a model as a `Decoder`, and copies no weight."""

    def __init__(
        self, model: Any, masks: Mapping[HookPoint, Mask], dense_prefix: DensePrefix
    ) -> None:
        self._model, self._family = model, check_family(model)
        self._masks = {
            (hook_point.module, hook_point.projection): mask for hook_point, mask in masks.items()
        }
        self._names = step_modules(model)
        self._ropes: dict[tuple[str, ...], int] = {}  # by the last arguments of RoPE's module
        self.is_laid_out = True  # whether an engine can read every weight as it lies
        try:
            self._text = part(model, self._family.text_model)
            self._config, self.like = self._text.config, self._text.norm.weight
            self.decoder = self._decoder(dense_prefix)
        except (AttributeError, LookupError, RuntimeError) as error:
            raise NotCoveredError(f"it is not built as its family is: {error}") from error

    def cos_sin(self, position: int, count: int = 1) -> Tensor:
        """RoPE's cosines and sines from a position on: fp32 [positions, ropes, 2, pairs].

        They come from the model's own module, so every kind of RoPE is followed. It gives one
        position only, if its frequencies depend on the length.
        """
        count = 1 if self.depends_on_length else count
        places = torch.arange(position, position + count, device=self.like.device)[None]
        like, rotary = places.new_empty(0, dtype=torch.float32), self._text.rotary_emb
        found = [torch.cat(rotary.forward(like, places, *each)) for each in self._ropes]
        table, pairs = torch.stack(found).permute(2, 0, 1, 3), found[0].shape[-1] // 2
        if table.shape[:3] != (count, len(found), 2) or 2 * pairs > self.decoder.head_size:
            raise NotCoveredError("its RoPE does not fit its heads")
        return table[..., :pairs].float().contiguous()

    @property
    def depends_on_length(self) -> bool:
        return any(kind in str(self._text.rotary_emb.rope_type) for kind in ("dynamic", "longrope"))

    def _decoder(self, dense_prefix: DensePrefix) -> Decoder:
        family, text, config = self._family, self._text, self._config
        modules, table = text.layers[: config.num_hidden_layers], text.embed_tokens
        if not modules or [m.self_attn.layer_idx for m in modules] != list(range(len(modules))):
            raise NotCoveredError("its blocks have been removed or reordered")
        if self.like.dtype not in FORMATS:
            raise NotCoveredError(f"the kernels do not read {self.like.dtype}")
        blocks = [self._block(module) for module in modules]
        own_scale = torch.as_tensor(getattr(table, "embed_scale", 1)).to(self.like.dtype).item()
        context = context_of(config)
        if self.depends_on_length:  # past this, its frequencies change
            stated = config.max_position_embeddings
            context = config.rope_parameters.get("original_max_position_embeddings", stated)
        return Decoder(
            str(self.like.dtype).removeprefix("torch."),
            self._embedding(table),
            own_scale * part(text, family.embedding_scale, 1.0),
            blocks,
            self._norm(text.norm),
            self._matrices(self._model.lm_head)[0],
            1 / part(text, family.logit_divisor, 1.0),
            part(text, family.logit_cap, 0.0),
            config.num_key_value_heads,
            modules[0].self_attn.head_dim,
            families.ropes_of(text.rotary_emb, self._ropes),
            context,
            dense_prefix,
        )

    def _block(self, module: Any) -> Block:
        family, config, attention = self._family, self._config, module.self_attn
        if not (attention.is_causal and getattr(config, "is_causal", True)):
            raise NotCoveredError("its attention is not causal")
        index = attention.layer_idx
        before, *others = (part(module, path) for path in family.norms)
        norms = before, *(attention._modules.get(name) for name in ("q_norm", "k_norm")), *others
        kind = (config.layer_types[index],) if family.has_rope_by_layer_type else ()
        rope = self._ropes.setdefault(kind, len(self._ropes))
        return Block(
            self._matrices(*(part(module, path) for path in family.qkv)),
            self._matrices(attention.o_proj)[0],
            self._mlp(module),
            tuple(None if each is None else self._norm(each) for each in norms),
            attention.scaling,
            part(module, family.score_cap, 0.0) if families.caps_scores(config) else 0.0,
            part(module, family.residual_scale, 1.0),
            rope if part(module, family.rotates, True) else None,
            families.window_of(family, config, index),
        )

    def _mlp(self, module: Any) -> Mlp:
        family, mlp = self._family, part(module, self._family.mlp)
        if "experts" not in mlp._modules:
            gate_up = self._matrices(*(part(module, path) for path in family.gate_up))
            activation = self._activation(part(module, family.activation))
            return Mlp(gate_up, self._matrices(mlp.down_proj), activation)
        if (gate := part(mlp, family.router), None) in self._masks:
            raise NotCoveredError("its routers are masked")
        matrices = self._matrices(mlp.experts)
        count, renormalises = len(matrices) // 2, bool(part(module, family.renormalises, True))
        router = Router(self._weight(gate), gate.top_k, renormalises)
        return Mlp(matrices[:count], matrices[count:], self._activation(mlp.experts.act_fn), router)

    def _activation(self, module: nn.Module) -> tuple[float, float]:
        if (found := families.activation_of(module)) is None:
            raise NotCoveredError(f"{self._names[module]} is a {type(module).__name__}")
        return found

    def _matrices(self, *modules: Any) -> list[Matrix]:
        """Fused experts give each expert's gate and up, and then each one's down."""
        found = []
        for module in modules:
            for projection in PROJECTIONS if hasattr(module, "has_gate") else [None]:
                unmasked = self._unmasked(module, projection)
                mask = self._masks.get((module, projection)) or no_mask(len(unmasked))
                biases = [None] * len(unmasked) if mask.bias is None else mask.bias
                limits = mask.limits.numbers[self.like.dtype]
                for own, bias, numbers in zip(unmasked, biases, limits, strict=True):
                    found.append(own.masked(numbers, bias))
        return found

    def _unmasked(self, module: Any, projection: str | None) -> list[Matrix]:
        if isinstance(module, PackedLinear):
            found = [module.matrix(module.in_features)]
        elif isinstance(module, PackedExperts) and projection:
            inputs = module.features[projection][0]
            found = [module.matrix(projection, at, inputs) for at in range(module.num_experts)]
        elif not (weights := weights_in(module)) or weights[0].dtype != self.like.dtype:
            raise self._not_plain(module)
        elif projection:
            found = [Matrix(len(rows), rows) for rows in getattr(module, projection).detach().mT]
        else:
            found = [Matrix(len(rows := weight_rows(module).detach()), rows, None, module.bias)]
        first = found[0]
        if first.rows.device != self.like.device or not is_plain_bias(
            first.bias, self.like, first.outputs
        ):
            raise self._not_plain(module)
        self.is_laid_out &= first.rows.is_contiguous()
        return [
            each._replace(bias=None if each.bias is None else each.bias.detach()) for each in found
        ]

    def _norm(self, module: nn.Module) -> Norm:
        family = self._family
        return Norm(self._weight(module), part(module, family.epsilon), family.gain_offset)

    def _embedding(self, module: Any) -> Tensor | Matrix | None:
        head = self._model.lm_head
        if isinstance(module, PackedEmbedding):
            if (matrix := module.matrix()).rows.device != self.like.device:
                raise self._not_plain(module)
            return None if module.heads == (head,) else matrix
        if getattr(module, "max_norm", None):
            raise self._not_plain(module)
        return None if module.weight is head._parameters.get("weight") else self._weight(module)

    def _weight(self, module: nn.Module) -> Tensor:
        weight, like = module._parameters.get("weight"), self.like
        if type(weight) is not nn.Parameter or not weight.is_contiguous():
            raise self._not_plain(module)
        if (weight.dtype, weight.device) != (like.dtype, like.device):
            raise self._not_plain(module)
        return weight.detach()

    def _not_plain(self, module: nn.Module) -> NotCoveredError:
        name, like = self._names[module], self.like
        return NotCoveredError(f"{name} has no plain {like.dtype} weight on {like.device}")
