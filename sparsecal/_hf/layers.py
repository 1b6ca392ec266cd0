"""Working with a weight that is stored input-major, as the kernels need it."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from sparsecal._engine import prompt
from sparsecal._engine.product import (
    MATRIX,
    MAX_TOKENS,
    Matrix,
    product_with,
    sparse_product_op,
    transposed,
)
from sparsecal._hf.placement import is_emulated
from sparsecal._hf.products import PROMPT_TOKENS, needs_gradient, widened_product
from sparsecal._hf.rounded import PackedExperts, PackedLinear
from sparsecal._hf.watch import Memory
from sparsecal._jit import simd
from sparsecal._masking.mask import Mask
from sparsecal._model.sites import Site
from sparsecal._model.tokens import Positions, Rows
from sparsecal._model.transformers import PRODUCTS, has_usual_form, is_conv1d


def weight_rows(module: nn.Module) -> Tensor:
    """The weight as [inputs, outputs], which is how Conv1D stores it."""
    weight: Any = module.weight
    return weight.T if isinstance(module, nn.Linear) else weight


def own_forward(module: nn.Module) -> Any:
    """The forward that was set on this very module, as accelerate does to load weights, or None.

    What a copy of a sparse model has in place of our forwards does not count.
    """
    forward = vars(module).get("forward")
    return (
        None if getattr(forward, "func", None) in (dense_forward, type(module).forward) else forward
    )


def is_plain_linear(module: nn.Module) -> bool:
    """Whether this is a Linear or Conv1D that only multiplies, by a weight that is in memory."""
    kind, weight = type(module), module._parameters.get("weight")
    return (
        (kind.forward is nn.Linear.forward or (is_conv1d(module) and kind.__name__ == "Conv1D"))
        and own_forward(module) is None
        and type(weight) is nn.Parameter
        and weight.layout is torch.strided
        and weight.is_floating_point()
        and weight.itemsize > 1
        and not (weight.is_meta or hasattr(module, "parametrizations"))
    )


def is_plain_experts(module: nn.Module) -> bool:
    """Whether these are fused experts of the usual form, with weights that are in memory."""
    weights: list[Any] = [module._parameters.get(name) for name in PRODUCTS]
    return (
        has_usual_form(module)
        and own_forward(module) is None
        and all(type(each) is nn.Parameter and not each.is_meta for each in weights)
        and weights[0].dtype == weights[1].dtype
    )


def _matrices_in(module: Any) -> list[Tensor]:
    """The weights of a plain layer, or of plain experts."""
    return [getattr(module, name) for name in (PRODUCTS if has_usual_form(module) else ["weight"])]


def _is_input_major(module: nn.Module, weight: Tensor) -> bool:
    return (weight if is_conv1d(module) else weight.mT).is_contiguous()


def is_plain_bias(
    bias: Tensor | None, dtype: torch.dtype, device: torch.device, outputs: int
) -> bool:
    """Whether a kernel, which checks nothing, can read this bias."""
    wanted = dtype, device, (outputs,), (1,)
    return bias is None or (bias.dtype, bias.device, bias.shape, bias.stride()) == wanted


def _flip(weight: Tensor) -> None:
    """Change between the two layouts of a matrix, keeping the parameter, its shape and values."""
    with torch.inference_mode(weight.is_inference()):
        old = weight.detach()
        weight.data = transposed(old).mT if old.is_contiguous() else old.contiguous()
        if weight.grad is not None:
            weight.grad = torch.empty_like(weight).copy_(weight.grad)


@contextmanager
def input_major(module: Any) -> Iterator[None]:
    """Inside this block, each of the module's inputs has one contiguous row of weights."""
    flipped = []
    try:
        for weight in _matrices_in(module):
            if not _is_input_major(module, weight):
                _flip(weight)
                flipped.append(weight)
        yield
    finally:
        for weight in flipped:
            if _is_input_major(module, weight):
                _flip(weight)


def restore_layouts(model: nn.Module) -> None:
    """Store every plain layer's weight as torch does."""
    for module in () if is_sharded(model) else model.modules():
        if is_plain_linear(module) or is_plain_experts(module):
            for weight in _matrices_in(module):
                if not weight.is_contiguous():
                    _flip(weight)


def is_sharded(model: nn.Module) -> bool:
    """Whether FSDP manages any of its weights. During a call, those look like plain ones."""
    return any("_is_fsdp_managed_module" in vars(module) for module in model.modules())


_EMULATED = {dtype for dtype in (torch.bfloat16, torch.float16) if is_emulated(dtype)}


def dense_forward(module: nn.Module, input: Tensor) -> Tensor:
    """The layer's own product."""
    return dense_product(input, weight_rows(module), module._parameters.get("bias"))


def dense_product(x: Tensor, rows: Tensor, bias: Tensor | None) -> Tensor:
    """Where torch emulates 16-bit floats, its own is some 70 times slower on contiguous rows."""
    weight = rows.T
    autocast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if autocast else weight.dtype
    if not x.is_cpu or dtype not in _EMULATED:
        return linear(x, weight, bias)
    is_plain = x.dtype == dtype and not x.is_nested and x.shape[-1] == weight.shape[1]
    if autocast or not is_plain or needs_gradient(x, weight, bias):
        return linear(x, weight.contiguous(), bias)
    return widened_product(x, rows, bias)


def contiguous_state(_: nn.Module, state: dict[str, Any], prefix: str, __: Any) -> None:
    """A state_dict hook, since savers need the usual layout."""
    copies: dict[tuple[Any, ...], Tensor] = {}  # so that tied weights stay tied
    for name, value in state.items():
        is_matrix = type(value) is Tensor and value.layout is torch.strided and value.dim() > 1
        flipped = is_matrix and not value.is_meta and value.mT.is_contiguous()
        if flipped and name.startswith(prefix):
            key = value.data_ptr(), value.shape
            if key not in copies:
                copies[key] = value.contiguous()
            state[name] = copies[key]


dense_forward.__module__ = contiguous_state.__module__ = "sparsecal.hf"  # what pickle stores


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
