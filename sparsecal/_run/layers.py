"""Describes a layer as a run knows it, and selects layers and their targets by globs on names."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from sparsecal._errors import InputError, warn
from sparsecal._utils import check_sparsity

Role = Literal["linear", "expert", "head", "router", "adapter"]
# Floating-point rounding makes a few inputs zero by chance, but fewer than this fraction. A layer
# with more zeros is sparse by itself, as one behind a ReLU is.
STRAY_ZEROS = 0.01


@dataclass(frozen=True)
class Layer:
    """One weight matrix of a model. Its shape is 0 x 0 if it came from a file without shapes."""

    name: str
    role: Role
    in_features: int
    out_features: int

    @property
    def weights(self) -> int:
        """The number of weights in the matrix."""
        return self.in_features * self.out_features

    @property
    def masked_by_default(self) -> bool:
        """Say whether the role is masked. Heads, routers and adapters stay dense by default."""
        return self.role in ("linear", "expert")


class MeanSparsity(NamedTuple):
    """Two means of the layers' sparsities, both weighted by the layers' numbers of weights.

    Attributes:
        masked: The mean over the masked layers.
        overall: The mean over all layers, in which a dense layer counts as 0. A dense head, router
            or adapter is left out.
    """

    masked: float
    overall: float


def mean_sparsities(
    measured: Mapping[Layer, tuple[float, float]], dense: Iterable[Layer] = ()
) -> MeanSparsity:
    """Average the sparsities of a model's layers.

    Args:
        measured: The threshold and the sparsity of each layer that has a threshold.
        dense: The layers that have no threshold.

    Returns:
        The mean over the masked layers, and the mean over all layers.
    """
    # A threshold of 0 leaves a layer dense, unless its inputs are sparse by themselves.
    masked = {
        layer: sparsity
        for layer, (threshold, sparsity) in measured.items()
        if threshold > 0 or sparsity > STRAY_ZEROS
    }
    # This is the number of weights that are multiplied by a zero, for an average token.
    skipped = sum(sparsity * layer.weights for layer, sparsity in masked.items())
    masked_weights = sum(layer.weights for layer in masked)
    others = (layer for layer in (*measured, *dense) if layer not in masked)
    all_weights = masked_weights + sum(layer.weights for layer in others if layer.masked_by_default)
    return MeanSparsity(skipped / (masked_weights or 1), skipped / (all_weights or 1))


Patterns = str | Iterable[str] | None


def as_patterns(patterns: Patterns) -> tuple[str, ...]:
    """Convert one glob, several globs or None to a tuple of globs."""
    return (patterns,) if isinstance(patterns, str) else tuple(patterns or ())


def warn_if_unmatched(argument: str, pattern: str, names: Sequence[str]) -> bool:
    """Warn if a glob matches no layer.

    A glob must match a layer's whole name, whereas PEFT's `target_modules` match only its end. So
    the warning suggests a wider glob, if one would match.

    Args:
        argument: The name of the argument that the glob was given in, such as "include".
        pattern: The glob.
        names: The names of all layers.

    Returns:
        Whether there was a warning.
    """

    def matches(glob: str) -> bool:
        return any(fnmatchcase(name, glob) for name in names)

    if matches(pattern):
        return False
    middle = pattern.strip("*")
    wider = next(filter(matches, (f"*{middle}", f"*{middle}*")), None)
    hint = f": did you mean {wider!r}?" if wider else ""
    warn(f"the {argument} pattern {pattern!r} matches no linear layer{hint}")
    return True


def skip_reasons(
    names: Sequence[str], include: Patterns, exclude: Patterns, skip_raster: bool = True
) -> dict[str, str]:
    """Apply the `include` and `exclude` globs, and warn of any glob that matches no layer.

    Args:
        names: The names of all layers.
        include: If there are any of these globs, only the layers that match one are kept.
        exclude: The layers that match one of these globs are left out, even if they are included.
        skip_raster: Whether to leave out a layer with "raster" in its name too, unless an
            `include` glob that matches the layer also contains that word. MNN's collector
            skips such layers.

    Returns:
        {name: reason} for each layer that is left out.
    """
    include, exclude = as_patterns(include), as_patterns(exclude)
    for argument, patterns in (("include", include), ("exclude", exclude)):
        for pattern in patterns:
            warn_if_unmatched(argument, pattern, names)
    reasons = {}
    for name in names:
        included_by = [pattern for pattern in include if fnmatchcase(name, pattern)]
        is_raster = "raster" in name.lower() and "raster" not in "".join(included_by).lower()
        if any(fnmatchcase(name, pattern) for pattern in exclude):
            reasons[name] = "matches exclude"
        elif include and not included_by:
            reasons[name] = "does not match include"
        elif skip_raster and is_raster:
            reasons[name] = "its name contains 'raster'"
    return reasons


# A user gives the target sparsity as one number or as {glob: number}.
Sparsity = float | Mapping[str, float]
# A run keeps the globs as (glob, sparsity) pairs, because their order matters.
Target = float | tuple[tuple[str, float], ...]


def check_target(sparsity: Sparsity | Target) -> Target:
    """Check a target sparsity, and convert it to the form that a run keeps.

    Args:
        sparsity: A number, {glob: number}, or a tuple of (glob, number) pairs.

    Returns:
        A float, or a tuple of (glob, float) pairs.

    Raises:
        InputError: If the target has another form, or if a number is outside [0, 1).
    """
    if not isinstance(sparsity, Mapping | tuple):
        return check_sparsity(sparsity)
    pairs = tuple(sparsity.items()) if isinstance(sparsity, Mapping) else sparsity
    if not pairs or not all(isinstance(pair, tuple) and isinstance(pair[0], str) for pair in pairs):
        raise InputError(f"sparsity must be a number or {{glob: number}}, not {sparsity!r}")
    return tuple((glob, check_sparsity(value)) for glob, value in pairs)


def target_from_json(stored: float | list[list[Any]]) -> Target:
    """Read a target back from JSON, which has turned its tuples into lists."""
    return check_target(dict(stored) if isinstance(stored, list) else stored)


def parse_target(flags: Sequence[str]) -> Target:
    """Parse the values of the repeatable `--sparsity` flag.

    Args:
        flags: Texts of the form "VALUE" or "GLOB=VALUE". The last bare value is the target of the
            layers that no glob matches.

    Returns:
        A float if there is no glob, and otherwise a tuple of (glob, float) pairs.

    Raises:
        InputError: If a value is not a sparsity, or if a glob occurs twice.
    """
    defaults = [check_sparsity(flag) for flag in flags if "=" not in flag]
    parts = (flag.rsplit("=", 1) for flag in flags if "=" in flag)
    pairs = [(glob, check_sparsity(value)) for glob, value in parts]
    if not pairs:
        return defaults[-1]
    if defaults:
        pairs.append(("*", defaults[-1]))
    for glob, count in Counter(glob for glob, _ in pairs).items():
        if count > 1:
            raise InputError(f"the glob {glob!r} is given two sparsities")
    return tuple(pairs)


def match_target(target: Target, name: str) -> tuple[str | None, float]:
    """Return the first glob that matches a layer's name, and that glob's sparsity.

    If no glob matches, the result is (None, 0.0), so the layer stays dense.
    """
    if not isinstance(target, tuple):
        return "*", target
    return next((pair for pair in target if fnmatchcase(name, pair[0])), (None, 0.0))


def sparsity_of(target: Target, name: str) -> float:
    """Return the target sparsity of the layer with this name. It is 0 if no glob matches."""
    return match_target(target, name)[1]


def warn_of_unused_globs(target: Target | None, names: Sequence[str]) -> None:
    """Warn of each glob of a target that sets the sparsity of none of the named layers."""
    if not isinstance(target, tuple):
        return
    used = {match_target(target, name)[0] for name in names}
    for glob, _ in target:
        if not warn_if_unmatched("sparsity", glob, names) and glob not in (*used, "*"):
            warn(f"the sparsity pattern {glob!r} has no effect: earlier ones match all its layers")


def public_target(target: Target | None) -> float | dict[str, float] | None:
    """Convert a target back to the form that a user gives: a number or {glob: number}."""
    return dict(target) if isinstance(target, tuple) else target


def format_target(target: Target) -> str:
    """Format a target for display, such as "0.5" or "*.mlp.*=0.6 *=0.4"."""
    if isinstance(target, tuple):
        return " ".join(f"{glob}={value:g}" for glob, value in target)
    return f"{target:g}"
