"""The widths that weights can be rounded to. docs/formats.md describes how they are stored."""

from typing import Literal, NamedTuple

from sparsecal._errors import InputError

Weights = Literal["int8", "int4", "int4+", "int4+4"]


class Scheme(NamedTuple):
    name: Weights
    bits: int  # of one level
    # A second row holds what the rounding of the first missed, and only a large input reads it.
    # This share of the weights has one.
    residual_fraction: float
    head: Weights  # of the output head: at int4, it alone would lose as much as all other layers
    embedding: Weights | None  # of one that is not the head's; None leaves it as it is
    # A group's step is the one of these, times the step that just fits its largest weight, that
    # gives the least squared error. At 4 bits it pays to clip that weight, for a finer step.
    scale_factors: tuple[float, ...]

    @property
    def row_bits(self) -> float:
        """For each weight of one row, with its share of the 16-bit step of 32 weights."""
        return self.bits + 0.5

    @property
    def chooses_inputs(self) -> bool:
        """Whether only some inputs have a second row, so that a layer must list them."""
        return 0 < self.residual_fraction < 1


_CLIPPING = (1.0, 1.04, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 1.09, 1.14)
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("int8", 8, 0, "int8", None, (1.0, 1.01)),
        Scheme("int4", 4, 0, "int8", None, _CLIPPING),
        Scheme("int4+", 4, 0.1, "int4+", "int4", _CLIPPING),
        Scheme("int4+4", 4, 1, "int4+4", None, _CLIPPING),
    )
}
HEAD_RESIDUAL_FRACTION = 0.75  # of an int4+ head. More would take a small model past Q4_K_M's size

# Which inputs read their second row. Exported models rely on both numbers, so a change to either
# takes a new version of that format. docs/measurements.md has their choice.
RESIDUAL_MULTIPLE = 11.0  # in a masked layer: from this many times its threshold
HEAD_MULTIPLE = 3.0  # in an unmasked head: from this x the plan's sparsity x the token's mean |x|


def check_weights(weights: str | None, unrounded: object = None) -> None:
    if unrounded and weights is None:
        raise InputError("unrounded names the layers that are not rounded, so it needs weights")
    if weights not in (None, *SCHEMES):
        raise InputError(
            f"weights must be {', '.join(map(repr, SCHEMES))} or None, not {weights!r}"
        )
