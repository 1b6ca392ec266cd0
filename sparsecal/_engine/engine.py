"""The engine on a CPU. To trace a token, start at `Engine.step`, and go on in step.py."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from sparsecal._engine import gemm
from sparsecal._engine.decoder import Block, Decoder, Matrix, Norm, address_of, check_shapes
from sparsecal._engine.gemv import records_of
from sparsecal._engine.kv_cache import KVCache
from sparsecal._engine.step import BLOCK, ENDS, NORM, run_tokens
from sparsecal._errors import InputError
from sparsecal._jit import simd
from sparsecal._jit.threads import thread_count

_TOKENS_AT_ONCE = 252  # of a prompt: whole panels, whose activations stay near the CPU's caches


class Engine:
    """Runs a `Decoder`. It never changes, so threads may share it, each with its own cache."""

    def __init__(self, decoder: Decoder) -> None:
        check_shapes(decoder)
        self.decoder = decoder  # it keeps alive the arrays whose addresses the tables below hold
        matrices: list[Matrix] = []
        blocks = []
        for block in decoder.blocks:
            kinds = block.qkv, [block.out], block.mlp.gate_up, block.mlp.down
            starts = accumulate(map(len, kinds[:-1]), initial=len(matrices))
            blocks.append(_block_fields(block, list(starts)))
            matrices += [matrix for kind in kinds for matrix in kind]
        norms = [*(norm for block in decoder.blocks for norm in block.norms), decoder.norm]
        own = decoder.embedding
        table, by_column = (None, own) if isinstance(own, Matrix) else (own, decoder.head)
        sizes = address_of(table), decoder.kv_heads, decoder.head_size
        scales = decoder.embedding_scale, decoder.logit_scale, decoder.logit_cap
        self._like = simd.FORMATS[decoder.dtype]
        self.has_prefill_kernel = gemm.takes(self._like)
        self.has_experts = any(block.mlp.router for block in decoder.blocks)
        self._tables = (
            np.array([(*sizes, *scales)], ENDS),
            np.array(blocks, BLOCK),
            records_of([*matrices, by_column, decoder.head]),
            np.array(list(map(_norm_fields, norms)), NORM),
        )
        self._frequencies = np.array([rope.frequencies for rope in decoder.ropes], np.float32)
        self._rope_scales = np.array([rope.scale for rope in decoder.ropes], np.float32)

    def new_cache(self) -> KVCache:
        """It keeps every token, past a sliding window too, so that it can be trimmed."""
        zeros, blocks = partial(np.zeros, dtype=self._like.dtype), len(self.decoder.blocks)
        return KVCache(self.decoder, zeros, [None] * blocks)

    def warm_up(self) -> None:
        """Compile the kernels, or load them."""
        self.step(0, self.new_cache())

    @contextmanager
    def counting_zeros(self) -> Iterator[np.ndarray]:
        """It yields [matrices, 2], for one thread's steps: the weights skipped, and all of them."""
        records = self._tables[2]
        tallies, is_masked = np.zeros((len(records), 2), np.int64), records["threshold"] > 0
        records["tally"] = (address_of(tallies) + 16 * np.arange(len(records))) * is_masked
        try:
            yield tallies
        finally:
            records["tally"] = 0

    def prefill(self, tokens: Sequence[int], cache: KVCache, is_last: bool = True) -> np.ndarray:
        """Add a piece of a prompt to the cache. The last one returns the fp32 logits that follow.

        Without experts, the result is the same to the last bit however a prompt is cut up.
        """
        if not len(tokens):
            raise InputError("a prompt needs at least one token")
        prefix, cos_sin = self.decoder.dense_prefix, self._cos_sin(cache.tokens, len(tokens))
        dense = len(tokens) if prefix == "prompt" else prefix - cache.tokens
        return self.run(tokens, cache, cos_sin, dense, is_prompt=True, with_logits=is_last)

    def step(self, token: int, cache: KVCache) -> np.ndarray:
        """Add one decoded token to the cache, and return the fp32 logits that follow it."""
        prefix = self.decoder.dense_prefix
        dense = (1 if prefix == "prompt" else prefix) - cache.tokens
        return self.run([token], cache, self._cos_sin(cache.tokens, 1), dense)

    def run(
        self,
        tokens: Sequence[int],
        cache: KVCache,
        cos_sin: np.ndarray,
        dense: int,
        is_prompt: bool = False,
        with_logits: bool = True,
    ) -> np.ndarray:
        """Add tokens to the cache, and return the logits that follow the last one.

        `cos_sin` has RoPE's cosines and sines, as fp32 [tokens, ropes, 2, pairs]. The first `dense`
        tokens are not masked.
        """
        self._check(tokens)  # all of them first, so that a refusal leaves the cache as it was
        logits = np.empty(self.decoder.head.outputs if with_logits else 0, np.float32)
        # None is a type of its own, so numba compiles the prompt's product only where it is used.
        prompt_from = (1 if is_prompt else gemm.FEWEST_TOKENS) if self.has_prefill_kernel else None
        for first in range(0, len(tokens), _TOKENS_AT_ONCE):
            part = slice(first, first + _TOKENS_AT_ONCE)
            own, out = (
                np.array(tokens[part], np.int64),
                logits[: 0 if part.stop < len(tokens) else None],
            )
            work = own, cos_sin[part], max(dense - first, 0), cache.places(len(own)), out
            run_tokens(thread_count(), self._like, *self._tables, *work, prompt_from)
            cache.advance(len(own))
        return logits

    def _check(self, tokens: Sequence[int]) -> None:
        if not 0 <= min(tokens) <= max(tokens) < self.decoder.vocabulary:
            raise IndexError("a token is outside the model's vocabulary")

    def _cos_sin(self, position: int, count: int) -> np.ndarray:
        """RoPE's cosines and sines."""
        if position + count > self.decoder.context:
            raise InputError(f"the model's context is {self.decoder.context:,} tokens")
        places = np.arange(position, position + count, dtype=np.float32)
        angles = places[:, None, None] * self._frequencies
        return np.stack([np.cos(angles), np.sin(angles)], 2) * self._rope_scales[:, None, None]


def _norm_fields(norm: Norm | None) -> tuple[Any, ...]:
    if norm is None:
        return 0, 0, 0.0, 0.0
    return address_of(norm.gains), len(norm.gains), norm.epsilon, norm.offset


def _block_fields(block: Block, starts: list[int]) -> tuple[Any, ...]:
    router = block.mlp.router
    routing = (address_of(router.weight), *router[1:]) if router else (0, 0, 0)
    numbers = block.scaling, block.score_cap, block.residual_scale, *block.mlp.activation
    return *starts, -1 if block.rope is None else block.rope, block.window or 0, *routing, *numbers
