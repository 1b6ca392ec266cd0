"""A plain description of a decoder-only model: its arrays, and a few numbers for each block.

An array is a numpy array or a torch tensor. The engine reads only its address and its shape, so it
must be contiguous. numpy has no bf16, so there any dtype of the same size will do.

engine.json stores the names of these classes and the order of their fields, so neither may change.
A new field goes at the end, with a default that keeps the meaning of earlier files.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

Array = Any
# These two activations are `x * sigmoid(linear * x + cubic * x**3)`, and are given by their
# (linear, cubic). GELU is the tanh approximation.
SILU, GELU = (1.0, 0.0), (1.5957691216057308, 0.07135481627260025)
# Coefficients of zero stand for the square of ReLU.
RELU_SQUARED = 0.0, 0.0


class UnsupportedModelError(Exception):
    """The engine does not support a model. The message gives the reason."""


def address_of(array: Array | None) -> int:
    """Return the address of an array's first element, or 0 for None."""
    if array is None:
        return 0
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


class Matrix(NamedTuple):
    """One linear layer with its mask, which computes `mask(x).clamp(-bound, bound) @ W + biases`.

    Attributes:
        inputs: The number of input channels.
        rows: Float weights [inputs, outputs], or packed rows [rows, bytes] as in tiles.py.
        scales: The output scales of packed rows, bf16 [outputs], or None for float weights.
        bias: The layer's bias [outputs], in the model's dtype.
        learned_bias: The bias that corrects for the mask, fp32 [outputs]. A dense token gets
            neither the mask nor this bias.
        threshold: The mask zeroes the inputs whose magnitude is below this.
        bound: The clip value of the inputs.
        residual_threshold: An input reads its residual row if its magnitude is at least this.
        residual_mean_factor: If this is not 0, the cutoff for residual rows is instead this factor
            times the mean magnitude of the token's inputs.
        second_inputs: The inputs that have a residual row, as int32 in rising order. It is None if
            all inputs have one, or none does.
        has_mask: Whether the layer has a mask, even one whose threshold is 0. Only such a layer
            may multiply a prompt at 8 bits.
    """

    inputs: int
    rows: Array
    scales: Array | None = None
    bias: Array | None = None
    learned_bias: Array | None = None
    threshold: float = 0.0
    bound: float = float("inf")
    residual_threshold: float = 0.0
    residual_mean_factor: float = 0.0
    second_inputs: Array | None = None
    has_mask: bool = False

    @property
    def outputs(self) -> int:
        """Return the number of output channels."""
        return self.rows.shape[1] if self.scales is None else self.scales.shape[0]

    def masked(self, limits: Any, learned_bias: Array | None = None) -> "Matrix":
        """Return this layer with a mask, in place of any that it had.

        Args:
            limits: The values of `threshold`, `bound`, `residual_threshold` and
                `residual_mean_factor`, in that order.
            learned_bias: The mask's learned bias, fp32 [outputs], if it has one.

        Returns:
            A matrix with the same weight and bias arrays.
        """
        fields: Any = *self[:4], learned_bias, *limits, self.second_inputs, True
        return Matrix(*fields)


class TokenTable(NamedTuple):
    """The second stage of a two-stage head, which head.py describes.

    Attributes:
        rows: The head's weights at 6 bits, uint8 [tokens, bytes].
        channel_scales: The factor on each input channel's weights, fp32 [inputs].
    """

    rows: Array
    channel_scales: Array


class Norm(NamedTuple):
    """An RMS norm or a LayerNorm of each run of `len(gains)` values, such as a token or a head.

    Attributes:
        gains: The norm's weight, in the model's dtype.
        epsilon: The number that is added to the mean square.
        offset: The number that is added to each gain, which is 1 in Gemma.
        biases: A LayerNorm's bias, in the model's dtype. None makes this an RMS norm.
    """

    gains: Array
    epsilon: float
    offset: float
    biases: Array | None = None


class Router(NamedTuple):
    """The router of a mixture of experts.

    Attributes:
        weight: The router's weight, [experts, hidden size].
        top_k: The number of experts for each token.
        renormalises: Whether the softmax weights of the chosen experts are rescaled to sum to 1.
    """

    weight: Array
    top_k: int
    renormalises: bool


class Mlp(NamedTuple):
    """An MLP, or a mixture of gated experts if it has a router.

    Attributes:
        gate_up: The gate and up projections, as two matrices or as one fused matrix. An MLP without
            a gate has only its up projection, and a mixture has one fused matrix per expert.
        down: The down projection, or one per expert.
        activation: `SILU`, `GELU` or `RELU_SQUARED`.
        router: The router, or None for a plain MLP.
    """

    gate_up: list[Matrix]
    down: list[Matrix]
    activation: tuple[float, float]
    router: Router | None = None

    @property
    def has_gate(self) -> bool:
        """Say whether the activation's output is multiplied by a second projection."""
        return len(self.gate_up) > 1 or self.gate_up[0].outputs != self.down[0].inputs


class DeltaRule(NamedTuple):
    """What Gated DeltaNet has besides its projections and its convolution.

    Attributes:
        key_heads: The number of heads of the queries and the keys. Several value heads may share
            one of them.
        key_size: The number of channels in each such head.
        log_rates: The logarithm of each value head's rate of decay, which transformers calls A_log.
        step_biases: What each value head adds to its time step, which transformers calls dt_bias.
        norm: The norm on each value head's output.
    """

    key_heads: int
    key_size: int
    log_rates: Array
    step_biases: Array
    norm: Norm

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """Return the shape of the layer's fp32 state: (value heads, key size, value size)."""
        return len(self.log_rates), self.key_size, len(self.norm.gains)


class Recurrence(NamedTuple):
    """A recurrent layer that a block has in place of attention. recurrent.py describes both kinds.

    Attributes:
        weight: The weight of the short convolution, [channels, width].
        bias: Its bias [channels], or None.
        delta_rule: The rest of a Gated DeltaNet, or None for LFM2's gated convolution.
    """

    weight: Array
    bias: Array | None
    delta_rule: DeltaRule | None


class Block(NamedTuple):
    """One transformer block.

    Attributes:
        qkv: The query, key and value projections, as three matrices or as one fused matrix. In a
            recurrent block, these are the recurrent layer's input projections.
        out: The output projection of attention, or of the recurrent layer.
        mlp: The MLP.
        norms: The norms before attention, on the queries, on the keys, after attention, before the
            MLP and after the MLP. Each is None if the block lacks it.
        scaling: The scale of the attention scores.
        score_cap: The soft cap of the attention scores, or 0 for none.
        residual_scale: The scale of what attention and the MLP add to the residual stream.
        rope: The index of this block's RoPE in `Decoder.ropes`, or None if it applies none.
        window: The number of tokens that a token attends to, including itself, or None for all.
        query_rope: The index of another RoPE for the queries, or None if they use that of the keys.
        gates_attention: Whether each head's queries are followed by as many gates, whose sigmoid
            multiplies that head's output.
        recurrence: The recurrent layer that takes the place of attention, or None.
    """

    qkv: list[Matrix]
    out: Matrix
    mlp: Mlp
    norms: tuple[Norm | None, ...]
    scaling: float
    score_cap: float
    residual_scale: float
    rope: int | None
    window: int | None
    query_rope: int | None = None
    gates_attention: bool = False
    recurrence: Recurrence | None = None


class Rope(NamedTuple):
    """A rotary position embedding.

    Attributes:
        frequencies: The angle per position, for each pair of a head's channels that is rotated.
        scale: The factor on the cosines and sines.
        growth, growth_period: They are also multiplied by `1 + growth * ln(1 + position //
            growth_period)`. That is how Ministral 3 scales its queries.
    """

    frequencies: list[float]
    scale: float
    growth: float = 0.0
    growth_period: int = 1


class RopeTable:
    """Computes the cosines and sines of a model's rotary embeddings.

    The server and the fused step both use this. torch's cosine differs in the last bit, and a mask
    turns even that difference into another answer.
    """

    def __init__(self, ropes: list[Rope]) -> None:
        self._frequencies = np.array([rope.frequencies for rope in ropes], np.float32)
        numbers = np.array([rope[1:] for rope in ropes], np.float32)
        self._scales, self._growths, self._periods = numbers.T

    def __call__(self, first_position: int, count: int) -> np.ndarray:
        """Return the table at `count` positions, as fp32 [count, ropes, 2, pairs]."""
        positions = np.arange(first_position, first_position + count, dtype=np.float32)[:, None]
        angles = positions[..., None] * self._frequencies
        scales = self._scales * (1 + self._growths * np.log1p(positions // self._periods))
        return np.stack([np.cos(angles), np.sin(angles)], 2) * scales[..., None, None]


class Decoder(NamedTuple):
    """A whole decoder-only model.

    Attributes:
        dtype: The name of the dtype of all unquantized weights, and of the KV cache.
        embedding: A float table [vocabulary, hidden size], or a quantized `Matrix` with one output
            per token. It is None if the embedding is tied to the head, and read from its rows.
        embedding_scale: The factor on each embedding.
        blocks: The transformer blocks.
        norm: The final norm.
        head: The output head.
        logit_scale: The factor on the logits.
        logit_cap: The soft cap of the logits, or 0 for none.
        kv_heads: The number of key-value heads.
        head_size: The number of channels in each attention head.
        ropes: The rotary embeddings that the blocks refer to.
        context: The most tokens that the model and its rotary frequencies are made for.
        dense_prefix: The number of leading tokens that are not masked, or "prompt" to leave the
            whole prompt unmasked.
        token_table: The table of a two-stage head, or None if the head has one stage. A tied
            embedding is read from this table.
    """

    dtype: str
    embedding: Array | None
    embedding_scale: float
    blocks: list[Block]
    norm: Norm
    head: Matrix
    logit_scale: float
    logit_cap: float
    kv_heads: int
    head_size: int
    ropes: list[Rope]
    context: int
    dense_prefix: int | Literal["prompt"]
    token_table: TokenTable | None = None

    @property
    def vocabulary(self) -> int:
        """Return the number of token ids that have an embedding."""
        return self.embedding_shape[0]

    @property
    def recurrences(self) -> dict[int, Recurrence]:
        """Return the recurrent layers, by the index of their block."""
        return {i: block.recurrence for i, block in enumerate(self.blocks) if block.recurrence}

    @property
    def embedding_shape(self) -> tuple[int, ...]:
        """Return (vocabulary, hidden size), however the embedding is stored."""
        table = self.head if self.embedding is None else self.embedding
        return (table.outputs, table.inputs) if isinstance(table, Matrix) else table.shape


def check_shapes(decoder: Decoder) -> None:
    """Check that the shapes of a model's layers agree with one another.

    The kernels trust these shapes, so a pruned or resized model must not reach them.

    Args:
        decoder: The model to check.

    Raises:
        UnsupportedModelError: If any shape does not fit.
    """
    pair_counts = {len(rope.frequencies) for rope in decoder.ropes}
    if len(pair_counts) != 1 or 2 * min(pair_counts) > decoder.head_size:
        raise UnsupportedModelError("its RoPE frequencies do not fit its head size")
    embedding_fits = decoder.embedding_shape[1] == decoder.head.inputs
    if not (embedding_fits and all(_block_fits(block, decoder) for block in decoder.blocks)):
        raise UnsupportedModelError("its layers differ in shape from what its configuration says")


def _block_fits(block: Block, decoder: Decoder) -> bool:
    """Say whether the shapes of a block's layers and norms fit the decoder's sizes."""
    hidden, head_size, mlp = decoder.head.inputs, decoder.head_size, block.mlp
    q_size, kv_size, mlp_size = block.out.inputs, decoder.kv_heads * head_size, mlp.down[0].inputs
    # A norm on the queries or the keys covers either one head or all of them.
    norm_sizes = {hidden}, {head_size, q_size}, {head_size, kv_size}, *[{hidden}] * 4
    # These list the allowed outputs of the projections, both separate and fused.
    q_outputs = 2 * q_size if block.gates_attention else q_size
    qkv_sizes = [[q_outputs, kv_size, kv_size], [q_outputs + 2 * kv_size]]
    gate_up_sizes = [[mlp_size, mlp_size], [2 * mlp_size], [mlp_size]]
    if router := mlp.router:
        gate_up_sizes = [[2 * mlp_size] * len(mlp.down)]
        if router.weight.shape != (len(mlp.down), hidden) or not 0 < router.top_k <= len(mlp.down):
            return False
    outputs = [matrix.outputs for matrix in block.qkv]
    if block.recurrence:
        mixer_fits = _recurrence_fits(block.recurrence, outputs, block.out.inputs)
    else:
        mixer_fits = q_size % kv_size == 0 and outputs in qkv_sizes
    return (
        mixer_fits
        and {matrix.inputs for matrix in (*block.qkv, *mlp.gate_up)} == {hidden}
        and {matrix.outputs for matrix in (block.out, *mlp.down)} == {hidden}
        and [matrix.outputs for matrix in mlp.gate_up] in gate_up_sizes
        and len(block.norms) == len(norm_sizes) - 1
        and all(map(_norm_fits, (*block.norms, decoder.norm), norm_sizes))
    )


def _norm_fits(norm: Norm | None, sizes: set[int]) -> bool:
    """Say whether a norm is absent, or has one of these sizes."""
    return norm is None or (
        norm.gains.ndim == 1
        and len(norm.gains) in sizes
        and (norm.biases is None or norm.biases.shape == norm.gains.shape)
    )


def _recurrence_fits(recurrence: Recurrence, input_sizes: list[int], output_size: int) -> bool:
    """Say whether a recurrent layer fits the outputs of its projections, and the size it gives."""
    weight, bias, rule = recurrence
    channels = len(weight)
    if weight.ndim != 2 or not (bias is None or bias.shape == (channels,)):
        return False
    if rule is None:
        return input_sizes == [3 * channels] and output_size == channels
    heads, key_size, value_size = rule.state_shape
    return (
        heads % rule.key_heads == 0
        and rule.log_rates.shape == rule.step_biases.shape == (heads,)
        and _norm_fits(rule.norm, {value_size})
        and output_size == heads * value_size
        and channels == 2 * rule.key_heads * key_size + output_size
        and input_sizes == [channels, output_size, heads, heads]
    )
