"""What `ship` is asked for, checked before anything slow is imported."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from sparsecal._errors import InputError, parse_size
from sparsecal._run.exports import check_destination
from sparsecal._run.files import PathLike, as_path, check_writable, holds_run
from sparsecal._run.layers import Patterns, as_patterns
from sparsecal._run.plan import Plan
from sparsecal._run.scores import Budget, budget_of
from sparsecal._widths import WIDTHS

DEFAULT_MAX_KL = 0.03
DEFAULT_TOKENS = 7_500
DEFAULT_WIDTHS = ("int4+4", "int4+", "int8")  # the likeliest to win first
UNROUNDED = "unrounded"  # the width of the checkpoint's own weights
RUNS = "sparsecal-runs"  # beside the folder
REPLIES = "replies.json"  # in the run's folder
_MOST_TOKENS = 1_000_000


class Order(NamedTuple):
    folder: Path
    budget: Budget
    widths: tuple[str, ...]  # empty for the default
    max_bytes: float
    tokens: int
    run: Path | None
    overwrite: bool
    unrounded: tuple[str, ...]
    own_replies: bool
    dry_run: bool

    def rounding(self, width: str, plan: Plan | None = None) -> tuple[Any, Patterns, Plan | None]:
        """The arguments of `rounded_copy` for one of its widths."""
        return (None, None, None) if width == UNROUNDED else (width, self.unrounded, plan)

    @property
    def device(self) -> str | None:
        """Rounded weights have their kernels on the CPU. None is the best device."""
        return None if self.widths == (UNROUNDED,) else "cpu"


def order_of(
    folder: PathLike,
    max_kl: float,
    weights: str | Sequence[str] | None,
    max_memory: int | str | None,
    tokens: int,
    run: PathLike | None,
    overwrite: bool,
    unrounded: Patterns,
    own_replies: bool,
    dry_run: bool,
) -> Order:
    if (budget := budget_of(max_kl)) is None:
        raise InputError("ship needs a budget, such as max_kl=0.05")
    widths = tuple(dict.fromkeys([weights] if isinstance(weights, str) else weights or ()))
    if unknown := [each for each in widths if each not in (*WIDTHS, UNROUNDED)]:
        raise InputError(f"weights must be {', '.join(WIDTHS)} or {UNROUNDED}, not {unknown[0]!r}")
    if not (isinstance(tokens, int) and 1 <= tokens <= _MOST_TOKENS):
        raise InputError(f"tokens must be a whole number up to {_MOST_TOKENS:,}, not {tokens!r}")
    own, kept = as_path(folder).resolve(), None if run is None else as_path(run).resolve()
    if own.name == RUNS or (kept and (kept.is_relative_to(own) or own.is_relative_to(kept))):
        raise InputError("the run's page shows your text, so keep the run apart from the folder")
    if (
        kept
        and kept.exists()
        and not (holds_run(kept) or (kept / REPLIES).exists())
        and (kept.is_file() or any(kept.glob("[!.]*")))
    ):
        raise InputError(f"{kept} holds files that are no run: choose another place for the run")
    check_destination(own, overwrite)
    try:
        check_writable(own)
        check_writable(kept or own.parent / RUNS)
    except OSError as error:
        raise InputError(str(error)) from error
    if find_spec("matplotlib") is None:
        raise InputError("ship draws a plot: install sparsecal with its [plots] extra")
    limits = math.inf if max_memory is None else parse_size(max_memory, "the memory limit"), tokens
    return Order(
        own, budget, widths, *limits, kept, overwrite, as_patterns(unrounded), own_replies, dry_run
    )
