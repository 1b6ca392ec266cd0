"""A run's target: one sparsity for the whole model, or one for each of several globs."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from sparsecal._errors import InputError, check_sparsity, warn
from sparsecal._run.patterns import warn_if_unmatched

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
