"""The settings of `ship`, and their defaults.

This module does not import torch, so the command line can refuse bad settings at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from sparsecal._errors import InputError
from sparsecal._run.budget import make_budget
from sparsecal._run.export_manifest import check_destination
from sparsecal._run.files import check_writable, holds_run
from sparsecal._schemes import SCHEMES
from sparsecal._utils import parse_size

# The default budget is a model's judgement from reading SmolLM2-360M-Instruct's answers to ten
# short questions at int4+4. At a KL of 0.029, all ten answers agreed in substance with the unmasked
# model's. At 0.047, two were worse.
DEFAULT_MAX_KL = 0.03
# More tokens give a smaller standard error of the KL, and take proportionally longer to score.
DEFAULT_TOKENS = 7_500
# The likeliest winner comes first, because its scores can rule out the later schemes.
DEFAULT_SCHEMES = ("int4+4", "int4+", "int8")
# Users give this name in place of a quantization scheme to keep the checkpoint's own weights.
UNQUANTIZED = "unrounded"
# By default, runs are kept in a folder of this name, beside the exported folder.
RUNS_FOLDER = "sparsecal-runs"
# This file in a run's folder caches the replies that the original model generated.
REPLIES_FILE = "replies.json"
# The original's logits for every scored token are kept on disk, so the tokens need a limit.
_MAX_TOKENS = 1_000_000


@dataclass
class ShipConfig:
    """The settings of one call of `ship`, whose docstring describes most of them.

    Creating a `ShipConfig` checks the settings, and raises an `InputError` for a bad one.

    Attributes:
        schemes: The quantization schemes to try (`weights=`). Empty means the default schemes.
        unrounded: Globs of the layers that stay unquantized.
        run_folder: Where to keep the run (`run=`). None means a folder in `RUNS_FOLDER`.
        data_name: A description of the data, which is recorded in the run.
        revision: The model's revision on the Hub, which is recorded in the run.
        budget: `max_kl` as a `Budget`.
        max_bytes: `max_memory` in bytes, or infinity if there is no limit.
    """

    folder: Path
    max_kl: float
    schemes: Sequence[str]
    unrounded: tuple[str, ...]
    max_memory: int | str | None
    tokens: int
    run_folder: Path | None
    own_replies: bool
    overwrite: bool
    dry_run: bool
    data_name: str = ""
    revision: str | None = None

    def __post_init__(self) -> None:
        if (budget := make_budget(self.max_kl)) is None:
            raise InputError("ship needs a budget, such as max_kl=0.05")
        self.budget, self.schemes = budget, tuple(dict.fromkeys(self.schemes))
        if unknown := [name for name in self.schemes if name not in (*SCHEMES, UNQUANTIZED)]:
            known = f"{', '.join(SCHEMES)} or {UNQUANTIZED}"
            raise InputError(f"weights must be {known}, not {unknown[0]!r}")
        if not (isinstance(self.tokens, int) and 1 <= self.tokens <= _MAX_TOKENS):
            raise InputError(
                f"tokens must be a whole number up to {_MAX_TOKENS:,}, not {self.tokens!r}"
            )
        self.folder = self.folder.resolve()
        self.run_folder = self.run_folder.resolve() if self.run_folder else None
        _check_folders(self.folder, self.run_folder, self.overwrite)
        if find_spec("matplotlib") is None:
            raise InputError("ship draws a plot: install sparsecal with its [plots] extra")
        limit = self.max_memory
        self.max_bytes = math.inf if limit is None else parse_size(limit, "the memory limit")


def _check_folders(folder: Path, run_folder: Path | None, overwrite: bool) -> None:
    """Check that the export and the run can both be written, and that neither holds the other."""
    nested = run_folder and (run_folder.is_relative_to(folder) or folder.is_relative_to(run_folder))
    if nested or folder.name == RUNS_FOLDER:
        raise InputError("the run shows your text, so keep it apart from the folder that you ship")
    if run_folder and (run_folder.is_file() or any(run_folder.glob("[!.]*"))):
        # A call that was interrupted before calibration may have left only the generated replies.
        is_ours = holds_run(run_folder) or (run_folder / REPLIES_FILE).exists()
        if not is_ours:
            raise InputError(f"{run_folder} holds files but no run: keep the run elsewhere")
    check_destination(folder, overwrite)
    try:
        check_writable(folder)
        check_writable(run_folder or folder.parent / RUNS_FOLDER)
    except OSError as error:
        raise InputError(str(error)) from error
