"""What `ship` is asked for, checked before anything slow is imported."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sparsecal._errors import InputError
from sparsecal._run.budget import budget_of
from sparsecal._run.export_manifest import check_destination
from sparsecal._run.files import check_writable, holds_run
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import Plan
from sparsecal._schemes import SCHEMES
from sparsecal._utils import parse_size

DEFAULT_MAX_KL = 0.03
DEFAULT_TOKENS = 7_500
DEFAULT_SCHEMES = ("int4+4", "int4+", "int8")  # the likeliest to win first
UNROUNDED = "unrounded"  # the width of the checkpoint's own weights
RUNS = "sparsecal-runs"  # beside the folder
REPLIES = "replies.json"  # in the run's folder
_MOST_TOKENS = 1_000_000


@dataclass
class ShipConfig:
    """The arguments of `ship`, which describes them. Making one checks them."""

    folder: Path
    max_kl: float
    schemes: Sequence[str]  # empty for the default
    unrounded: tuple[str, ...]
    max_memory: int | str | None
    tokens: int
    run: Path | None
    own_replies: bool
    overwrite: bool
    dry_run: bool

    def __post_init__(self) -> None:
        if (budget := budget_of(self.max_kl)) is None:
            raise InputError("ship needs a budget, such as max_kl=0.05")
        self.budget, self.schemes = budget, tuple(dict.fromkeys(self.schemes))
        if unknown := [name for name in self.schemes if name not in (*SCHEMES, UNROUNDED)]:
            raise InputError(
                f"weights must be {', '.join(SCHEMES)} or {UNROUNDED}, not {unknown[0]!r}"
            )
        if not (isinstance(self.tokens, int) and 1 <= self.tokens <= _MOST_TOKENS):
            raise InputError(
                f"tokens must be a whole number up to {_MOST_TOKENS:,}, not {self.tokens!r}"
            )
        self.folder, self.run = self.folder.resolve(), self.run and self.run.resolve()
        _check_folders(self.folder, self.run, self.overwrite)
        if find_spec("matplotlib") is None:
            raise InputError("ship draws a plot: install sparsecal with its [plots] extra")
        limit = self.max_memory
        self.max_bytes = math.inf if limit is None else parse_size(limit, "the memory limit")

    def quantization(
        self, scheme: str, plan: Plan | None = None
    ) -> tuple[Any, Patterns, Plan | None]:
        """The arguments of `quantized_copy` for one of its widths."""
        return (None, None, None) if scheme == UNROUNDED else (scheme, self.unrounded, plan)

    @property
    def device(self) -> str | None:
        """Rounded weights have their kernels on the CPU. None is the best device."""
        return None if self.schemes == (UNROUNDED,) else "cpu"


def _check_folders(folder: Path, run: Path | None, overwrite: bool) -> None:
    if folder.name == RUNS or (run and (run.is_relative_to(folder) or folder.is_relative_to(run))):
        raise InputError("the run's page shows your text, so keep the run apart from the folder")
    has_files = run and (run.is_file() or any(run.glob("[!.]*")))
    if run and has_files and not (holds_run(run) or (run / REPLIES).exists()):
        raise InputError(f"{run} holds files that are no run: choose another place for the run")
    check_destination(folder, overwrite)
    try:
        check_writable(folder)
        check_writable(run or folder.parent / RUNS)
    except OSError as error:
        raise InputError(str(error)) from error
