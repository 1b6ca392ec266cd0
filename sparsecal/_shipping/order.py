"""What `ship` is asked for, checked before anything slow is imported."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from sparsecal._errors import InputError, parse_size
from sparsecal._run.exports import check_destination
from sparsecal._run.files import PathLike, as_path, holds_run
from sparsecal._run.scores import Budget, budget_of
from sparsecal._widths import WIDTHS

DEFAULT_MAX_KL = 0.03
DEFAULT_TOKENS = 12_000
DEFAULT_WIDTHS = ("int8", "int4+", "int4+4")
UNROUNDED = "unrounded"  # the width of the checkpoint's own weights
RUNS = "sparsecal-runs"  # beside the folder
_MOST_TOKENS = 1_000_000


class Order(NamedTuple):
    folder: Path
    budget: Budget
    widths: tuple[str, ...]  # empty for the default
    max_bytes: float
    tokens: int
    run: Path | None
    overwrite: bool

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
        and not holds_run(kept)
        and (kept.is_file() or any(kept.glob("[!.]*")))
    ):
        raise InputError(f"{kept} holds files that are no run: choose another place for the run")
    check_destination(own, overwrite)
    if find_spec("matplotlib") is None:
        raise InputError("ship draws a plot: install sparsecal with its [plots] extra")
    most = parse_size(max_memory) if isinstance(max_memory, str) else max_memory
    return Order(own, budget, widths, math.inf if most is None else most, tokens, kept, overwrite)
