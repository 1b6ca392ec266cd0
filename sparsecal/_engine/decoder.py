"""A decoder-only model as the engine sees it: its arrays, and a few numbers for each block.

An array is numpy's or torch's. The engine reads only its address and shape, so it must be
contiguous. In numpy, which has no bf16, any dtype of the same size will do.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

Array = Any
# Each activation is `x * sigmoid(linear * x + cubic * x**3)`, with these two numbers.
SILU, GELU = (1.0, 0.0), (1.5957691216057308, 0.07135481627260025)


class NotCoveredError(Exception):
    """Says why the engine cannot run a model."""


def address_of(array: Array | None) -> int:
    if array is None:
        return 0
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


class Matrix(NamedTuple):
    """One linear layer with its mask: `mask(x).clamp(-bound, bound) @ rows + biases`."""

    inputs: int
    rows: Array  # floats [inputs, outputs], or with `scales` the packed rows of tiles.py
    scales: Array | None = None  # bf16 [outputs]
    bias: Array | None = None  # in the model's dtype
    learned_bias: Array | None = None  # fp32. A dense token gets neither this nor the mask
    threshold: float = 0.0
    bound: float = float("inf")
    residual_threshold: float = 0.0  # an input reads its second row from this magnitude on
    residual_mean_factor: float = 0.0  # or else from this many times its token's mean magnitude
    second_inputs: Array | None = None  # int32: those that have a second row, if only some do

    @property
    def outputs(self) -> int:
        return self.rows.shape[1] if self.scales is None else self.scales.shape[0]

    def masked(self, limits: Any, learned_bias: Array | None = None) -> "Matrix":
        """`limits` has the four numbers from `threshold` on."""
        fields: Any = *self[:4], learned_bias, *limits, self.second_inputs
        return Matrix(*fields)


class Norm(NamedTuple):
    """An RMS norm, over each run of as many values as it has gains."""

    gains: Array
    epsilon: float
    offset: float  # added to each gain


class Router(NamedTuple):
    weight: Array  # [experts, width]
    top_k: int
    renormalises: bool


class Mlp(NamedTuple):
    gate_up: list[Matrix]  # a gate and an up, or both in one; with a router, one for each expert
    down: list[Matrix]
    # It is `x * sigmoid(linear * x + cubic * x**3)` with these two numbers, as SiLU and GELU are.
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


class Rope(NamedTuple):
    frequencies: list[float]  # one for each pair of a head that is turned
    scale: float  # of the cosines and sines


class Decoder(NamedTuple):
    dtype: str  # of all floats that are not rounded, and of the cache
    # [vocabulary, width], or a rounded `Matrix`. None if it is read from the head's own rows.
    embedding: Array | None
    embedding_scale: float
    blocks: list[Block]
    norm: Norm
    head: Matrix
    logit_scale: float
    logit_cap: float  # 0 for none
    kv_heads: int
    head_size: int
    ropes: list[Rope]
    context: int  # how many tokens the model and those frequencies are made for
    dense_prefix: int | Literal["prompt"]

    @property
    def vocabulary(self) -> int:
        return self.embedding_shape[0]

    @property
    def embedding_shape(self) -> tuple[int, ...]:
        table = self.head if self.embedding is None else self.embedding
        return (table.outputs, table.inputs) if isinstance(table, Matrix) else table.shape


def check_shapes(decoder: Decoder) -> None:
    """The kernels trust these sizes, so a pruned or resized model must not reach them."""
    pairs = {len(rope.frequencies) for rope in decoder.ropes}
    if len(pairs) != 1 or 2 * min(pairs) > decoder.head_size:
        raise NotCoveredError("its RoPE does not fit its heads")
    table_fits = decoder.embedding_shape[1] == decoder.head.inputs
    if not (table_fits and all(_is_in_shape(block, decoder) for block in decoder.blocks)):
        raise NotCoveredError("its layers differ in shape from what its sizes say")


def _is_in_shape(block: Block, decoder: Decoder) -> bool:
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
            norm is None or (norm.gains.ndim == 1 and len(norm.gains) in allowed)
            for norm, allowed in zip(norms, runs, strict=True)
        )
    )
