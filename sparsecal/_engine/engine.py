"""Hands a decoder to the CPU's `decode_token`, as tables of addresses."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparsecal._engine.cache import Slots
from sparsecal._engine.product import MATRIX, Matrix
from sparsecal._engine.step import BLOCK, ENDS, NORM, decode_token
from sparsecal._hf.describe import Block, Decoder, Norm
from sparsecal._jit import simd
from sparsecal._machine import cpu_quota


def _norm_fields(norm: Norm | None) -> tuple[Any, ...]:
    if norm is None:
        return 0, 0, 0.0, 0.0
    return norm.gains.data_ptr(), len(norm.gains), norm.epsilon, norm.offset


def _block_fields(block: Block, starts: list[int]) -> tuple[Any, ...]:
    router = block.mlp.router
    routing = (router.weight.data_ptr(), router.top_k, router.renormalises) if router else (0, 0, 0)
    numbers = block.scaling, block.score_cap, block.residual_scale, *block.mlp.activation
    return *starts, -1 if block.rope is None else block.rope, *routing, *numbers


class CpuStep:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, table = decoder, decoder.embedding  # it keeps the addresses alive
        matrices: list[Matrix] = []
        blocks = []
        for block in decoder.blocks:
            kinds = block.qkv, [block.out], block.mlp.gate_up, block.mlp.down
            starts = accumulate(map(len, kinds[:-1]), initial=len(matrices))
            blocks.append(_block_fields(block, list(starts)))
            matrices += [matrix for kind in kinds for matrix in kind]
        norms = [*(norm for block in decoder.blocks for norm in block.norms), decoder.norm]
        embedding = (0, 0, 0) if table is None else (table.data_ptr(), *table.stride())
        scales = decoder.embedding_scale, decoder.logit_scale, decoder.logit_cap
        self._model = (
            simd.FORMATS[decoder.dtype],
            np.array([(*embedding, *scales)], ENDS),
            np.array(blocks, BLOCK),
            np.array([each.fields() for each in (*matrices, decoder.head)], MATRIX),
            np.array(list(map(_norm_fields, norms)), NORM),
        )
        self._vocabulary, self._dtype = decoder.head.outputs, decoder.dtype

    def __call__(self, token: int, turns: Tensor, slots: Slots, is_dense: bool) -> Tensor:
        """The logits [1, 1, vocabulary] after one token. It is written to the next free slot."""
        logits = torch.empty(1, 1, self._vocabulary, dtype=self._dtype, device="cpu")
        decode_token(
            min(threads := torch.get_num_threads(), cpu_quota() or threads),
            *self._model,
            token,
            turns.numpy(),
            int(is_dense),
            slots.keys.data_ptr(),
            slots.values.data_ptr(),
            (*slots.keys.shape[1:], slots.values.shape[3]),
            np.array(slots.firsts()),
            slots.filled,
            logits.data_ptr(),
        )
        return logits
