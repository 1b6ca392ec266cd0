"""Defines the linear layer, the embedding and the fused experts that hold quantized weights.

A quantized matrix is three tensors, in the layout of `_engine/tiles.py`:

- `rows`, uint8 [inputs + residual rows, bytes], has the quantized values and their group scales.
  A residual row holds the quantization error of an input's main row.
- `scales`, int16 [outputs], has the bits of each output's bf16 scale. The scales are negative if
  the matrix has zero points.
- `second_inputs`, int32 [residual rows], lists the inputs that have a residual row. It is None
  if all inputs have one, or none has.

Exports and pickles store these names, and those of the modules' other attributes.
"""

from collections.abc import Sequence
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from sparsecal._engine import gemv
from sparsecal._engine.decoder import Matrix, TokenTable, address_of
from sparsecal._engine.head import table_shape
from sparsecal._engine.tiles import packed_shape
from sparsecal._errors import InputError
from sparsecal._hf.acceleration.float_layers import map_experts
from sparsecal._hf.families import is_scaled_embedding
from sparsecal._hf.quantization.matmul import (
    append_residual_input,
    is_packed,
    is_plain_input,
    merge_residual_rows,
    multiply,
    suits_kernels,
)
from sparsecal._hf.quantization.packing import FORMATS, dequantize_outputs
from sparsecal._hf.quantization.token_table import dequantize_tokens, two_stage_matmul
from sparsecal._jit.threads import thread_count
from sparsecal._masking.cast_proof import CastProof
from sparsecal._masking.mask import Mask, take_deferred_mask
from sparsecal._model.experts import run_experts
from sparsecal._model.transformers_facts import PROJECTIONS, Features, fused_projections
from sparsecal._schemes import SCHEMES, Scheme, Weights


class _NoWeightError(InputError, AttributeError):
    """An error that is an AttributeError too, so that `hasattr(layer, "weight")` is False."""


# These are the three tensors of one matrix, in the order of `_DTYPES`.
PackedTensors = tuple[Tensor, Tensor, Tensor | None]
_DTYPES = {"rows": torch.uint8, "scales": torch.int16, "second_inputs": torch.int32}
# For each layer that has decoded a token, this has what its `MATRIX` record was made from, that
# record, its address, and the number of outputs. No copy or pickle of a layer takes these along.
_RECORDS: WeakKeyDictionary[nn.Module, tuple[Any, Any, int, int]] = WeakKeyDictionary()


class _Packed(CastProof):
    """A module with quantized weights.

    Attributes:
        weights: The name of the quantization scheme, such as "int4".
    """

    weights: Weights

    @property
    def scheme(self) -> Scheme:
        return SCHEMES[self.weights]

    def _empty(self, inputs: int, outputs: int, residuals: int, *experts: int) -> PackedTensors:
        """Return one matrix's tensors on the meta device, listing `residuals` inputs if not 0."""
        scales = torch.empty(*experts, outputs, dtype=torch.int16, device="meta")
        listed = scales.new_empty(*experts, residuals, dtype=torch.int32) if residuals else None
        shape = packed_shape(inputs, outputs, self.scheme, listed)
        return scales.new_empty(*experts, *shape, dtype=torch.uint8), scales, listed

    def _checked(self, matrix: Matrix, features: Features) -> Matrix:
        """Return a matrix after checking it against the layer's shape, since no kernel does."""
        if matrix.inputs != features[0]:
            raise RuntimeError(f"this layer has {features[0]} inputs, not {matrix.inputs}")
        if not is_packed(matrix, features[1], self.scheme):
            raise RuntimeError(f"the rows and scales of this layer are not those of {self.weights}")
        return matrix


class _PackedMatrix(_Packed):
    """A module with one quantized matrix. The docstring of this file describes its tensors."""

    rows: Tensor
    scales: Tensor
    second_inputs: Tensor | None
    EXACT: ClassVar = _DTYPES

    @staticmethod
    def names(_: str | None = None) -> tuple[str, ...]:
        """Return the names of the attributes that hold the matrix's `PackedTensors`."""
        return tuple(_DTYPES)

    def _matrix(self, inputs: int, features: Features, bias: Tensor | None = None) -> Matrix:
        scales, listed = self.exact("scales"), self.exact("second_inputs")
        matrix = Matrix(inputs, self.rows, scales, bias, second_inputs=listed)
        return self._checked(matrix, features)


class PackedLinear(_PackedMatrix):
    """A linear layer with quantized weights. It has no `weight`."""

    # Pickles refer to the classes of this file by a module path that never changes.
    __module__ = "sparsecal.hf"

    def __init__(
        self, inputs: int, outputs: int, weights: Weights, bias: nn.Parameter | None, residuals: int
    ) -> None:
        """Create the layer empty. `residuals` is the length of `second_inputs`, or 0 for none."""
        super().__init__()
        self.in_features, self.out_features, self.weights = inputs, outputs, weights
        self.rows, self.scales, self.second_inputs = self._empty(inputs, outputs, residuals)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        deferred = take_deferred_mask(self)
        if (
            deferred
            and deferred.rows.dense is None
            and (y := self._decode(input, deferred.mask)) is not None
        ):
            return y
        return multiply(input, self.matrix(input.shape[-1]), deferred)

    # This tells the mask's hook to leave the masking to the kernel.
    forward.takes_mask = True  # type: ignore[attr-defined]

    def _decode(self, x: Tensor, mask: Mask) -> Tensor | None:
        """Multiply one masked token by the GEMV, or return None for any other input.

        Checking the matrix and describing it to the kernel takes longer than a small layer's GEMV.
        So the description is kept for as long as all that it was made from stays the same.
        """
        inputs = self.in_features
        if not (is_plain_input(x) and x.numel() == inputs == x.shape[-1]):
            return None
        limits = mask.limits
        tensors = self.rows, self.scales, self.second_inputs, self._parameters["bias"]
        key = limits, x.dtype, [(t.data_ptr(), t.shape, t.dtype) for t in tensors if t is not None]
        if (known := _RECORDS.get(self)) is None or known[0] != key:
            if not suits_kernels(x, matrix := self.matrix(inputs)):
                return None
            record = gemv.matrix_record(matrix.masked(limits.numbers[x.dtype][0]))
            known = _RECORDS[self] = key, record, address_of(record), matrix.outputs
        y = x.new_empty(*x.shape[:-1], known[3])
        addresses = y.data_ptr(), x.data_ptr()
        gemv.linear_kernel(FORMATS[x.dtype], *addresses, 1, inputs, 0, thread_count(), known[2])
        return y

    def matrix(self, inputs: int) -> Matrix:
        """Return the layer's matrix, after checking that it takes that many inputs."""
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


class TwoStageHead(PackedLinear):
    """An output head that drafts all logits from its `rows`, and refines the best from a table.

    Attributes:
        token_rows, channel_scales: The two tensors of the head's `TokenTable`.
    """

    __module__ = "sparsecal.hf"
    EXACT: ClassVar = _DTYPES | {"token_rows": torch.uint8, "channel_scales": torch.float32}

    def __init__(
        self, inputs: int, outputs: int, weights: Weights, bias: nn.Parameter | None, residuals: int
    ) -> None:
        super().__init__(inputs, outputs, weights, bias, residuals)
        self.token_rows = self.rows.new_empty(table_shape(inputs, outputs))
        self.channel_scales = self.rows.new_empty(inputs, dtype=torch.float32)

    def forward(self, input: Tensor) -> Tensor:
        return two_stage_matmul(input, self.matrix(input.shape[-1]), self.table())

    def table(self) -> TokenTable:
        """Return the head's table, after checking it against its shape, since no kernel does."""
        table = TokenTable(self.token_rows, self.exact("channel_scales"))
        shapes = table_shape(self.in_features, self.out_features), (self.in_features,)
        for tensor, shape in zip(table, shapes, strict=True):
            if (tensor.shape, tensor.device, tensor.is_contiguous()) != (
                shape,
                self.rows.device,
                True,
            ):
                raise RuntimeError("the table of this head does not fit its rows")
        return table


class PackedEmbedding(_PackedMatrix):
    """An embedding with quantized weights: its own, or those of the head that it was tied to.

    Attributes:
        heads: `(head,)` if it reads a head's weights, and otherwise `()`. The tuple keeps the head
            from becoming a child module, which would be saved a second time.
        like: An empty buffer. Casting the model casts it, and the output takes its dtype.
        embed_scale: The factor on the output, under the name that Gemma gives it.
    """

    __module__ = "sparsecal.hf"

    like: Tensor
    embed_scale = 1.0

    def __init__(self, source: PackedLinear | Weights, original: Any) -> None:
        """Replace `original`. `source` is the tied head, or the scheme of an empty new matrix."""
        super().__init__()
        if is_scaled_embedding(original):
            self.embed_scale = original.scalar_embed_scale
        tokens, size = original.weight.shape
        self.num_embeddings, self.embedding_dim = tokens, size
        self.heads = () if isinstance(source, str) else (source,)
        if isinstance(source, str):
            self.weights = source
            self.rows, self.scales, self.second_inputs = self._empty(size, tokens, 0)
        self.register_buffer("like", original.weight.new_empty(0), persistent=False)

    def matrix(self) -> Matrix:
        """Return the weights as a head's matrix, in which each token's embedding is one output."""
        if self.heads:
            return self.heads[0].matrix(self.embedding_dim)
        return self._matrix(self.embedding_dim, (self.embedding_dim, self.num_embeddings))

    def forward(self, input: Tensor) -> Tensor:
        matrix: Any = self.matrix()
        ids = input.flatten().to(matrix.rows.device)
        if self.heads and isinstance(self.heads[0], TwoStageHead):
            rows, channel_scales = self.heads[0].table()
            y = dequantize_tokens(rows.index_select(0, ids), channel_scales)
        else:
            columns = dequantize_outputs(matrix.rows, matrix.scales, ids)
            y = merge_residual_rows(columns, matrix).T.contiguous()
        y = y.view(*input.shape, self.embedding_dim).to(self.like)
        return y if self.embed_scale == 1 else y * y.new_tensor(self.embed_scale)


class PackedExperts(_Packed):
    """Fused experts with quantized weights, in place of transformers' own.

    Each of the two projections has the three tensors of a `PackedLinear`, with a first axis over
    the experts. `names` gives the attributes that hold them.

    Attributes:
        features: The numbers of inputs and outputs of one expert, by projection.
    """

    __module__ = "sparsecal.hf"
    # `_model/experts.py` expects fused experts to have these two attributes.
    has_gate, config = True, None
    EXACT: ClassVar = {
        f"{projection}_{name}": dtype
        for projection in ("gate_up", "down")
        for name, dtype in _DTYPES.items()
    }

    def __init__(self, original: Any, weights: Weights, residuals: Sequence[int]) -> None:
        """Create the module empty. `residuals` has each projection's length of `second_inputs`."""
        super().__init__()
        self.num_experts, self.weights = len(original.down_proj), weights
        self.features: dict[str, Features] = fused_projections(original)
        self.act_fn = original.act_fn
        for projection, count in zip(PROJECTIONS, residuals, strict=True):
            tensors = self._empty(*self.features[projection], count, self.num_experts)
            vars(self).update(zip(self.names(projection), tensors, strict=True))

    @staticmethod
    def names(projection: str) -> tuple[str, ...]:
        """Return the names of the attributes that hold one projection's `PackedTensors`.

        They leave out "_proj", since transformers would split such a tensor by expert to save it.
        """
        return tuple(projection.replace("proj", name) for name in _DTYPES)

    def matrix(self, projection: str, expert: int, inputs: int) -> Matrix:
        """Return one expert's matrix, after checking that it takes that many inputs."""
        rows, scales, listed = map(self.exact, self.names(projection))
        listed = None if listed is None else listed[expert]
        matrix = Matrix(inputs, rows[expert], scales[expert], second_inputs=listed)
        return self._checked(matrix, self.features[projection])

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        routed = hidden_states, top_k_index, top_k_weights
        return run_experts(self, self.num_experts, self._project, *routed)

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return self.act_fn(gate) * up

    def _project(
        self, name: str, x: Tensor, _: Tensor, ends: Tensor, second_input: Tensor | None = None
    ) -> Tensor:
        """Multiply tokens `x` [tokens, inputs], sorted by expert, by each one's projection `name`.

        A mask gives `second_input` [tokens, inputs], which multiplies the residual rows.
        """

        def project_one(expert: int, tokens: Tensor) -> Tensor:
            matrix = self.matrix(name, expert, x.shape[-1])
            if second_input is not None:
                main, residual = tokens[:, : matrix.inputs], tokens[:, matrix.inputs :]
                tokens = append_residual_input(main, residual, matrix)
            return multiply(tokens, matrix._replace(inputs=tokens.shape[-1]))

        both = x if second_input is None else torch.cat([x, second_input], -1)
        return map_experts(both, ends, project_one)

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, {self.weights}"


def row_names(module: nn.Module) -> list[str]:
    """List the attributes in which a module holds quantized `rows`.

    Args:
        module: Any module.

    Returns:
        The names. The list is empty for a module with no quantized weights of its own.
    """
    if isinstance(module, PackedExperts):
        return [module.names(projection)[0] for projection in module.features]
    if isinstance(module, TwoStageHead):
        return ["rows", "token_rows"]
    has_rows = isinstance(module, _PackedMatrix) and getattr(module, "rows", None) is not None
    return ["rows"] if has_rows else []


def packed_rows_in(model: nn.Module) -> list[Tensor]:
    """List the quantized `rows` of all of a model's modules."""
    return [getattr(module, name) for module in model.modules() for name in row_names(module)]
