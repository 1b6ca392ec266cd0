"""The widths that weights can be rounded to. docs/formats.md describes how they are stored."""

from typing import Literal, NamedTuple

from sparsecal._errors import InputError

Weights = Literal["int8", "int4", "int4+4"]


class Width(NamedTuple):
    name: Weights
    bits: int  # of one level
    # A second row holds what the rounding of the first missed, and only a large input reads it.
    rows_per_input: int
    head: Weights  # of the output head: at int4, it alone would lose as much as all other layers
    # A group's step is the one of these, times the step that just fits its largest weight, that
    # gives the least squared error. At 4 bits it pays to clip that weight, for a finer step.
    step_factors: tuple[float, ...]

    @property
    def row_bits(self) -> float:
        """For each weight of one row, with its share of the 16-bit step of 32 weights."""
        return self.bits + 0.5


_CLIPPING = (1.0, 1.04, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 1.09, 1.14)
WIDTHS = {
    width.name: width
    for width in (
        Width("int8", 8, 1, "int8", (1.0, 1.01)),
        Width("int4", 4, 1, "int8", _CLIPPING),
        Width("int4+4", 4, 2, "int4+4", _CLIPPING),
    )
}

# Which inputs read their second row. Exported models rely on both numbers, so a change to either
# takes a new version of that format. docs/measurements.md has their choice.
SECOND_MULTIPLE = 11.0  # in a masked layer: from this many times its threshold
HEAD_MULTIPLE = 3.0  # in an unmasked head: from this x the plan's sparsity x the token's mean |x|


def check_weights(weights: str | None) -> None:
    if weights not in (None, *WIDTHS):
        raise InputError(f"weights must be {', '.join(map(repr, WIDTHS))} or None, not {weights!r}")
