"""Reads a model of transformers into the few facts that a fused step needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsecal._engine.product import Matrix
from sparsecal._hf import families
from sparsecal._hf.families import Family, family_of, part
from sparsecal._hf.layers import SparseForward, own_forward
from sparsecal._hf.rounded import PackedEmbedding, PackedExperts, PackedLinear, SparseExperts
from sparsecal._masking.mask import Mask

Kernels = Mapping[nn.Module, SparseForward | SparseExperts]
_STOCK = (nn.Linear, nn.Embedding, nn.ModuleList, nn.Dropout, Mask)
_ROUNDED = (PackedLinear, PackedEmbedding, PackedExperts)


class NotCoveredError(Exception):
    """Says why a model cannot take the fused step."""


class Norm(NamedTuple):
    """An RMS norm, over each run of as many values as it has gains."""

    gains: Tensor
    epsilon: float
    offset: float  # added to each gain


class Router(NamedTuple):
    weight: Tensor  # [experts, width]
    top_k: int
    renormalises: bool


class Mlp(NamedTuple):
    gate_up: list[Matrix]  # a gate and an up, or both in one; with a router, one for each expert
    down: list[Matrix]
    activation: tuple[float, float]
    router: Router | None = None


class Block(NamedTuple):
    qkv: list[Matrix]  # three, or all in one
    out: Matrix
    mlp: Mlp
    norms: tuple[Norm | None, ...]  # before attention, on q, on k, after it; before, after the MLP
    scaling: float  # of the attention scores
    score_cap: float  # 0 for none
    residual_scale: float  # of what attention and the MLP add
    rope: int | None  # which of the decoder's it applies
    window: int | None  # how many tokens it attends to, its own included; None for all


@dataclass(frozen=True, eq=False)
class Decoder:
    embedding: Tensor | None  # None if it is read from the packed head, which it was tied to
    embedding_scale: float
    vocabulary: int
    rotary: Any  # transformers' module
    ropes: list[tuple[str, ...]]  # for each RoPE, that module's last arguments
    blocks: list[Block]
    norm: Norm
    head: Matrix
    logit_scale: float
    logit_cap: float  # 0 for none
    kv_heads: int
    head_size: int

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.gains.dtype

    @property
    def device(self) -> torch.device:
        return self.norm.gains.device

    def turns(self, position: int, count: int = 1) -> Tensor:
        """RoPE's cosines and sines from a position on: fp32 [positions, ropes, 2, pairs].

        They come from the model's own module, so every kind of RoPE is followed. It gives one
        position only, if its frequencies depend on the length.
        """
        if any(kind in str(self.rotary.rope_type) for kind in ("dynamic", "longrope")):
            count = 1
        places = torch.arange(position, position + count, device=self.device)[None]
        like = places.new_empty(0, dtype=torch.float32)
        found = [torch.cat(self.rotary.forward(like, places, *each)) for each in self.ropes]
        table, pairs = torch.stack(found).permute(2, 0, 1, 3), found[0].shape[-1] // 2
        if table.shape[:3] != (count, len(found), 2) or 2 * pairs > self.head_size:
            raise NotCoveredError("its RoPE does not fit its heads")
        return table[..., :pairs].float().contiguous()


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
        is_ours = getattr(forward, "__module__", "").startswith("sparsecal.")
        if not (forward is None or is_ours or families.has_hub_kernel(module)):
            raise NotCoveredError(f"{name or 'the model'} has a forward of its own")
    if attention := families.foreign_attention(model.config.get_text_config()):
        raise NotCoveredError(f"its attention function, {attention!r}, is not transformers' own")
    return family


def family_obstacle(model: Any) -> str | None:
    try:
        check_family(model)
    except NotCoveredError as error:
        return str(error)
    return None


def read_decoder(model: Any, kernels: Kernels) -> Decoder:
    """`kernels` has those modules of the model whose weights a kernel can read."""
    family = check_family(model)
    try:
        decoder = _Reader(model, family, kernels).decoder()
    except (AttributeError, LookupError) as error:
        raise NotCoveredError(f"it is not built as its family is: {error}") from error
    if not all(_is_in_shape(block, decoder) for block in decoder.blocks):
        raise NotCoveredError("its layers differ in shape from what its sizes say")
    return decoder


class _Reader:
    def __init__(self, model: Any, family: Family, kernels: Kernels) -> None:
        self._model, self._family, self._kernels = model, family, kernels
        self._names, self._text = step_modules(model), part(model, family.text_model)
        self._config, self._like = self._text.config, self._text.norm.weight
        self._ropes: dict[tuple[str, ...], int] = {}

    def decoder(self) -> Decoder:
        family, text, head = self._family, self._text, self._model.lm_head
        modules, table = text.layers[: self._config.num_hidden_layers], text.embed_tokens
        if not modules or [m.self_attn.layer_idx for m in modules] != list(range(len(modules))):
            raise NotCoveredError("its blocks have been removed or reordered")
        blocks = [self._block(module) for module in modules]
        own_scale = torch.as_tensor(getattr(table, "embed_scale", 1)).to(self._like.dtype).item()
        return Decoder(
            self._embedding(table),
            own_scale * part(text, family.embedding_scale, 1.0),
            table.num_embeddings,
            text.rotary_emb,
            list(self._ropes),
            blocks,
            self._norm(text.norm),
            self._matrices(head)[0],
            1 / part(text, family.logit_divisor, 1.0),
            part(text, family.logit_cap, 0.0),
            self._config.num_key_value_heads,
            modules[0].self_attn.head_dim,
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
        family, mlp = self._family, module.mlp
        if "experts" not in mlp._modules:
            gate_up = self._matrices(*(part(module, path) for path in family.gate_up))
            activation = self._activation(part(module, family.activation))
            return Mlp(gate_up, self._matrices(mlp.down_proj), activation)
        matrices = self._matrices(mlp.experts)
        count, renormalises = len(matrices) // 2, bool(part(module, family.renormalises, True))
        router = Router(self._weight(mlp.gate), mlp.gate.top_k, renormalises)
        return Mlp(matrices[:count], matrices[count:], self._activation(mlp.experts.act_fn), router)

    def _activation(self, module: nn.Module) -> tuple[float, float]:
        if (found := families.activation_of(module)) is None:
            raise NotCoveredError(f"{self._names[module]} is a {type(module).__name__}")
        return found

    def _matrices(self, *modules: nn.Module) -> list[Matrix]:
        found = []
        for module in modules:
            own = (
                self._kernels[module].matrices(self._like.dtype) if module in self._kernels else []
            )
            if not own or own[0].rows.device != self._like.device:
                raise self._not_plain(module)
            found += own
        return found

    def _norm(self, module: nn.Module) -> Norm:
        family = self._family
        return Norm(self._weight(module), part(module, family.epsilon), family.gain_offset)

    def _embedding(self, module: Any) -> Tensor | None:
        if isinstance(module, PackedEmbedding) and module.heads == (self._model.lm_head,):
            table, shape = None, (module.num_embeddings, module.embedding_dim)
        else:
            table = self._weight(module, any_layout=True)
            shape = table.shape  # type: ignore[assignment]
        width = self._model.lm_head.in_features
        if shape != (module.num_embeddings, width) or getattr(module, "max_norm", None):
            raise self._not_plain(module)
        return table

    def _weight(self, module: nn.Module, any_layout: bool = False) -> Tensor:
        weight, like = module._parameters.get("weight"), self._like
        if type(weight) is not nn.Parameter or not (any_layout or weight.is_contiguous()):
            raise self._not_plain(module)
        if (weight.dtype, weight.device) != (like.dtype, like.device):
            raise self._not_plain(module)
        return weight

    def _not_plain(self, module: nn.Module) -> NotCoveredError:
        name, like = self._names[module], self._like
        return NotCoveredError(f"{name} has no plain {like.dtype} weight on {like.device}")


def _is_in_shape(block: Block, decoder: Decoder) -> bool:
    """A step trusts its sizes, so a pruned or resized model must not reach it."""
    width, size, mlp = decoder.head.inputs, decoder.head_size, block.mlp
    queries, keys, inner = block.out.inputs, decoder.kv_heads * size, mlp.down[0].inputs
    norms = *block.norms, decoder.norm
    runs = {width}, {size, queries}, {size, keys}, *[{width}] * 4
    if router := mlp.router:
        gate_up = [[2 * inner] * len(mlp.down)]
        if router.weight.shape != (len(mlp.down), width) or not 0 < router.top_k <= len(mlp.down):
            return False
    else:
        gate_up = [[inner, inner], [2 * inner]]
    return (
        queries % keys == 0
        and {each.inputs for each in (*block.qkv, *mlp.gate_up)} == {width}
        and {each.outputs for each in (block.out, *mlp.down)} == {width}
        and [each.outputs for each in block.qkv] in ([queries, keys, keys], [queries + 2 * keys])
        and [each.outputs for each in mlp.gate_up] in gate_up
        and all(
            norm is None or (norm.gains.dim() == 1 and len(norm.gains) in allowed)
            for norm, allowed in zip(norms, runs, strict=True)
        )
    )
