"""Speeds up a 16-bit model on a CPU that has no instructions for its dtype.

torch's own matmuls are several times slower there, and those of a backward pass some 70 times. An
fp32 copy of the model would take three times the memory, and run at half the speed. So the matmuls
go to the prefill kernel or are upcast block by block, and attention is upcast to fp32.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from sparsecal._engine import gemm
from sparsecal._engine.decoder import Matrix
from sparsecal._hf.checkpoints.placement import is_emulated
from sparsecal._hf.quantization.matmul import is_plain_bias, prefill_matmul, upcast_matmul
from sparsecal._hf.quantization.packing import FORMATS

_aten = torch.ops.aten
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu.default
_ATTENTION_BACKWARD = _aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def fast_matmul(x: Tensor, rows: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ rows + bias` in 16-bit integers where the prefill kernel can, or else in fp32.

    Args:
        x: A 16-bit CPU tensor [..., inputs].
        rows: The weight [inputs, outputs], in the dtype of `x`.
        bias: [outputs], or None.

    Returns:
        The output [..., outputs], in the dtype of `x`.
    """
    inputs, outputs = rows.shape
    is_plain = (rows.is_contiguous() or rows.T.is_contiguous()) and is_plain_bias(bias, x, outputs)
    is_empty = x.numel() == 0 or outputs == 0
    if is_plain and not is_empty and x.dtype in FORMATS and gemm.supports(FORMATS[x.dtype]):
        return prefill_matmul(x, Matrix(inputs, rows, None, bias))
    return upcast_matmul(x, rows, bias)


def _upcast(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _is_16_bit(x: Tensor, other: Tensor) -> bool:
    """Say whether both tensors have the same 16-bit dtype."""
    return x.dtype == other.dtype and x.dtype in (torch.bfloat16, torch.float16)


class _UpcastMode(TorchDispatchMode):
    """Replaces the operators that linear layers, experts and attention come down to."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Keywords make the tuple longer, so a matmul with any, such as `alpha`, is left to torch.
        match (op, *args, *kwargs):
            case (_aten.mm.default, x, rows) if _is_16_bit(x, rows):
                return fast_matmul(x, rows)
            case (_aten.addmm.default, bias, x, rows) if _is_16_bit(x, rows) and bias.dim() == 1:
                return fast_matmul(x, rows, bias)
            case (_aten._grouped_mm.default, x, experts, ends) if _is_16_bit(x, experts):
                tokens_by_expert = x.tensor_split(ends[:-1].tolist())
                return torch.cat(list(map(fast_matmul, tokens_by_expert, experts)))
            case (_, x, *_) if op in (_ATTENTION, _ATTENTION_BACKWARD) and _is_16_bit(x, x):
                args, kwargs = tree_map_only(Tensor, _upcast, (args, kwargs))
                results = op(*args, **kwargs)
                # The forward's second result, the log-sum-exp, is fp32 for any input.
                count = 1 if op is _ATTENTION else len(results)
                return (*(result.to(x.dtype) for result in results[:count]), *results[count:])
        return op(*args, **kwargs)


def upcasting(model: Any) -> AbstractContextManager[Any]:
    """Return a context in which this thread's 16-bit matmuls and attention take the faster paths.

    Args:
        model: A transformers model.

    Returns:
        The context. It does nothing unless the model is on a CPU that emulates the model's dtype.
    """
    is_slow = model.device.type == "cpu" and is_emulated(model.dtype)
    return _UpcastMode() if is_slow else nullcontext()
