"""Reads a Llama-shaped model of transformers into the few facts that a fused step needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsecal._decode.layers import SparseForward
from sparsecal._decode.layout import own_forward
from sparsecal._decode.packed import PackedEmbedding, PackedLinear
from sparsecal._hooks.mask import Mask
from sparsecal._transformers.families import family_of, is_part_of, window_of

_STOCK = (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU, PackedLinear, PackedEmbedding, Mask)


class NotCoveredError(Exception):
    """Says why a model cannot take the fused step."""


class Norm(NamedTuple):
    gains: Tensor
    epsilon: float


class Block(NamedTuple):
    layers: tuple[SparseForward, ...]  # q, k, v, o, gate, up, down
    norms: tuple[Norm | None, ...]  # before attention, on queries, on keys, before the MLP
    scaling: float  # of the attention scores
    rotates: bool  # whether it applies RoPE
    window: int | None  # how many tokens it attends to, its own included; None for all


@dataclass(frozen=True, eq=False)
class Decoder:
    embedding: Tensor | None  # None if it is read from the packed head, which it was tied to
    vocabulary: int
    rotary: Any  # transformers' module, which owns the frequencies
    blocks: list[Block]
    norm: Norm
    head: SparseForward
    kv_heads: int
    head_size: int

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.gains.dtype

    @property
    def device(self) -> torch.device:
        return self.norm.gains.device

    @property
    def layers(self) -> list[SparseForward]:
        return [*(layer for block in self.blocks for layer in block.layers), self.head]

    @property
    def norms(self) -> list[Norm | None]:
        return [*(norm for block in self.blocks for norm in block.norms), self.norm]

    @property
    def tensors(self) -> list[Tensor]:
        """Every tensor whose address a step holds."""
        modules = [layer.module for layer in self.layers]
        found = [each for m in modules for each in (*m.parameters(), *m.buffers())]
        found += [norm.gains for norm in self.norms if norm is not None]
        return found if self.embedding is None else [*found, self.embedding]


def check_family(model: Any) -> None:
    """Raise unless every module is the one that transformers builds for a family known here."""
    if (family := family_of(model)) is None:
        raise NotCoveredError(f"{type(model).__name__} is no Llama-shaped causal language model")
    for name, module in model.named_modules():
        if not (type(module) in _STOCK or is_part_of(family, module)):
            raise NotCoveredError(f"{name or 'the model'} is a {type(module).__name__}")
        if not isinstance(own_forward(module), SparseForward | None):
            raise NotCoveredError(f"{name or 'the model'} has a forward of its own")


def read_decoder(model: Any, forwards: Mapping[nn.Module, SparseForward]) -> Decoder:
    """`forwards` has those layers of the model whose weights a kernel can read."""
    check_family(model)
    names, config, base = {m: name for name, m in model.named_modules()}, model.config, model.model
    dtype, device = base.norm.weight.dtype, base.norm.weight.device

    def layer(module: nn.Module) -> SparseForward:
        found = forwards.get(module)
        if found is None or not found.takes(dtype) or found.rows.device != device:
            raise NotCoveredError(f"{names[module]} has no plain {dtype} weight on {device}")
        return found

    def norm(module: Any) -> Norm:
        gains = module.weight
        if (type(gains), gains.dtype, gains.device, gains.stride()) != (
            nn.Parameter,
            dtype,
            device,
            (1,),
        ):
            raise NotCoveredError(f"{names[module]} has no plain {dtype} weight on {device}")
        return Norm(gains, module.variance_epsilon)

    def embedding(module: Any) -> Tensor | None:
        if isinstance(module, PackedEmbedding) and module.heads == (model.lm_head,):
            return None
        shape, table = (
            (module.num_embeddings, len(base.norm.weight)),
            module._parameters.get("weight"),
        )
        is_plain = type(table) is nn.Parameter and module.max_norm is None
        if not is_plain or (table.dtype, table.device, table.shape) != (dtype, device, shape):
            raise NotCoveredError(f"{names[module]} has no plain {dtype} weight on {device}")
        return table

    def block(module: Any) -> Block:
        attention, mlp = module.self_attn, module.mlp
        projections = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
        on_heads = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
        norms = module.input_layernorm, *on_heads, module.post_attention_layernorm
        return Block(
            tuple(map(layer, (*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj))),
            tuple(None if each is None else norm(each) for each in norms),
            attention.scaling,
            bool(getattr(attention, "use_rope", True)),
            window_of(config, attention.layer_idx),
        )

    modules = base.layers[: config.num_hidden_layers]
    if [module.self_attn.layer_idx for module in modules] != list(range(len(modules))):
        raise NotCoveredError("its blocks have been removed or reordered")
    decoder = Decoder(
        embedding(base.embed_tokens),
        base.embed_tokens.num_embeddings,
        base.rotary_emb,
        [block(module) for module in modules],
        norm(base.norm),
        layer(model.lm_head),
        config.num_key_value_heads,
        modules[0].self_attn.head_dim if modules else 0,
    )
    _check_shapes(decoder)
    return decoder


def _check_shapes(decoder: Decoder) -> None:
    """A step trusts its sizes, so a pruned or resized model must not reach it."""
    if not decoder.blocks or 2 * len(decoder.rotary.inv_freq) != decoder.head_size:
        raise NotCoveredError("it has no block, or its RoPE turns only part of each head")
    first, size = decoder.blocks[0].layers, decoder.head_size
    width, queries, inner = first[0].inputs, first[0].outputs, first[4].outputs
    keys = decoder.kv_heads * size
    shapes = [(width, queries), (width, keys), (width, keys), (queries, width)]
    shapes += [(width, inner), (width, inner), (inner, width)]
    alike = all(
        [(layer.inputs, layer.outputs) for layer in block.layers] == shapes
        and all(
            norm is None or len(norm.gains) == length
            for norm, length in zip(block.norms, (width, size, size, width), strict=True)
        )
        for block in decoder.blocks
    )
    if not alike or queries % keys or {decoder.head.inputs, len(decoder.norm.gains)} != {width}:
        raise NotCoveredError("its blocks differ in shape")
