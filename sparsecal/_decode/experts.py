"""The experts of a mixture: rounded, and behind the CPU's kernels.

Their masks stay visitors of `_hooks/experts.py`. A product skips the zeros that those leave, and
only the fused step masks for itself.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._decode.layout import dense_product
from sparsecal._decode.long_product import needs_gradient, packed_product
from sparsecal._decode.watch import Memory
from sparsecal._hooks.experts import run_experts
from sparsecal._hooks.mask import Mask
from sparsecal._kernels.cpu import packing
from sparsecal._kernels.cpu.product import MAX_TOKENS, Matrix, sparse_product
from sparsecal._run.widths import WIDTHS, Weights, Width
from sparsecal._transformers.experts import PRODUCTS, Features, fused_products


def _by_expert(x: Tensor, ends: Tensor, product: Callable[[int, Tensor], Tensor]) -> Tensor:
    """`product(expert, its rows)` for each expert that has any. `ends` says where its rows end."""
    spans = enumerate(pairwise([0, *ends.tolist()]))
    parts = [product(expert, x[first:last]) for expert, (first, last) in spans if last > first]
    return torch.cat(parts) if parts else product(0, x)


class PackedExperts(nn.Module):
    """Takes the place of transformers' fused experts. Each matrix is stored as a PackedLinear's."""

    __module__ = "sparsecal.hf"  # the name that pickle stores
    has_gate, config = True, None  # as `_hooks/experts.py` expects of experts

    def __init__(self, original: Any, weights: Weights) -> None:
        super().__init__()
        self.num_experts, self.weights = len(original.down_proj), weights
        self.features: dict[str, Features] = fused_products(original)
        self.act_fn = original.act_fn
        for product, (inputs, outputs) in self.features.items():
            shape = self.num_experts, *packing.packed_shape(inputs, outputs, self.width)
            rows = torch.empty(shape, dtype=torch.uint8, device="meta")
            scales = torch.empty(self.num_experts, outputs, dtype=torch.int16, device="meta")
            for name, empty in zip(self.names(product), (rows, scales), strict=True):
                self.register_buffer(name, empty)

    @property
    def width(self) -> Width:
        return WIDTHS[self.weights]

    @staticmethod
    def names(product: str) -> tuple[str, str]:
        """Of its rows and scales. transformers would split up a tensor with "_proj" in its name."""
        return product.replace("proj", "rows"), product.replace("proj", "scales")

    def stored(self, product: str) -> list[Tensor]:
        return [getattr(self, name) for name in self.names(product)]

    def is_whole(self) -> bool:
        return all(
            rows.shape[:1] == scales.shape[:1] == (self.num_experts,)
            and rows.is_contiguous()
            and packing.is_packed(rows[0], scales[0], *features, self.width)
            for product, features in self.features.items()
            for rows, scales in [self.stored(product)]
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routed = hidden_states, top_k_index, top_k_weights
        return run_experts(self, self.num_experts, self._multiply, *routed)

    def _apply_gate(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def _multiply(
        self, product: str, x: Tensor, _: Tensor, ends: Tensor, second_input: Tensor | None = None
    ) -> Tensor:
        if x.shape[-1] != (inputs := self.features[product][0]):
            raise RuntimeError(f"these experts have {inputs} inputs, not {x.shape[-1]}")
        (rows, scales), is_whole = self.stored(product), self.is_whole()
        x = x if second_input is None else torch.cat([x, second_input], -1)
        return _by_expert(
            x, ends, lambda at, own: packed_product(own, rows[at], scales[at], None, is_whole)
        )

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, {self.weights}"


class SparseExperts:
    """The forward of fused experts while kernels are on. Unrounded weights are input-major."""

    def __init__(self, module: Any, masks: Mapping[str, Mask]) -> None:
        self._module, self._masks = module, masks
        self._is_packed = isinstance(module, PackedExperts)
        self._memory = Memory(self._weights())

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module, routed = self._module, (hidden_states, top_k_index, top_k_weights)
        if self._is_packed or torch.compiler.is_compiling() or not self._is_current():
            return type(module).forward(module, *routed)
        return run_experts(module, len(module.down_proj), self._multiply, *routed)

    def _multiply(self, product: str, x: Tensor, _: Tensor, ends: Tensor) -> Tensor:
        rows = getattr(self._module, product).mT
        suits = (
            (type(x), x.dtype, x.device, x.shape[1:])
            == (Tensor, rows.dtype, rows.device, rows.shape[1:2])
            and not (needs_gradient(x, rows) or torch.is_autocast_enabled("cpu"))
            and not torch.jit.is_tracing()
        )

        def one(expert: int, own: Tensor) -> Tensor:
            if suits and 0 < len(own) <= MAX_TOKENS:
                return sparse_product(own, None, rows[expert], None, None, None, 0.0, torch.inf)
            return dense_product(own, rows[expert], None)

        return _by_expert(x, ends, one)

    def matrices(self, dtype: torch.dtype) -> list[Matrix]:
        """Each expert's gate and up, then each one's down. Empty if a kernel cannot read them."""
        module, found = self._module, []
        if not self._is_current() or not (self._is_packed or module.down_proj.dtype == dtype):
            return []
        for product in PRODUCTS:
            if self._is_packed:
                (rows, scales), inputs = module.stored(product), module.features[product][0]
            else:
                rows = getattr(module, product).detach().mT
                scales, inputs = [None] * len(rows), rows.shape[1]
            mask = self._masks[product]
            biases = [None] * len(rows) if mask.bias is None else mask.bias
            limits = mask.limits.table[dtype].T.tolist()
            for own, own_scales, bias, own_limits in zip(rows, scales, biases, limits, strict=True):
                found.append(Matrix(inputs, own, own_scales, None, bias, *own_limits))
        return found

    def _weights(self) -> list[Tensor]:
        if self._is_packed:
            return [each for product in PRODUCTS for each in self._module.stored(product)]
        return [getattr(self._module, product) for product in PRODUCTS]

    def _is_current(self) -> bool:
        return self._memory.is_read_by(self._weights())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has no kernels."""
        return partial, (type(self._module).forward, self._module)
