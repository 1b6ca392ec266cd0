"""One token through a Llama-shaped model on a GPU: five launches a block, in one CUDA graph."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from sparsecal._decode.cache import Slots
from sparsecal._decode.layers import SparseForward
from sparsecal._decode.llama import Decoder
from sparsecal._kernels.cuda.step import POSITION, TOKEN, Matrix, Scratch, attend, project


def _matrix(layer: SparseForward) -> Matrix:
    _, bias, learned_bias, threshold, bound, *_ = layer.operands(layer.rows.dtype)
    return Matrix(layer.rows, bias, learned_bias, threshold, bound)


class GpuStep:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, size = decoder, decoder.head_size
        q, k, v, _, gate, up, _ = (layer.outputs for layer in decoder.blocks[0].layers)
        width, logits = decoder.head.inputs, decoder.head.outputs
        with torch.inference_mode(False):
            self._scratch = Scratch(decoder.device, width, len(decoder.blocks))
            new = self._scratch.squares.new_zeros
            self._hidden, self._qkv, self._attended = (
                new(width),
                new(q + k + v),
                new(q // size, size),
            )
            self._gate_and_up, self._logits = new(gate + up), new(logits)
            self._frequencies, self._rope_scale = new(size // 2), new(())
        self._rope: tuple[Tensor | None, float] = None, 0.0  # what those two were copied from
        self._replay: Callable[[], None] | None = None
        self._lock = threading.Lock()  # all calls share the tensors above

    def _launch(self, slots: Slots) -> None:
        """The step itself. It reads the token and the cache's place from `scratch.call`."""
        decoder, scratch, hidden = self._decoder, self._scratch, self._hidden
        qkv, attended, gate_and_up = self._qkv, self._attended, self._gate_and_up
        assert decoder.embedding is not None  # only packed weights have none
        hidden.copy_(decoder.embedding.index_select(0, scratch.call[TOKEN.value, None])[0])
        scratch.squares.zero_()[0].copy_(hidden.square().sum())
        angles = scratch.call[POSITION.value] * self._frequencies
        turn = torch.cat([angles.cos(), angles.sin()]) * self._rope_scale

        for index, block in enumerate(decoder.blocks):
            q, k, v, out, gate, up, down = map(_matrix, block.layers)
            before_attention, *on_heads, before_mlp = block.norms
            own_turn = turn if block.rotates else None
            project(qkv, hidden, (q, k, v), scratch, before_attention)
            attend(attended, qkv, on_heads, own_turn, block.scaling, index, slots.values, scratch)
            project(hidden, attended, (out,), scratch, residual=True)
            project(gate_and_up, hidden, (gate, up), scratch, before_mlp)
            project(hidden, gate_and_up, (down,), scratch, gated=True, residual=True)
        project(self._logits, hidden, (_matrix(decoder.head),), scratch, decoder.norm)

    def __call__(self, token: int, position: int, slots: Slots, is_dense: bool) -> Tensor:
        """The logits [1, 1, vocabulary] after one token. It is written to the next free slot."""
        place = slots.filled, slots.keys.data_ptr(), slots.values.data_ptr(), slots.capacity
        call = torch.tensor([token, position, is_dense, *place, *slots.firsts()], device="cpu")
        with self._lock:
            self._scratch.call.copy_(call)
            self._follow_rope()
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

    def _follow_rope(self) -> None:
        """Some kinds of RoPE change their frequencies as the sequence grows."""
        rotary = self._decoder.rotary
        if rotary.inv_freq is not self._rope[0] or rotary.attention_scaling != self._rope[1]:
            self._rope = rotary.inv_freq, rotary.attention_scaling
            self._frequencies.copy_(rotary.inv_freq)
            self._rope_scale.fill_(rotary.attention_scaling)

    def _capture(self, slots: Slots) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.no_grad():
            self._launch(slots)  # compiles and allocates, which a capture must not
            with torch.cuda.graph(
                graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"
            ):
                self._launch(slots)
        return graph.replay
