"""Layers that hold rounded weights, and turning a model's layers into them."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sparsecal._engine.decoder import Matrix
from sparsecal._engine.tiles import packed_shape
from sparsecal._errors import InputError
from sparsecal._hf.families import has_scaled_rows
from sparsecal._hf.layers import by_expert
from sparsecal._hf.products import is_packed, multiply, weights_of
from sparsecal._masking.exact import Exact
from sparsecal._masking.mask import take_handed
from sparsecal._model.experts import run_experts
from sparsecal._model.transformers import Features, fused_products
from sparsecal._widths import WIDTHS, Weights, Width


class _NoWeightError(InputError, AttributeError):
    """An AttributeError too, so that `hasattr(layer, "weight")` is False."""


def _empty(inputs: int, outputs: int, width: Width, *experts: int) -> tuple[Tensor, Tensor]:
    rows = torch.empty(
        *experts, *packed_shape(inputs, outputs, width), dtype=torch.uint8, device="meta"
    )
    return rows, rows.new_empty(*experts, outputs, dtype=torch.int16)


def _checked(matrix: Matrix, features: Features, width: Width) -> Matrix:
    if matrix.inputs != features[0]:
        raise RuntimeError(f"this layer has {features[0]} inputs, not {matrix.inputs}")
    if matrix.scales is None or not is_packed(matrix.rows, matrix.scales, *features, width):
        raise RuntimeError(f"the rows and scales of this layer are not those of {width.name}")
    return matrix


class PackedLinear(Exact):
    """A linear layer on rounded weights, in the layout of `_engine/tiles.py`."""

    __module__ = "sparsecal.hf"  # the name that pickle stores

    rows: Tensor  # [inputs * rows per input, bytes]
    scales: Tensor  # [outputs]: the bits of each output's bf16 scale
    EXACT: ClassVar = {"rows": torch.uint8, "scales": torch.int16}

    def __init__(self, inputs: int, outputs: int, weights: Weights, bias: nn.Parameter | None):
        super().__init__()
        self.in_features, self.out_features, self.weights = inputs, outputs, weights
        self.rows, self.scales = _empty(inputs, outputs, self.width)
        self.register_parameter("bias", bias)

    @property
    def width(self) -> Width:
        return WIDTHS[self.weights]

    def forward(self, input: Tensor) -> Tensor:
        return multiply(input, self.matrix(input.shape[-1]), take_handed(self))

    forward.takes_mask = True  # type: ignore[attr-defined]

    def matrix(self, inputs: int) -> Matrix:
        features = self.in_features, self.out_features
        matrix = Matrix(inputs, self.rows, self.exact("scales"), self._parameters["bias"])
        return _checked(matrix, features, self.width)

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
        tokens = input.flatten().to(head.rows.device)
        found = weights_of(head.rows, head.exact("scales"), tokens)  # [rows, tokens]
        found = found.unflatten(0, (-1, self.embedding_dim)).sum(0).T.contiguous()
        found = found.view(*input.shape, self.embedding_dim).to(self.like)
        return found if self.embed_scale == 1 else found * found.new_tensor(self.embed_scale)


def row_names(module: nn.Module) -> list[str]:
    """The attributes in which a module holds packed rows."""
    if isinstance(module, PackedExperts):
        return [module.names(product)[0] for product in module.features]
    return ["rows"] if isinstance(module, PackedLinear) else []


class PackedExperts(Exact):
    """Takes the place of transformers' fused experts. Each matrix is stored as a PackedLinear's."""

    __module__ = "sparsecal.hf"  # the name that pickle stores
    has_gate, config = True, None  # as `_model/experts.py` expects of experts
    EXACT: ClassVar = {
        f"{product}_{name}": dtype
        for product in ("gate_up", "down")
        for name, dtype in PackedLinear.EXACT.items()
    }

    def __init__(self, original: Any, weights: Weights) -> None:
        super().__init__()
        self.num_experts, self.weights = len(original.down_proj), weights
        self.features: dict[str, Features] = fused_products(original)
        self.act_fn = original.act_fn
        for product, features in self.features.items():
            empty = _empty(*features, self.width, self.num_experts)
            vars(self).update(zip(self.names(product), empty, strict=True))

    @property
    def width(self) -> Width:
        return WIDTHS[self.weights]

    @staticmethod
    def names(product: str) -> tuple[str, str]:
        """Of its rows and scales. transformers would split up a tensor with "_proj" in its name."""
        return product.replace("proj", "rows"), product.replace("proj", "scales")

    def matrix(self, product: str, expert: int, inputs: int) -> Matrix:
        rows, scales = (self.exact(name)[expert] for name in self.names(product))
        return _checked(Matrix(inputs, rows, scales), self.features[product], self.width)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routed = hidden_states, top_k_index, top_k_weights
        return run_experts(self, self.num_experts, self._multiply, *routed)

    def _apply_gate(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def _multiply(
        self, product: str, x: Tensor, _: Tensor, ends: Tensor, second_input: Tensor | None = None
    ) -> Tensor:
        def one(expert: int, own: Tensor) -> Tensor:
            # With `second_input`, every row has an input of its own.
            matrix = self.matrix(product, expert, x.shape[-1])
            return multiply(own, matrix._replace(inputs=own.shape[-1]))

        return by_expert(x if second_input is None else torch.cat([x, second_input], -1), ends, one)

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, {self.weights}"
