"""One token through a Llama-shaped model on a GPU: five launches a block, in one CUDA graph."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsecal._engine.cache import Slots
from sparsecal._engine.gpu_kernels import TOKEN, Matrix, Scratch, attend, project
from sparsecal._hf.describe import Decoder, Norm, NotCoveredError
from sparsecal._hf.families import SILU


def _matrices(*layers: Any) -> list[Matrix]:
    return [Matrix._make(getattr(each, name) for name in Matrix._fields) for each in layers]


def _plain(norm: Norm | None) -> tuple[Tensor, float] | None:
    return None if norm is None else (norm.gains, norm.epsilon)


class GpuStep:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, size = decoder, decoder.head_size
        shapes = {(b.out.inputs, b.mlp.down[0].inputs, b.mlp.activation) for b in decoder.blocks}
        (q, inner, activation), *others = shapes
        if others or activation != SILU:
            raise NotCoveredError("on a GPU, its blocks must be of one shape, and use SiLU")
        width, logits = decoder.head.inputs, decoder.head.outputs
        with torch.inference_mode(False):
            self._scratch = Scratch(decoder.device, width, len(decoder.blocks))
            new = self._scratch.squares.new_zeros
            self._hidden, self._qkv = new(width), new(q + 2 * decoder.kv_heads * size)
            self._attended, self._turn = new(q // size, size), new(size)
            self._gate_and_up, self._logits = new(2 * inner), new(logits)
        self._replay: Callable[[], None] | None = None
        self._lock = threading.Lock()  # all calls share the tensors above

    def _launch(self, slots: Slots) -> None:
        """The step itself. It reads the token and the cache's place from `scratch.call`."""
        decoder, scratch, hidden = self._decoder, self._scratch, self._hidden
        qkv, attended, gate_and_up = self._qkv, self._attended, self._gate_and_up
        assert decoder.embedding is not None  # only packed weights have none
        hidden.copy_(decoder.embedding.index_select(0, scratch.call[TOKEN.value, None])[0])
        scratch.squares.zero_()[0].copy_(hidden.square().sum())

        for index, block in enumerate(decoder.blocks):
            before_attention, on_q, on_k, _, before_mlp, _ = map(_plain, block.norms)
            turn, on_heads = None if block.rope is None else self._turn, (on_q, on_k)
            project(qkv, hidden, _matrices(*block.qkv), scratch, before_attention)
            attend(attended, qkv, on_heads, turn, block.scaling, index, slots.values, scratch)
            project(hidden, attended, _matrices(block.out), scratch, residual=True)
            project(gate_and_up, hidden, _matrices(*block.mlp.gate_up), scratch, before_mlp)
            down = _matrices(*block.mlp.down)
            project(hidden, gate_and_up, down, scratch, gated=True, residual=True)
        project(self._logits, hidden, _matrices(decoder.head), scratch, _plain(decoder.norm))

    def __call__(self, token: int, turns: Tensor, slots: Slots, is_dense: bool) -> Tensor:
        """The logits [1, 1, vocabulary] after one token. It is written to the next free slot."""
        place = slots.filled, slots.keys.data_ptr(), slots.values.data_ptr(), slots.capacity
        call = torch.tensor([token, is_dense, *place, *slots.firsts()], device="cpu")
        with self._lock:
            self._scratch.call.copy_(call)
            self._turn.copy_(turns.flatten())
            if not self._logits.is_cuda:  # under Triton's interpreter
                self._launch(slots)
                return self._logits.to(self._decoder.dtype, copy=True)[None, None]
            with torch.cuda.device(self._logits.device):
                self._replay = self._replay or self._capture(slots)
                self._replay()
                logits = self._logits.to(self._decoder.dtype, copy=True)[None, None]
                # The next call may come on another stream. `generate` would wait here anyway.
                torch.cuda.current_stream().synchronize()
            return logits

    def _capture(self, slots: Slots) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.no_grad():
            self._launch(slots)  # compiles and allocates, which a capture must not
            with torch.cuda.graph(
                graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
            ):
                self._launch(slots)
        return graph.replay
