"""From flags to a run and a model."""

import os
import time
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from sparsecal._cli.options import LoadingFlags
from sparsecal._errors import InputError, warn
from sparsecal._progress import note
from sparsecal._run.export_manifest import is_export
from sparsecal._run.files import check_free, check_writable
from sparsecal._run.run import Run
from sparsecal._run.store import load_run
from sparsecal._utils import check_sparsity

if TYPE_CHECKING:
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
_RUNS = Path("calibration_data", "runs")
_STAMP = "%Y%m%d-%H%M%S"


def open_run(folder: Path, sparsity: float | None = None) -> Run:
    if sparsity is not None:
        check_sparsity(sparsity)
    if not folder.exists():
        raise InputError(f"{folder} does not exist")
    result = load_run(folder)
    if sparsity is None or sparsity == result.settings.sparsity:
        return result
    if result.settings.correct:
        warn(f"the learned bias fits sparsity {result.settings.sparsity} only, and is left out")
    return result.with_sparsity(sparsity)


def _silence_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def find_checkpoint(
    name: str, trust_remote_code: bool, revision: str | None = None
) -> "Checkpoint":
    _silence_transformers()
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint

    return Checkpoint(name, trust_remote_code, revision)


def open_export_checkpoint(folder: Path) -> "Checkpoint":
    import_module(
        "sparsecal._hf.serialization.hf_quantizer"
    )  # transformers then needs no code from the folder
    return find_checkpoint(str(folder), trust_remote_code=False)


def open_exported(folder: Path, dtype: str = "auto") -> Any:
    _silence_transformers()
    from sparsecal._hf.serialization.hf_quantizer import open_export

    return open_export(folder, dtype)


def open_run_or_export(folder: Path, sparsity: float | None = None) -> Run:
    """An export comes as a run with no counts."""
    if not is_export(folder):
        return open_run(folder, sparsity)
    if sparsity is not None:
        raise InputError(f"{folder} is an export: its sparsity cannot be changed")
    from sparsecal._shipping.load_model import as_run

    return as_run(open_exported(folder))


def open_checkpoint(result: Run, model: str | None, loading: LoadingFlags) -> "Checkpoint":
    """Open the model that `-m` and `--revision` name, or else the run's."""
    settings = result.settings
    if model is None and not settings.recipe.pretrained:
        raise InputError("this run does not record a Hub id or folder: name its model with -m")
    name = settings.model if model is None else model
    revision = loading.revision or (settings.recipe.revision if name == settings.model else None)
    return find_checkpoint(name, loading.trust_remote_code, revision)


def is_other_model(result: Run, checkpoint: "Checkpoint") -> bool:
    return bool(result.settings.recipe.pretrained) and checkpoint.name != result.settings.model


def load_weights(checkpoint: "Checkpoint", loading: LoadingFlags) -> Any:
    """Load the weights, and say where they are."""
    from sparsecal._hf.checkpoints.placement import Placement

    model = checkpoint.load(Placement(loading.dtype, loading.device, loading.max_memory))
    precision = str(model.dtype).removeprefix("torch.")
    details = ", ".join([*checkpoint.notes, f"{precision} on {loading.device or model.device}"])
    revision = f" at {checkpoint.revision}" if checkpoint.revision else ""
    note(f"model: {checkpoint.name}{revision}, {details}")
    return model


def new_folder() -> Path:
    """Return a name under calibration_data/runs that is not taken.

    The ranks of torchrun must agree on it, so there it is named for when torchrun started.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        started = time.localtime(psutil.Process(os.getppid()).create_time())
        return _RUNS / f"{time.strftime(_STAMP, started)}-{os.getppid()}"
    stem = time.strftime(_STAMP)
    names = (stem, f"{stem}-{os.getpid()}")
    return next(_RUNS / name for name in names if not (_RUNS / name).exists())


def check_output(folder: Path, overwrite: bool) -> None:
    """Refuse, before any slow work, a folder that is taken or cannot be written."""
    check_free(folder, overwrite)
    check_writable(folder)
