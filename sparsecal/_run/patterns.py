"""Choosing layers by globs over their names."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from sparsecal._errors import warn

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
