"""Prefill and decoding on a CPU. To trace a token, start at `Engine.step`, and go on in step.py."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from sparsecal._engine import gemm
from sparsecal._engine.decoder import (
    RELU_SQUARED,
    Block,
    Decoder,
    Matrix,
    RopeTable,
    address_of,
    check_shapes,
)
from sparsecal._engine.gemv import matrix_record
from sparsecal._engine.head import current_preferences, table_records
from sparsecal._engine.kv_cache import KVCache
from sparsecal._engine.norms import NORM, norm_fields
from sparsecal._engine.recurrent import RECURRENCE, recurrence_fields
from sparsecal._engine.step import BLOCK, MODEL, run_tokens
from sparsecal._errors import InputError
from sparsecal._jit import simd
from sparsecal._jit.threads import thread_count

# A prompt is prefilled in chunks of this many tokens, whose activations stay near the CPU's caches.
# It is a multiple of the six tokens that the GEMM's microkernel takes.
_PREFILL_CHUNK = 252


class Engine:
    """Runs a `Decoder` on a CPU.

    An engine holds no state of a sequence, so several threads may use it, each with its own cache.

    Attributes:
        decoder: The model. It keeps alive the arrays whose addresses the compiled code reads.
        has_prefill_kernel: Whether the GEMM supports the model's dtype on this CPU.
        has_int8_prefill: Whether the GEMM multiplies a prompt by any matrix at 8 bits.
        has_experts: Whether any block is a mixture of experts.
    """

    def __init__(self, decoder: Decoder) -> None:
        """Convert a model's description into the records that compiled code reads.

        Args:
            decoder: The model. Its weights are not copied.

        Raises:
            UnsupportedModelError: If the shapes of its layers do not agree.
        """
        check_shapes(decoder)
        self.decoder = decoder
        self._like = simd.FORMATS[decoder.dtype]
        self.has_prefill_kernel = gemm.supports(self._like)
        self.has_experts = any(block.mlp.router for block in decoder.blocks)
        matrices: list[Matrix] = []
        blocks = []
        for block in decoder.blocks:
            projections = block.qkv, [block.out], block.mlp.gate_up, block.mlp.down
            starts = accumulate(map(len, projections[:-1]), initial=len(matrices))
            blocks.append(_block_fields(block, list(starts)))
            matrices += chain(*projections)
        # Without a float table, embeddings are read from the second to last matrix. That is the
        # quantized embedding, or else the head to which the embedding is tied.
        embedding, head = decoder.embedding, decoder.head
        table = None if isinstance(embedding, Matrix) else embedding
        matrices += [embedding if isinstance(embedding, Matrix) else head, head]
        norms = []
        for block in decoder.blocks:
            delta_rule = block.recurrence.delta_rule if block.recurrence else None
            norms += [*block.norms, delta_rule.norm if delta_rule else None]
        scales = decoder.embedding_scale, decoder.logit_scale, decoder.logit_cap
        sizes = decoder.kv_heads, decoder.head_size
        # Under a dense prompt the GEMM gets only prompts. Experts are scored at 16 bits, and so
        # keep 16 bits here too.
        mixtures = [block.mlp for block in decoder.blocks if block.mlp.router]
        experts = {id(matrix) for mlp in mixtures for matrix in (*mlp.gate_up, *mlp.down)}
        is_dense = decoder.dense_prefix == "prompt"
        takes_int8 = [is_dense and id(m) not in experts and gemm.suits_int8(m) for m in matrices]
        self.has_int8_prefill = any(takes_int8)
        recurrences = [recurrence_fields(block.recurrence) for block in decoder.blocks]
        self._records = (
            np.array([(address_of(table), embedding is None, *sizes, *scales)], MODEL),
            np.array(blocks, BLOCK),
            np.array(recurrences, RECURRENCE) if decoder.recurrences else None,
            np.concatenate(list(map(matrix_record, matrices, takes_int8))),
            np.array(list(map(norm_fields, [*norms, decoder.norm])), NORM),
            table_records(decoder.token_table),
        )
        self._rope_table = RopeTable(decoder.ropes)

    def new_cache(self) -> KVCache:
        """Create the KV cache for a new sequence.

        Returns:
            An empty cache. It keeps every token, even past a sliding window, so it can be trimmed.
        """
        zeros = partial(np.zeros, dtype=self._like.dtype)
        return KVCache(self.decoder, zeros, [None] * len(self.decoder.blocks))

    def warm_up(self) -> None:
        """Compile the kernels, or load them from the disk cache."""
        self.step(0, self.new_cache())

    @contextmanager
    def count_skipped_weights(self) -> Iterator[np.ndarray]:
        """Count the weights that the GEMV skips in the blocks' layers, while the context is open.

        Only one thread may use the engine meanwhile.

        Yields:
            int64 [matrices, 2]: the running number of skipped weights, and that of all weights. A
            layer counts if it has a threshold, or if ReLU gives it exact zeros.
        """
        matrices = self._records[3]
        is_sparse = matrices["threshold"] > 0
        for block, record in zip(self.decoder.blocks, self._records[1], strict=True):
            is_sparse[record["down"]] |= tuple(block.mlp.activation) == RELU_SQUARED
        counters = np.zeros((len(matrices), 2), np.int64)
        addresses = address_of(counters) + counters.strides[0] * np.arange(len(matrices))
        matrices["counters"] = np.where(is_sparse, addresses, 0)
        try:
            yield counters
        finally:
            matrices["counters"] = 0

    def prefill(self, tokens: Sequence[int], cache: KVCache, is_last: bool = True) -> np.ndarray:
        """Add a prompt, or the next chunk of a prompt, to the cache.

        In a model without experts, the result is bit-identical however the prompt is chunked.

        Args:
            tokens: The token ids.
            cache: The sequence's KV cache.
            is_last: Whether this chunk ends the prompt, so that its logits are needed. The cache
                then also takes a checkpoint of any recurrent state.

        Returns:
            The logits that follow the last token, as fp32 [vocabulary]. The array is empty if
            `is_last` is False.

        Raises:
            InputError: If there are no tokens, or they would exceed the model's context.
            IndexError: If a token id is outside the vocabulary.
        """
        if not len(tokens):
            raise InputError("a prompt needs at least one token")
        prefix, cos_sin = self.decoder.dense_prefix, self._cos_sin(cache.tokens, len(tokens))
        dense = len(tokens) if prefix == "prompt" else prefix - cache.tokens
        logits = self.run(tokens, cache, cos_sin, dense, is_prompt=True, with_logits=is_last)
        if is_last:
            cache.checkpoint()
        return logits

    def step(self, token: int, cache: KVCache) -> np.ndarray:
        """Decode one token, and add it to the cache.

        Args:
            token: The token id.
            cache: The sequence's KV cache.

        Returns:
            The logits that follow the token, as fp32 [vocabulary].

        Raises:
            InputError: If the token would exceed the model's context.
            IndexError: If the token id is outside the vocabulary.
        """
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
        """Run tokens through the model with the caller's rotary table, and add them to the cache.

        Args:
            tokens: The token ids.
            cache: The sequence's KV cache.
            cos_sin: RoPE's cosines and sines at the tokens, as fp32 [tokens, ropes, 2, pairs].
            dense: How many of the first tokens are not masked. A negative number means none.
            is_prompt: Whether to use the GEMM, where it is supported, even for a single token.
                This makes the result independent of how a prompt is chunked.
            with_logits: Whether to compute the logits.

        Returns:
            The logits that follow the last token, as fp32 [vocabulary]. The array is empty if
            `with_logits` is False.

        Raises:
            IndexError: If a token id is outside the vocabulary. The cache is then unchanged.
        """
        if not 0 <= min(tokens) <= max(tokens) < self.decoder.vocabulary:
            raise IndexError("a token is outside the model's vocabulary")
        logits = np.empty(self.decoder.head.outputs if with_logits else 0, np.float32)
        preferences = current_preferences(len(logits))
        # To numba, None is a type of its own, so the GEMM is compiled only where it is supported.
        gemm_from = None
        if self.has_prefill_kernel:
            gemm_from = 1 if is_prompt else gemm.MIN_TOKENS
        for first in range(0, len(tokens), _PREFILL_CHUNK):
            chunk = slice(first, first + _PREFILL_CHUNK)
            ids = np.array(tokens[chunk], np.int64)
            out = logits if chunk.stop >= len(tokens) else logits[:0]
            args = ids, cos_sin[chunk], max(dense - first, 0), cache.slot_mapping(len(ids)), out
            run_tokens(thread_count(), self._like, *self._records, *args, preferences, gemm_from)
            cache.advance(len(ids))
        return logits

    def _cos_sin(self, first_position: int, count: int) -> np.ndarray:
        """Return RoPE's cosines and sines at `count` positions, as [count, ropes, 2, pairs]."""
        if first_position + count > self.decoder.context:
            raise InputError(f"the model's context is {self.decoder.context:,} tokens")
        return self._rope_table(first_position, count)


def _block_fields(block: Block, starts: list[int]) -> tuple[Any, ...]:
    """Return the fields of a `BLOCK` record, given the index at which each projection starts."""
    router, rope = block.mlp.router, -1 if block.rope is None else block.rope
    routing = (address_of(router.weight), *router[1:]) if router else (0, 0, 0)
    floats = block.scaling, block.score_cap, block.residual_scale, *block.mlp.activation
    query_rope = rope if block.query_rope is None else block.query_rope
    attention = rope, query_rope, block.window or 0, block.gates_attention
    return *starts, *attention, *routing, block.mlp.has_gate, *floats
