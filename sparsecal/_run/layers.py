"""A layer as a run knows it, and choosing layers and their targets by globs over their names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from sparsecal._errors import InputError, warn
from sparsecal._utils import check_sparsity

Role = Literal["linear", "expert", "head", "router", "adapter"]
STRAY_ZEROS = 0.01  # rounding makes fewer inputs zero than this


@dataclass(frozen=True)
class Layer:
    """One weight matrix. Its shape is 0 x 0 if it came from a file that does not say."""

    name: str
    role: Role
    in_features: int
    out_features: int

    @property
    def weights(self) -> int:
        return self.in_features * self.out_features

    @property
    def masked_by_default(self) -> bool:
        return self.role in ("linear", "expert")


class MeanSparsity(NamedTuple):
    """Two means of the layers' shares of zero inputs, weighted by their weight counts."""

    masked: float  # over the layers that are masked
    overall: float  # over all, where the others have none. A dense head or router is left out


def _masks_anything(threshold: float, share: float) -> bool:
    """A threshold of 0 leaves a layer dense, unless its zeros are there already, as after ReLU."""
    return threshold > 0 or share > STRAY_ZEROS


def mean_sparsities(
    found: Mapping[Layer, tuple[float, float]], dense: Iterable[Layer] = ()
) -> MeanSparsity:
    """`found` has layers' thresholds and shares, and `dense` the layers that have no threshold."""
    masked = {layer: each[1] for layer, each in found.items() if _masks_anything(*each)}
    zeros = sum(share * layer.weights for layer, share in masked.items())
    others = (layer for layer in (*found, *dense) if layer not in masked)
    weights = sum(layer.weights for layer in masked)
    every = weights + sum(layer.weights for layer in others if layer.masked_by_default)
    return MeanSparsity(zeros / (weights or 1), zeros / (every or 1))


Patterns = str | Iterable[str] | None


def as_patterns(patterns: Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns or ())


def warn_if_unmatched(kind: str, pattern: str, names: Sequence[str]) -> bool:
    """PEFT's names match the end of a layer's name, where a glob must match all of it."""

    def matches(glob: str) -> bool:
        return any(fnmatchcase(name, glob) for name in names)

    if matches(pattern):
        return False
    middle = pattern.strip("*")
    wider = next(filter(matches, (f"*{middle}", f"*{middle}*")), None)
    hint = f": did you mean {wider!r}?" if wider else ""
    warn(f"the {kind} pattern {pattern!r} matches no linear layer{hint}")
    return True


def skip_reasons(
    names: Sequence[str], include: Patterns, exclude: Patterns, skip_raster: bool = True
) -> dict[str, str]:
    """Why each layer that the globs leave out is left out."""
    include, exclude = as_patterns(include), as_patterns(exclude)
    for kind, patterns in (("include", include), ("exclude", exclude)):
        for pattern in patterns:
            warn_if_unmatched(kind, pattern, names)
    reasons = {}
    for name in names:
        included_by = [pattern for pattern in include if fnmatchcase(name, pattern)]
        if any(fnmatchcase(name, pattern) for pattern in exclude):
            reasons[name] = "matches exclude"
        elif include and not included_by:
            reasons[name] = "does not match include"
        elif (
            skip_raster
            and "raster" in name.lower()
            and "raster" not in "".join(included_by).lower()
        ):
            reasons[name] = "its name contains 'raster'"
    return reasons


Sparsity = float | Mapping[str, float]  # as a user gives it
# As a run keeps it. The globs are (glob, sparsity) pairs, because their order matters.
Target = float | tuple[tuple[str, float], ...]


def check_target(sparsity: Sparsity | Target) -> Target:
    if not isinstance(sparsity, Mapping | tuple):
        return check_sparsity(sparsity)
    pairs = tuple(sparsity.items()) if isinstance(sparsity, Mapping) else sparsity
    if not pairs or not all(isinstance(p, tuple) and isinstance(p[0], str) for p in pairs):
        raise InputError(f"sparsity must be a number or {{glob: number}}, not {sparsity!r}")
    return tuple((glob, check_sparsity(value)) for glob, value in pairs)


def target_from_json(stored: float | list[list[Any]]) -> Target:
    """Read a target back from JSON, which has turned its tuples into lists."""
    return check_target(dict(stored) if isinstance(stored, list) else stored)


def parse_target(flags: Sequence[str]) -> Target:
    """Repeated `-s VALUE` or `-s GLOB=VALUE`. A bare value is for the layers that no glob takes."""
    globs: dict[str, float] = {}
    bare = [check_sparsity(flag) for flag in flags if "=" not in flag]
    parts = (flag.rsplit("=", 1) for flag in flags if "=" in flag)
    pairs = [(glob, check_sparsity(value)) for glob, value in parts]
    if not pairs:
        return bare[-1]
    for glob, value in [*pairs, *(("*", value) for value in bare[-1:])]:
        if glob in globs:
            raise InputError(f"the glob {glob!r} is given two sparsities")
        globs[glob] = value
    return check_target(globs)


def match(target: Target, name: str) -> tuple[str | None, float]:
    """The first glob that matches a layer, and its sparsity. With none, the layer stays dense."""
    if not isinstance(target, tuple):
        return "*", target
    return next((pair for pair in target if fnmatchcase(name, pair[0])), (None, 0.0))


def sparsity_of(target: Target, name: str) -> float:
    return match(target, name)[1]


def warn_of_unused_globs(target: Target | None, names: Sequence[str]) -> None:
    if not isinstance(target, tuple):
        return
    used = {match(target, name)[0] for name in names}
    for glob, _ in target:
        if not warn_if_unmatched("sparsity", glob, names) and glob not in (*used, "*"):
            warn(f"the sparsity pattern {glob!r} has no effect: earlier ones match all its layers")


def as_given(target: Target | None) -> float | dict[str, float] | None:
    return dict(target) if isinstance(target, tuple) else target


def in_words(target: Target) -> str:
    if isinstance(target, tuple):
        return " ".join(f"{glob}={value:g}" for glob, value in target)
    return f"{target:g}"
