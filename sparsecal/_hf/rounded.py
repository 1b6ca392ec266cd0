"""Layers that hold rounded weights, and turning a model's layers into them."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from sparsecal._engine import rounding as packing
from sparsecal._engine.product import MAX_TOKENS, Matrix, sparse_product
from sparsecal._errors import InputError
from sparsecal._hf.families import has_scaled_rows
from sparsecal._hf.layers import dense_product, is_plain_bias
from sparsecal._hf.products import needs_gradient, packed_product, weights_of
from sparsecal._hf.watch import Memory
from sparsecal._masking.mask import Mask
from sparsecal._model.experts import run_experts
from sparsecal._model.transformers import PRODUCTS, Features, fused_products
from sparsecal._widths import WIDTHS, Weights, Width


class _NoWeightError(InputError, AttributeError):
    """An AttributeError too, so that `hasattr(layer, "weight")` is False."""


class PackedLinear(nn.Module):
    """A linear layer on rounded weights, in the layout of `_kernels/cpu/tiles.py`.

    Its buffers are integers, so that casting the model to another dtype leaves them alone.
    """

    __module__ = "sparsecal.hf"  # the name that pickle stores

    rows: Tensor  # uint8 [inputs * rows per input, bytes]
    scales: Tensor  # int16 [outputs]: the bits of each output's bf16 scale

    def __init__(self, inputs: int, outputs: int, weights: Weights, bias: nn.Parameter | None):
        super().__init__()
        self.in_features, self.out_features, self.weights = inputs, outputs, weights
        shape = packing.packed_shape(inputs, outputs, self.width)
        self.register_buffer("rows", torch.empty(shape, dtype=torch.uint8, device="meta"))
        self.register_buffer("scales", torch.empty(outputs, dtype=torch.int16, device="meta"))
        self.register_parameter("bias", bias)

    @property
    def width(self) -> Width:
        return WIDTHS[self.weights]

    def forward(self, input: Tensor, second_input: Tensor | None = None) -> Tensor:
        """`second_input` is what multiplies the second rows, if that is not the whole input."""
        if input.shape[-1] != self.in_features:
            raise RuntimeError(f"this layer has {self.in_features} inputs, not {input.shape[-1]}")
        x = input if second_input is None else torch.cat([input, second_input], -1)
        bias = self._parameters["bias"]
        is_whole = not torch.compiler.is_compiling() and self.is_whole()
        is_whole = is_whole and is_plain_bias(bias, x.dtype, x.device, self.out_features)
        return packed_product(x, self.rows, self.scales, bias, is_whole)

    def is_whole(self) -> bool:
        features = self.in_features, self.out_features
        return packing.is_packed(self.rows, self.scales, *features, self.width)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "bits" in state:  # pickled by release 3060e90
            state["weights"] = f"int{state.pop('bits')}"
        super().__setstate__(state)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise _NoWeightError(
                f"an {self.weights} layer has no `weight`, which this code reads: "
                "use the checkpoint's own weights"
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.weights}"


class PackedEmbedding(nn.Module):
    """An embedding that was tied to the output head, and now reads the head's rounded weights."""

    __module__ = "sparsecal.hf"

    like: Tensor
    embed_scale = 1.0  # Gemma's name for it

    def __init__(self, head: PackedLinear, original: Any) -> None:
        super().__init__()
        if has_scaled_rows(original):
            self.embed_scale = original.scalar_embed_scale
        self.num_embeddings, self.embedding_dim = head.out_features, head.in_features
        self.heads = (head,)  # in a tuple, or the head would be saved a second time, as a child
        # It holds nothing, but casting the model casts it, and the output takes its dtype.
        self.register_buffer("like", torch.empty(0, dtype=original.weight.dtype), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        (head,) = self.heads
        found = weights_of(head.rows, head.scales, input.flatten())  # [rows, tokens]
        found = found.unflatten(0, (-1, self.embedding_dim)).sum(0).T.contiguous()
        found = found.view(*input.shape, self.embedding_dim).to(self.like.dtype)
        return found if self.embed_scale == 1 else found * found.new_tensor(self.embed_scale)


def row_names(module: nn.Module) -> list[str]:
    """The buffers in which a module holds packed rows."""
    if isinstance(module, PackedExperts):
        return [module.names(product)[0] for product in module.features]
    return ["rows"] if isinstance(module, PackedLinear) else []


# The experts of a mixture: rounded, and behind the CPU's kernels.
# Their masks stay visitors of `_hooks/experts.py`. A product skips the zeros that those leave, and
# only the fused step masks for itself.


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
