"""One token through a Llama-shaped model on a GPU: five launches a block, in one CUDA graph."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from sparsecal._engine.decoder import SILU, Decoder, Norm, NotCoveredError, check_shapes
from sparsecal._engine.gpu_kernels import TOKEN, Scratch, attend, project
from sparsecal._engine.kv_cache import KVCache


def _plain(norm: Norm | None) -> tuple[Tensor, float] | None:
    return None if norm is None else (norm.gains, norm.epsilon)


class GpuEngine:
    """It has only `run`, for one token. A prompt is best left to torch's own products."""

    def __init__(self, decoder: Decoder) -> None:
        check_shapes(decoder)
        self.decoder, size = decoder, decoder.head_size
        shapes = {(b.out.inputs, b.mlp.down[0].inputs, b.mlp.activation) for b in decoder.blocks}
        (q, inner, activation), *others = shapes
        if others or activation != SILU:
            raise NotCoveredError("on a GPU, its blocks must be of one shape, and use SiLU")
        width, logits = decoder.head.inputs, decoder.head.outputs
        with torch.inference_mode(False):
            self._scratch = Scratch(decoder.norm.gains.device, width, len(decoder.blocks))
            new = self._scratch.squares.new_zeros
            self._hidden, self._qkv = new(width), new(q + 2 * decoder.kv_heads * size)
            self._attended, self._turn = new(q // size, size), new(size)
            self._gate_and_up, self._logits = new(2 * inner), new(logits)
        self._replay: Callable[[], None] | None = None
        self._lock = threading.Lock()  # all calls share the tensors above

    def _launch(self, cache: KVCache) -> None:
        """The step itself. It reads the token and the cache's place from `scratch.call`."""
        decoder, scratch, hidden = self.decoder, self._scratch, self._hidden
        qkv, attended, gate_and_up = self._qkv, self._attended, self._gate_and_up
        table = decoder.head.rows.T if decoder.embedding is None else decoder.embedding
        values = cache.cache_groups[0].values
        hidden.copy_(table.index_select(0, scratch.call[TOKEN.value, None])[0])
        scratch.squares.zero_()[0].copy_(hidden.square().sum())

        for index, block in enumerate(decoder.blocks):
            before_attention, on_q, on_k, _, before_mlp, _ = map(_plain, block.norms)
            turn, on_heads = None if block.rope is None else self._turn, (on_q, on_k)
            project(qkv, hidden, block.qkv, scratch, before_attention)
            attend(attended, qkv, on_heads, turn, block.scaling, index, values, scratch)
            project(hidden, attended, [block.out], scratch, residual=True)
            project(gate_and_up, hidden, block.mlp.gate_up, scratch, before_mlp)
            project(hidden, gate_and_up, block.mlp.down, scratch, gated=True, residual=True)
        project(self._logits, hidden, [decoder.head], scratch, _plain(decoder.norm))

    def run(self, tokens: Sequence[int], cache: KVCache, cos_sin: Tensor, dense: int) -> Tensor:
        """As `Engine.run`, with the turns and the logits on the GPU."""
        if not 0 <= tokens[0] < self.decoder.vocabulary:
            raise IndexError("a token is outside the model's vocabulary")
        call = torch.from_numpy(np.concatenate([[tokens[0], dense > 0], cache.places().ravel()]))
        with self._lock:
            self._scratch.call.copy_(call)
            self._turn.copy_(cos_sin.flatten())
            cache.advance()
            if not self._logits.is_cuda:  # under Triton's interpreter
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
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.no_grad():
            self._launch(cache)  # compiles and allocates, which a capture must not
            with torch.cuda.graph(
                graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
            ):
                self._launch(cache)
        return graph.replay
