"""Layers that hold rounded weights, and turning a model's layers into them."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sparsecal._engine.decoder import Matrix
from sparsecal._engine.tiles import packed_shape
from sparsecal._errors import InputError
from sparsecal._hf.acceleration.float_layers import by_expert
from sparsecal._hf.families import has_scaled_rows
from sparsecal._hf.quantization.matmul import by_input, for_each_row, is_packed, multiply
from sparsecal._hf.quantization.packing import weights_of
from sparsecal._masking.cast_proof import CastProof
from sparsecal._masking.mask import take_deferred_mask
from sparsecal._model.experts import run_experts
from sparsecal._model.transformers_facts import PROJECTIONS, Features, fused_projections
from sparsecal._schemes import SCHEMES, Scheme, Weights


class _NoWeightError(InputError, AttributeError):
    """An AttributeError too, so that `hasattr(layer, "weight")` is False."""


Arrays = tuple[Tensor, Tensor, Tensor | None]  # a matrix's, in the order of `_DTYPES`
_DTYPES = {"rows": torch.uint8, "scales": torch.int16, "second_inputs": torch.int32}


def _empty(inputs: int, outputs: int, scheme: Scheme, seconds: int, *experts: int) -> Arrays:
    chosen = torch.empty(*experts, seconds, dtype=torch.int32, device="meta") if seconds else None
    shape = packed_shape(inputs, outputs, scheme, chosen)
    rows = torch.empty(*experts, *shape, dtype=torch.uint8, device="meta")
    return rows, rows.new_empty(*experts, outputs, dtype=torch.int16), chosen


def _checked(matrix: Matrix, features: Features, scheme: Scheme) -> Matrix:
    if matrix.inputs != features[0]:
        raise RuntimeError(f"this layer has {features[0]} inputs, not {matrix.inputs}")
    if not is_packed(matrix, features[1], scheme):
        raise RuntimeError(f"the rows and scales of this layer are not those of {scheme.name}")
    return matrix


class _Packed(CastProof):
    """Holds one rounded matrix, in the layout of `_engine/tiles.py`."""

    rows: Tensor  # [inputs + second rows, bytes]
    scales: Tensor  # [outputs]: the bits of each output's bf16 scale
    second_inputs: Tensor | None  # those that have a second row, if only some do
    weights: Weights
    EXACT: ClassVar = _DTYPES

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.weights]

    @staticmethod
    def names(_: str | None = None) -> tuple[str, ...]:
        """Of its `Arrays`."""
        return tuple(_DTYPES)

    def _matrix(self, inputs: int, features: Features, bias: Tensor | None = None) -> Matrix:
        scales, chosen = self.exact("scales"), self.exact("second_inputs")
        matrix = Matrix(inputs, self.rows, scales, bias, second_inputs=chosen)
        return _checked(matrix, features, self.scheme)


class PackedLinear(_Packed):
    """A linear layer on rounded weights."""

    __module__ = "sparsecal.hf"  # the name that pickle stores

    def __init__(
        self, inputs: int, outputs: int, weights: Weights, bias: nn.Parameter | None, seconds: int
    ) -> None:
        super().__init__()
        self.in_features, self.out_features, self.weights = inputs, outputs, weights
        self.rows, self.scales, self.second_inputs = _empty(inputs, outputs, self.scheme, seconds)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        return multiply(input, self.matrix(input.shape[-1]), take_deferred_mask(self))

    forward.takes_mask = True  # type: ignore[attr-defined]

    def matrix(self, inputs: int) -> Matrix:
        features = self.in_features, self.out_features
        return self._matrix(inputs, features, self._parameters["bias"])

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise _NoWeightError(
                f"an {self.weights} layer has no `weight`, which this code reads: "
                "use the checkpoint's own weights"
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.weights}"


class PackedEmbedding(_Packed):
    """An embedding on rounded weights: its own, or those of the head that it was tied to."""

    __module__ = "sparsecal.hf"

    like: Tensor
    embed_scale = 1.0  # Gemma's name for it

    def __init__(self, source: PackedLinear | Weights, original: Any) -> None:
        super().__init__()
        if has_scaled_rows(original):
            self.embed_scale = original.scalar_embed_scale
        self.num_embeddings, self.embedding_dim = original.weight.shape
        # In a tuple, or the head would be saved a second time, as a child.
        self.heads = () if isinstance(source, str) else (source,)
        if isinstance(source, str):
            self.weights = source
            self.rows, self.scales, self.second_inputs = _empty(
                self.embedding_dim, self.num_embeddings, self.scheme, 0
            )
        # It holds nothing, but casting the model casts it, and the output takes its dtype.
        self.register_buffer("like", original.weight.new_empty(0), persistent=False)

    def matrix(self) -> Matrix:
        """A token's embedding is one of its outputs."""
        inputs, outputs = self.embedding_dim, self.num_embeddings
        return (
            self.heads[0].matrix(inputs) if self.heads else self._matrix(inputs, (inputs, outputs))
        )

    def forward(self, input: Tensor) -> Tensor:
        matrix: Any = self.matrix()
        found = weights_of(matrix.rows, matrix.scales, input.flatten().to(matrix.rows.device))
        found = by_input(found, matrix).T.contiguous()
        found = found.view(*input.shape, self.embedding_dim).to(self.like)
        return found if self.embed_scale == 1 else found * found.new_tensor(self.embed_scale)


def row_names(module: nn.Module) -> list[str]:
    """The attributes in which a module holds packed rows."""
    if isinstance(module, PackedExperts):
        return [module.names(projection)[0] for projection in module.features]
    return (
        ["rows"]
        if isinstance(module, _Packed) and getattr(module, "rows", None) is not None
        else []
    )


class PackedExperts(CastProof):
    """Takes the place of transformers' fused experts. Each matrix is stored as a PackedLinear's."""

    __module__ = "sparsecal.hf"  # the name that pickle stores
    has_gate, config = True, None  # as `_model/experts.py` expects of experts
    EXACT: ClassVar = {
        f"{projection}_{name}": dtype
        for projection in ("gate_up", "down")
        for name, dtype in _DTYPES.items()
    }

    def __init__(self, original: Any, weights: Weights, seconds: Sequence[int]) -> None:
        super().__init__()
        self.num_experts, self.weights = len(original.down_proj), weights
        self.features: dict[str, Features] = fused_projections(original)
        self.act_fn = original.act_fn
        for projection, count in zip(PROJECTIONS, seconds, strict=True):
            empty = _empty(*self.features[projection], self.scheme, count, self.num_experts)
            vars(self).update(zip(self.names(projection), empty, strict=True))

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.weights]

    @staticmethod
    def names(projection: str) -> tuple[str, ...]:
        """Of its `Arrays`. transformers would split up a tensor with "_proj" in its name."""
        return tuple(projection.replace("proj", name) for name in _DTYPES)

    def matrix(self, projection: str, expert: int, inputs: int) -> Matrix:
        rows, scales, chosen = map(self.exact, self.names(projection))
        chosen = None if chosen is None else chosen[expert]
        matrix = Matrix(inputs, rows[expert], scales[expert], second_inputs=chosen)
        return _checked(matrix, self.features[projection], self.scheme)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routed = hidden_states, top_k_index, top_k_weights
        return run_experts(self, self.num_experts, self._multiply, *routed)

    def _apply_gate(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def _multiply(
        self,
        projection: str,
        x: Tensor,
        _: Tensor,
        ends: Tensor,
        second_input: Tensor | None = None,
    ) -> Tensor:
        def one(expert: int, own: Tensor) -> Tensor:
            matrix = self.matrix(projection, expert, x.shape[-1])
            if second_input is not None:
                own = for_each_row(own[:, : matrix.inputs], own[:, matrix.inputs :], matrix)
            return multiply(own, matrix._replace(inputs=own.shape[-1]))

        return by_expert(x if second_input is None else torch.cat([x, second_input], -1), ends, one)

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, {self.weights}"
