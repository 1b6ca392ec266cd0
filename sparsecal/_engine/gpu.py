"""Decodes a token of a Llama-shaped model on a GPU, in one CUDA graph of five launches a block."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sparsecal._engine.decoder import SILU, Decoder, Norm, UnsupportedModelError, check_shapes
from sparsecal._engine.gpu_kernels import TOKEN, Scratch, attend, project
from sparsecal._engine.kv_cache import KVCache


def _norm_argument(norm: Norm | None) -> tuple[Tensor, float] | None:
    """Return a norm as the kernels take it: (gains, epsilon)."""
    return None if norm is None else (norm.gains, norm.epsilon)


class GpuEngine:
    """Runs a `Decoder` on a GPU, one token at a time. Prefill is best left to torch's matmuls.

    Attributes:
        decoder: The model, whose arrays are tensors on one GPU.
    """

    def __init__(self, decoder: Decoder) -> None:
        """Allocate the activations that every step reuses.

        Args:
            decoder: The model. Its weights are not copied.

        Raises:
            UnsupportedModelError: If its blocks differ in shape, or use an activation other than
                SiLU.
        """
        check_shapes(decoder)
        self.decoder, head_size = decoder, decoder.head_size
        shapes = {(b.out.inputs, b.mlp.down[0].inputs, b.mlp.activation) for b in decoder.blocks}
        (q_size, mlp_size, activation), *other_shapes = shapes
        if other_shapes or activation != SILU:
            raise UnsupportedModelError(
                "on a GPU, all its blocks must have the same shape and use SiLU"
            )
        hidden_size, kv_size = decoder.head.inputs, decoder.kv_heads * head_size
        # Tensors from inference mode could not be written to in a later call outside that mode.
        with torch.inference_mode(False):
            self._scratch = Scratch(decoder.norm.gains.device, hidden_size, len(decoder.blocks))
            zeros = self._scratch.squares.new_zeros
            self._hidden, self._qkv = zeros(hidden_size), zeros(q_size + 2 * kv_size)
            self._attended, self._cos_sin = zeros(q_size // head_size, head_size), zeros(head_size)
            self._gate_up, self._logits = zeros(2 * mlp_size), zeros(decoder.head.outputs)
        self._replay: Callable[[], None] | None = None
        # All calls use the tensors above, so only one may run at a time.
        self._lock = threading.Lock()

    def _launch(self, cache: KVCache) -> None:
        """Launch one step's kernels, which read the token and its slots from `Scratch.metadata`."""
        decoder, scratch, hidden = self.decoder, self._scratch, self._hidden
        qkv, attended, gate_up = self._qkv, self._attended, self._gate_up
        table = decoder.head.rows.T if decoder.embedding is None else decoder.embedding
        values = cache.cache_groups[0].values
        hidden.copy_(table.index_select(0, scratch.metadata[TOKEN.value, None])[0])
        scratch.squares.zero_()[0].copy_(hidden.square().sum())

        for index, block in enumerate(decoder.blocks):
            attention_norm, q_norm, k_norm, _, mlp_norm, _ = map(_norm_argument, block.norms)
            cos_sin = None if block.rope is None else self._cos_sin
            project(qkv, hidden, block.qkv, scratch, attention_norm)
            attend(attended, qkv, (q_norm, k_norm), cos_sin, block.scaling, index, values, scratch)
            project(hidden, attended, [block.out], scratch, residual=True)
            project(gate_up, hidden, block.mlp.gate_up, scratch, mlp_norm)
            project(hidden, gate_up, block.mlp.down, scratch, gated=True, residual=True)
        project(self._logits, hidden, [decoder.head], scratch, _norm_argument(decoder.norm))

    def run(self, tokens: Sequence[int], cache: KVCache, cos_sin: Tensor, dense: int) -> Tensor:
        """Decode one token, and add it to the cache.

        Args:
            tokens: A list of one token id.
            cache: The sequence's KV cache, on the GPU.
            cos_sin: RoPE's cosines and sines at the token, as fp32 [1, 1, 2, head size / 2].
            dense: A positive number if the token is not masked.

        Returns:
            The logits that follow the token, as fp32 [vocabulary] on the GPU.

        Raises:
            IndexError: If the token id is outside the vocabulary.
        """
        if not 0 <= tokens[0] < self.decoder.vocabulary:
            raise IndexError("a token is outside the model's vocabulary")
        metadata = np.concatenate([[tokens[0], int(dense > 0)], cache.slot_mapping().ravel()])
        with self._lock:
            self._scratch.metadata.copy_(torch.from_numpy(metadata))
            self._cos_sin.copy_(cos_sin.flatten())
            cache.advance()
            if not self._logits.is_cuda:  # Triton's interpreter runs on the CPU, without graphs.
                self._launch(cache)
                return self._logits.clone()
            with torch.cuda.device(self._logits.device):
                self._replay = self._replay or self._capture(cache)
                self._replay()
                logits = self._logits.clone()
                # The next call may come on another stream. `generate` would wait here anyway.
                torch.cuda.current_stream().synchronize()
            return logits

    def _capture(self, cache: KVCache) -> Callable[[], None]:
        """Capture one step as a CUDA graph, and return the function that replays it."""
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.no_grad():
            # The first launch compiles and allocates, which is not allowed during a capture.
            self._launch(cache)
            stream = torch.cuda.Stream()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._launch(cache)
        return graph.replay
