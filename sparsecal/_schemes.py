"""The quantization schemes for weights. docs/formats.md describes how each one is stored.

A quantized matrix has a base row for each input channel, which holds the weights that the input
multiplies. In some schemes, an input also has a residual row, which holds the quantization error of
its base row, itself quantized. A kernel reads a residual row only when its input is large.

The KL divergences below are of SmolLM2-135M, and are each accurate to about 0.007.
benchmarks/residual_rows.py measures them.
"""

from typing import Literal, NamedTuple

from sparsecal._errors import InputError

Weights = Literal["int8", "int4", "int4+", "int4+4"]


class Scheme(NamedTuple):
    """One way to quantize a model's weights.

    Attributes:
        name: The value of `weights=` that selects this scheme.
        bits: The size of one quantized value.
        residual_fraction: The fraction of the weights that have a residual row.
        head: The scheme of the output head. At int4, the head alone would lose as much quality as
            all other layers together.
        embedding: The scheme of an embedding that is not tied to the head, or None to leave such an
            embedding unquantized.
        scale_factors: The candidates for a group scale, as multiples of the scale that just fits
            the group's weights. The candidate with the least squared error is chosen.
    """

    name: Weights
    bits: int
    residual_fraction: float
    head: Weights
    embedding: Weights | None
    scale_factors: tuple[float, ...]

    @property
    def has_zero_points(self) -> bool:
        """Say whether each group gets its own zero point. At 8 bits, one would gain too little."""
        return self.bits == 4

    @property
    def row_bits(self) -> float:
        """Return the bits per weight in one row, counting a 16-bit group scale per 32 weights."""
        return self.bits + 0.5

    @property
    def lists_residual_inputs(self) -> bool:
        """Say whether only some inputs have a residual row, so that a layer must list them."""
        return 0 < self.residual_fraction < 1


# At 4 bits, it pays to clip a group's largest weight in return for a finer group scale.
_INT4_SCALE_FACTORS = (1.0, 1.03, 0.97, 0.94, 0.91, 1.06)
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("int8", 8, 0, "int8", None, (1.0, 1.01)),
        Scheme("int4", 4, 0, "int8", None, _INT4_SCALE_FACTORS),
        Scheme("int4+", 4, 0.1, "int4+", "int4", _INT4_SCALE_FACTORS),
        Scheme("int4+4", 4, 1, "int4+4", None, _INT4_SCALE_FACTORS),
    )
}

# Under int4+, a head with at least this many outputs works in two stages, as _engine/head.py
# describes. A smaller head takes too little time for that to be worth any loss.
TWO_STAGE_OUTPUTS = 8192
# Its draft uses this fraction of the inputs, and this fraction of the tokens is then refined.
# Refining 5% in place of 3% lowers the head's KL about as much as drafting from 55% does, for a
# third of the bytes. Exported models rely on both numbers.
DRAFT_INPUT_FRACTION, REFINED_FRACTION = 0.45, 0.05


def is_two_stage_head(scheme: Scheme, outputs: int) -> bool:
    """Say whether a head with this many outputs is quantized as a two-stage head."""
    return scheme.lists_residual_inputs and outputs >= TWO_STAGE_OUTPUTS


def head_residual_fraction(scheme: Scheme, outputs: int) -> float:
    """Return the fraction of a head's inputs that get a residual row."""
    if is_two_stage_head(scheme, outputs):
        # A draft needs them only for outlier channels, such as those of GPT-2.
        return 0.02
    # Residual rows for a quarter, half, three quarters and all of a head in one stage gave a KL of
    # .091, .083, .083 and .079.
    return 0.75 if scheme.lists_residual_inputs else scheme.residual_fraction


# The two multiples below decide which inputs are large enough to read their residual row. Exported
# models rely on both, so changing either requires a new version of the export format.

# In a masked layer, an input reads its residual row if its magnitude is at least this multiple of
# the layer's threshold. At int4+4, multiples of 7, 11 and 16 gave a KL of .064, .058 and .057.
RESIDUAL_MULTIPLE = 11.0
# An unmasked head has no threshold, so its cutoff is this multiple, times the plan's sparsity,
# times the token's mean |x|. At int4+4, multiples of 0, 3 and 4.5 gave a KL of .056, .058 and .060.
# At 3, the head reads about a third fewer bytes than it does at int8.
HEAD_MULTIPLE = 3.0
# A layer with many exact zeros has a threshold of 0, or a tiny one, which says nothing of what a
# large input is. So a plan gives it a least cutoff of its own:
#     SPARSE_LAYER_MULTIPLE * target sparsity * fraction of zeros * mean of the other magnitudes
# On the ReLU² model of benchmarks/exact_zeros.py, multiples from 0 to 20 gave the same KL.
SPARSE_LAYER_MULTIPLE = 10.0


def check_weights(weights: str | None, unrounded: object = None) -> None:
    """Validate the `weights=` and `unrounded=` arguments of a public call.

    Args:
        weights: The name of a quantization scheme, or None for no quantization.
        unrounded: The patterns of the layers to leave unquantized, if any.

    Raises:
        InputError: If the scheme is unknown, or if `unrounded` is given without a scheme.
    """
    if unrounded and weights is None:
        raise InputError("unrounded names the layers to leave unquantized, so it needs weights")
    if weights not in (None, *SCHEMES):
        names = ", ".join(map(repr, SCHEMES))
        raise InputError(f"weights must be {names} or None, not {weights!r}")
