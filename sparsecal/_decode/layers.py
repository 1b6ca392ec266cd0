"""The layer-by-layer path: each linear layer gets a forward that skips masked inputs' weights."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsecal._decode.experts import PackedExperts
from sparsecal._decode.layout import (
    dense_forward,
    is_plain_bias,
    is_plain_experts,
    is_plain_linear,
    own_forward,
    weight_rows,
)
from sparsecal._decode.long_product import PROMPT_TOKENS, needs_gradient
from sparsecal._decode.packed import PackedLinear
from sparsecal._decode.watch import Memory
from sparsecal._hooks.mask import Mask
from sparsecal._kernels.cpu import prompt, simd
from sparsecal._kernels.cpu.product import (
    MATRIX,
    MAX_TOKENS,
    Matrix,
    product_with,
    sparse_product_op,
)
from sparsecal._model.positions import Positions, Rows
from sparsecal._model.sites import Site


class SparseForward:
    """One layer's forward: the CPU kernel where it applies, and else the masked dense product."""

    def __init__(self, site: Site, mask: Mask, positions: Positions) -> None:
        self.site, self.mask, self.positions = site, mask, positions
        self.module: Any = site.module
        self.is_packed = isinstance(self.module, PackedLinear)
        self.inputs, self.outputs = site.layers[0].in_features, site.layers[0].out_features
        self._memory = Memory(self._weights())
        kept = self._memory.tensors
        self.rows = kept[0] if self.is_packed else weight_rows(self.module).detach()
        self.scales = kept[1] if self.is_packed else None
        self._described: tuple[Any, Any] = None, None  # what it was made from, and a `MATRIX`
        self.dtypes = tuple(simd.FORMATS) if self.is_packed else (self.rows.dtype,)
        self.learned_bias = (
            None if mask.bias is None else mask.bias[0].to(self.rows.device, torch.float32)
        )

    def __call__(self, input: Tensor | None = None, x: Tensor | None = None) -> Tensor:
        x = x if input is None else input  # Linear's name for it, or Conv1D's
        assert x is not None
        facts = self.positions.rows(self.site, x)
        if self._suits(x, facts):
            if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
                if self._is_current():
                    return product_with(x, facts.dense, self.outputs, self._description(x.dtype))
            elif not self.is_packed:
                rows = weight_rows(self.module)
                if rows.is_contiguous() and (rows.dtype, rows.device) == (x.dtype, x.device):
                    return sparse_product_op(x, facts.dense, rows, *self.operands(x.dtype))
        masked = self.mask.before(x, facts)
        y = self._dense_forward(self.module, masked, **self.mask.arguments(masked, facts))
        return self.mask.after(y, facts) if self.mask.changes_output else y

    def operands(self, dtype: torch.dtype) -> tuple[Any, ...]:
        """The arguments of `sparse_product` that follow the rows."""
        own = self.mask.limits
        limits = own.threshold[dtype], own.bound[dtype], own.second[dtype], self.mask.second_of_mean
        return self.scales, self.module._parameters.get("bias"), self.learned_bias, *limits

    def matrices(self, dtype: torch.dtype) -> list[Matrix]:
        """For a fused step. Empty if a kernel cannot read the layer."""
        if not (self.takes(dtype) and self._is_current()):
            return []
        return [Matrix(self.inputs, self.rows, *self.operands(dtype))]

    def takes(self, dtype: torch.dtype) -> bool:
        """Whether the weight and the bias are what a kernel needs for inputs of this dtype."""
        bias = self.module._parameters.get("bias")
        return dtype in self.dtypes and is_plain_bias(bias, dtype, self.rows.device, self.outputs)

    def _suits(self, x: Tensor, facts: Rows) -> bool:
        """Whether the kernel, which checks nothing, gives what torch would, and is the fastest."""
        is_prompt = self.is_packed and facts.dense is not None and x.dtype in prompt.DTYPES
        most_tokens = PROMPT_TOKENS - 1 if is_prompt else MAX_TOKENS
        return (
            type(x) is Tensor
            and x.is_cpu
            and self.rows.is_cpu
            and not x.is_nested
            and 0 < x.numel() <= most_tokens * self.inputs
            and x.shape[-1] == self.inputs
            and self.takes(x.dtype)
            and not needs_gradient(x, *self.module._parameters.values())
            and not torch.is_autocast_enabled("cpu")
        )

    def _description(self, dtype: torch.dtype) -> np.ndarray:
        """Kept, since making it would take as long as a small product."""
        bias, (earlier, described) = self.module._parameters.get("bias"), self._described
        source = dtype, self.mask.limits, bias is not None and bias.data_ptr()
        if source != earlier:
            described = np.array([self.matrices(dtype)[0].fields()], MATRIX)
            self._described = source, described
        return described

    def _weights(self) -> list[Any]:
        if self.is_packed:
            return [self.module._buffers.get("rows"), self.module._buffers.get("scales")]
        return [self.module._parameters.get("weight")]

    def _is_current(self) -> bool:
        """Whether the layer still reads the same memory in the same way. Its values may change."""
        return self._memory.is_read_by(self._weights())

    @property
    def _dense_forward(self) -> Any:
        return PackedLinear.forward if self.is_packed else dense_forward

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no kernels."""
        return partial, (self._dense_forward, self.module)


def _can_take(module: nn.Module, on_gpu: bool) -> bool:
    """Whether a kernel can read this layer's weight, once it is input-major."""
    if isinstance(module, PackedLinear):
        return own_forward(module) is None and module.is_whole()
    if not is_plain_linear(module):
        return False
    rows = weight_rows(module)
    return (
        rows.dtype in simd.FORMATS
        and rows.numel() > 0
        and (rows.is_contiguous() or rows.T.is_contiguous())
        and (rows.is_cuda if on_gpu else rows.is_cpu)
    )


def can_take_experts(module: Any) -> bool:
    if isinstance(module, PackedExperts):
        return own_forward(module) is None and module.is_whole()
    return is_plain_experts(module) and all(
        each.is_cpu and each.dtype in simd.FORMATS for each in module.parameters(recurse=False)
    )


def choose_sites(
    model: nn.Module, sites: Collection[Site], masks: Mapping[Site, Mask], on_gpu: bool = False
) -> list[Site]:
    """The sites that kernels can serve: masked or not, since the dense kernel is fast too."""
    by_module = {site.module: site for site in (*sites, *masks) if not site.product}
    able = {m for m, site in by_module.items() if not site.obstacle and _can_take(m, on_gpu)}
    holders = defaultdict(list)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            able -= set(module.modules())  # its fused path calls no layer, unless one has a hook
        for weight in module.parameters(recurse=False):
            holders[weight].append(module)
    addresses = Counter(weight.data_ptr() for weight in holders if type(weight) is nn.Parameter)

    chosen = [site for m, site in by_module.items() if m in able and isinstance(m, PackedLinear)]
    for weight, modules in holders.items():
        own = [by_module[m] for m in modules if m in able and m._parameters.get("weight") is weight]
        if (
            # Changing its layout must suit every module that holds it.
            len(own) + sum(isinstance(m, nn.Embedding) for m in modules) == len(modules)
            and len({weight_rows(site.module).stride() for site in own}) == 1
            # Two parameters on the same memory would come apart.
            and addresses[weight.data_ptr()] == 1
        ):
            chosen += own
    return chosen
