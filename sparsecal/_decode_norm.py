"""Gives Llama's RMS norm a fused forward: in a small model it takes a tenth of each token."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ._kernels import simd
from ._kernels.norm import rms_norm

_MAX_ELEMENTS = 1 << 16  # beyond this, torch's threads make up for its calls


def _recipe(forward: Any) -> tuple[Any, ...] | None:
    code = getattr(forward, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def is_llama_norm(module: nn.Module) -> bool:
    """By its code, which many families copy, since others use the name for another formula."""
    if "transformers" not in sys.modules or not hasattr(module, "variance_epsilon"):
        return False
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    same = _recipe(type(module).forward) == _recipe(LlamaRMSNorm.forward)
    return same and "forward" not in vars(module) and "weight" in module._parameters


class NormForward:
    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    def __call__(self, hidden_states: Tensor) -> Tensor:
        x, module = hidden_states, self.module
        weight = module._parameters.get("weight")
        if (
            not (torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing())
            and type(x) is Tensor
            and type(weight) is nn.Parameter
            and x.is_cpu
            and weight.is_cpu
            and x.dtype is weight.dtype
            and x.dtype in simd.FORMATS
            and not x.is_nested
            and 0 < x.numel() <= _MAX_ELEMENTS
            and weight.stride() == (1,)
            and weight.numel() == x.shape[-1]
        ):
            return rms_norm(x, weight, module.variance_epsilon)
        return type(module).forward(module, x)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (type(self.module).forward, self.module)
