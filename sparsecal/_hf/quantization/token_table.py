"""Builds and reads the table of a two-stage head with torch. `_engine/head.py` explains both."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sparsecal._engine import head
from sparsecal._engine.decoder import Matrix, TokenTable
from sparsecal._engine.head import GROUP_SIZE, TOKEN_TILE_BYTES, VALUE_BYTES, ZERO_POINT
from sparsecal._engine.tiles import GROUPS, TILE
from sparsecal._hf.quantization.matmul import multiply, suits_kernels
from sparsecal._hf.quantization.packing import FORMATS, allocate
from sparsecal._schemes import DRAFT_INPUT_FRACTION, REFINED_FRACTION

# This many tokens are converted to fp32 at a time, which bounds the memory of the copy.
_TOKENS_AT_ONCE = 1024


def pack_token_table(weight: Tensor, energy: np.ndarray | None) -> TokenTable:
    """Quantize a head's weight to 6 bits, with a row for each token.

    As in AWQ, a channel with large inputs is scaled up first, which makes its weights more precise.
    Without that, the table alone would cost GPT-2 a KL of 0.19, and with it 0.009.

    Args:
        weight: A CPU tensor [tokens, inputs].
        energy: The sum of squares of each input channel, [inputs], or None if it is not known.

    Returns:
        The table.
    """
    (tokens, inputs), slabs = weight.shape, weight.detach().split(_TOKENS_AT_ONCE)
    squares = torch.stack([slab.float().square().sum(0) for slab in slabs]).sum(0)
    importance = torch.ones(inputs) if energy is None else torch.tensor(energy)
    # No channel counts for less than the median one, since a tied embedding needs them all.
    importance = (importance / importance.median()).nan_to_num(1, 1).clamp(min=1).float()
    channel_scales = (squares / tokens / importance).pow(0.25).clamp(min=1e-15)
    rows = allocate(head.table_shape(inputs, tokens), torch.uint8)
    for slab, slab_rows in zip(slabs, rows.split(_TOKENS_AT_ONCE), strict=True):
        padded = pad(slab.float() / channel_scales, (0, -inputs % TILE))
        groups = padded.view(len(slab), -1, GROUPS, GROUP_SIZE)
        # The scale's sign maps the peak to the negative side, which has one more value.
        low, high = groups.aminmax(dim=-1, keepdim=True)
        scales = (torch.where(-low > high, low, high) / -ZERO_POINT).bfloat16()
        values = ((groups / scales).nan_to_num(0).round() + ZERO_POINT).clamp(0, 63).byte()
        top_bits = values[:, :, 3:] >> _shifts(weight.device) << 6
        parts = values[:, :, :3] | top_bits, scales.view(torch.uint8)
        slab_rows.copy_(torch.cat([part.flatten(2) for part in parts], 2).flatten(1))
    return TokenTable(rows, channel_scales)


def _shifts(device: torch.device) -> Tensor:
    """Return the position in a fourth group's value of the bits that each other group carries."""
    return torch.arange(0, 6, 2, dtype=torch.uint8, device=device)[:, None]


def dequantize_tokens(rows: Tensor, channel_scales: Tensor) -> Tensor:
    """Dequantize some rows [n, bytes] of a table into fp32 weights [n, inputs], on any device."""
    tiles = rows.unflatten(1, (-1, TOKEN_TILE_BYTES))
    stored = tiles[..., :VALUE_BYTES].unflatten(2, (3, GROUP_SIZE))
    fourth = (stored >> 6 << _shifts(rows.device)).sum(2, keepdim=True, dtype=torch.uint8)
    scales = tiles[..., VALUE_BYTES:].contiguous().view(torch.bfloat16)
    weights = (torch.cat([stored & 63, fourth], 2).float() - ZERO_POINT) * scales[..., None]
    return weights.flatten(1)[:, : len(channel_scales)] * channel_scales


def _is_among_largest(values: Tensor, fraction: float) -> Tensor:
    """Return True at the largest `fraction` of each row's values, at their ties, and at NaN."""
    count = int(fraction * values.shape[-1]) + 1
    cutoff = values.detach().topk(count, sorted=False).values.amin(-1, keepdim=True)
    return ~(values < cutoff)


def two_stage_matmul(x: Tensor, matrix: Matrix, table: TokenTable) -> Tensor:
    """Compute a two-stage head's logits.

    Args:
        x: The head's input [..., inputs].
        matrix: The head's int4 rows and its bias.
        table: The head's table.

    Returns:
        The logits [..., tokens], in the dtype of `x`.
    """
    logits = multiply(x * _is_among_largest(x.abs(), DRAFT_INPUT_FRACTION), matrix).float()
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    if not is_traced and suits_kernels(x, matrix):
        x32 = x.detach().float().reshape(-1, matrix.inputs).contiguous()
        drafts = logits.view(len(x32), -1).numpy()
        head.refine_rows(drafts, x32.numpy(), matrix, table, FORMATS[x.dtype])
        return logits.to(x.dtype)
    # Elsewhere it is faster to compute every token from the table than to gather the best ones.
    rows, channel_scales = (tensor.to(x.device) for tensor in table)
    slabs = (dequantize_tokens(slab, channel_scales) for slab in rows.split(8 * _TOKENS_AT_ONCE))
    refined = torch.cat([x.float() @ slab.T for slab in slabs], -1).float()
    refined = refined if matrix.bias is None else refined + matrix.bias
    is_refined = _is_among_largest(logits, REFINED_FRACTION)
    shift = ((refined - logits) * is_refined).sum(-1, keepdim=True) / is_refined.sum(-1, True)
    if not is_traced and len(preferences := head.current_preferences(matrix.outputs)):
        scores = logits + torch.from_numpy(preferences).to(x.device)
        is_refined = is_refined | _is_among_largest(scores, REFINED_FRACTION) & ~scores.isneginf()
    return torch.where(is_refined, refined, logits + shift).to(x.dtype)
