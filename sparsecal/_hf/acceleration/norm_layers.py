"""Runs transformers' RMS norms as one kernel call each, for models that decode layer by layer.

Such a norm is about eight of torch's operators, and on one token each of them costs more in
overhead than the whole norm takes to compute.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._engine.gemv import MAX_TOKENS
from sparsecal._engine.norms import rms_norm_kernel
from sparsecal._hf.families import is_stock
from sparsecal._hf.quantization.matmul import is_plain_bias, is_plain_input
from sparsecal._hf.quantization.packing import FORMATS

# A norm keeps its epsilon under one of these names.
_EPSILON_NAMES = "variance_epsilon", "eps"
# The kernel must match a norm's own forward this closely, on fp32 values.
_TOLERANCE = 1e-5


def norm_forward(norm: Any, epsilon_name: str, offset: float, *args: Any, **kwargs: Any) -> Any:
    """Compute a norm with the kernel, or with its own forward unless the call is one of decoding.

    Args:
        norm: The module.
        epsilon_name: The name of its attribute that holds the epsilon.
        offset: What it adds to its weight.
        *args, **kwargs: The arguments of the call.
    """
    if len(args) == 1 and not kwargs and is_plain_input(x := args[0]) and x.dim() > 1:
        weight, size = norm._parameters.get("weight"), x.shape[-1]
        # The input is [batch, tokens, size], or has a further axis for the heads.
        is_decoding = 0 < x.shape[:2].numel() <= MAX_TOKENS and size > 0
        if is_decoding and type(weight) is nn.Parameter and is_plain_bias(weight, x, size):
            out = torch.empty_like(x)
            addresses = out.data_ptr(), x.data_ptr(), weight.data_ptr()
            numbers = x.numel(), size, float(getattr(norm, epsilon_name)), offset
            rms_norm_kernel(FORMATS[x.dtype], *addresses, *numbers)
            return out
    return type(norm).forward(norm, *args, **kwargs)


def kernel_forward(module: nn.Module) -> Any:
    """Return a `forward` that runs a module on the kernel, or None unless it is a plain RMS norm.

    Families define their norms in many ways. So a copy of the module with random weights is run,
    and must give what the kernel would.
    """
    weight, cls = module._parameters.get("weight"), type(module)
    name = next((name for name in _EPSILON_NAMES if type(vars(module).get(name)) is float), None)
    is_simple = len(module._parameters) == 1 and not (module._modules or module._buffers)
    if not (name and is_simple and cls.__name__.endswith("RMSNorm") and is_stock(cls.forward)):
        return None
    if type(weight) is not nn.Parameter or weight.dim() != 1 or not weight.is_cpu:
        return None
    generator = torch.Generator().manual_seed(0)
    gains, *rows = torch.randn(3, len(weight), generator=generator, dtype=torch.float32)
    # The second row is so small that the place of the epsilon shows.
    x, probe = torch.stack([rows[0], rows[1] * 1e-3])[None], cls.__new__(cls)
    vars(probe).update(vars(module), _parameters={"weight": gains})
    try:
        expected: Tensor = cls.forward(probe, x)
    except (TypeError, RuntimeError, AttributeError):  # The norm needs other arguments.
        return None
    normalized = x * (x.square().mean(-1, keepdim=True) + getattr(module, name)).rsqrt()
    for offset in (0.0, 1.0):
        ours = normalized * (gains + offset)
        if expected.shape == x.shape and ours.allclose(expected.float(), _TOLERANCE, _TOLERANCE):
            return partial(norm_forward, module, name, offset)
    return None


# Pickles refer to this function by a module path that never changes.
norm_forward.__module__ = "sparsecal.hf"
