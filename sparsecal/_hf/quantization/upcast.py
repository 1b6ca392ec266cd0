"""Multiplies 16-bit matrices with our kernel, on a CPU that has no instructions for them.

torch's own products there are several times slower, and those of a backward pass some 70 times. A
copy of the model in fp32 would take three times the memory, and run at half the speed.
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
_ATTENTION = (
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
)


def fast_matmul(x: Tensor, rows: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ rows + bias`, through 16-bit integers where the kernel can, and otherwise fp32."""
    inputs, outputs = rows.shape
    is_plain = (rows.is_contiguous() or rows.T.is_contiguous()) and is_plain_bias(bias, x, outputs)
    if is_plain and x.numel() * outputs and x.dtype in FORMATS and gemm.takes(FORMATS[x.dtype]):
        return prefill_matmul(x, Matrix(inputs, rows, None, bias))
    return upcast_matmul(x, rows, bias)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _is_16_bits(x: Tensor, rows: Tensor) -> bool:
    return x.dtype == rows.dtype in (torch.bfloat16, torch.float16)


class _Widening(TorchDispatchMode):
    """Replaces the operators that linear layers, experts and attention come down to."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Keywords make the tuple longer, so a call that has any, such as `alpha`, is left to torch.
        match (op, *args, *(kwargs or ())):
            case (_aten.mm.default, x, rows) if _is_16_bits(x, rows):
                return fast_matmul(x, rows)
            case (_aten.addmm.default, bias, x, rows) if _is_16_bits(x, rows) and bias.dim() == 1:
                return fast_matmul(x, rows, bias)
            case (_aten._grouped_mm.default, x, experts, ends) if _is_16_bits(x, experts):
                groups = x.tensor_split(ends[:-1].tolist())  # each expert's tokens
                return torch.cat(list(map(fast_matmul, groups, experts)))
            case (_, x, *_) if op in _ATTENTION and _is_16_bits(x, x):
                found = op(
                    *tree_map_only(Tensor, _widened, args),
                    **tree_map_only(Tensor, _widened, kwargs or {}),
                )
                narrow = 1 if op is _ATTENTION[0] else len(found)  # its other result is fp32 anyway
                return (*(each.to(x.dtype) for each in found[:narrow]), *found[narrow:])
        return op(*args, **kwargs or {})


def upcasting(model: Any) -> AbstractContextManager[Any]:
    """It acts on this thread alone, and only if the CPU is slow at the model's dtype."""
    is_slow = model.device.type == "cpu" and is_emulated(model.dtype)
    return _Widening() if is_slow else nullcontext()
