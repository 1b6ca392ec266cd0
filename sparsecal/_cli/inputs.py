"""Opens the runs, checkpoints and exports that a command's flags name, and checks its output."""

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

# A run goes into a new folder here if no -o is given. The folder is named for the time.
_RUNS_FOLDER = Path("calibration_data", "runs")
_TIME_FORMAT = "%Y%m%d-%H%M%S"


def open_run(folder: Path, sparsity: float | None = None) -> Run:
    """Load a run, with its thresholds solved for another sparsity if one is given."""
    if sparsity is not None:
        check_sparsity(sparsity)
    if not folder.exists():
        raise InputError(f"{folder} does not exist")
    run = load_run(folder)
    if sparsity is None or sparsity == run.settings.sparsity:
        return run
    if run.settings.correct:
        warn(f"the learned bias fits sparsity {run.settings.sparsity} only, and is left out")
    return run.with_sparsity(sparsity)


def _silence_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def open_checkpoint(name: str, trust_remote_code: bool, revision: str | None) -> "Checkpoint":
    """Open the config and tokenizer of a checkpoint, by Hub id or folder, but not its weights."""
    _silence_transformers()
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint

    return Checkpoint(name, trust_remote_code, revision)


def checkpoint_of_run(run: Run, model_name: str | None, loading: LoadingFlags) -> "Checkpoint":
    """Open the checkpoint that `-m` and `--revision` name, or else the one that the run records."""
    settings = run.settings
    if model_name is None and not settings.recipe.pretrained:
        raise InputError("this run does not record a Hub id or folder: name its model with -m")
    name = settings.model if model_name is None else model_name
    revision = loading.revision or (settings.recipe.revision if name == settings.model else None)
    return open_checkpoint(name, loading.trust_remote_code, revision)


def checkpoint_of_export(folder: Path) -> "Checkpoint":
    """Open an exported folder as a checkpoint, without running any code from that folder."""
    # This import registers the export's config class with transformers.
    import_module("sparsecal._hf.serialization.hf_quantizer")
    return open_checkpoint(str(folder), trust_remote_code=False, revision=None)


def load_exported_model(folder: Path, dtype: str = "auto") -> Any:
    """Load the sparse model in an exported folder."""
    _silence_transformers()
    from sparsecal._hf.serialization.hf_quantizer import open_export

    return open_export(folder, dtype)


def open_run_or_export(folder: Path, sparsity: float | None = None) -> Run:
    """Load a run, or describe an export as a run that has thresholds but no histograms."""
    if not is_export(folder):
        return open_run(folder, sparsity)
    if sparsity is not None:
        raise InputError(f"{folder} is an export: its sparsity cannot be changed")
    from sparsecal._shipping.load_model import as_run

    return as_run(load_exported_model(folder))


def load_weights(checkpoint: "Checkpoint", loading: LoadingFlags) -> Any:
    """Load a checkpoint's model, and tell the user its dtype and device."""
    from sparsecal._hf.checkpoints.placement import Placement

    model = checkpoint.load(Placement(loading.dtype, loading.device, loading.max_memory))
    precision = str(model.dtype).removeprefix("torch.")
    details = ", ".join([*checkpoint.notes, f"{precision} on {loading.device or model.device}"])
    revision = f" at {checkpoint.revision}" if checkpoint.revision else ""
    note(f"model: {checkpoint.name}{revision}, {details}")
    return model


def new_run_folder() -> Path:
    """Return a path under calibration_data/runs that is not taken.

    The ranks of torchrun must agree on the path, so under torchrun it is named for the time at
    which their parent process started.
    """
    if "TORCHELASTIC_RUN_ID" in os.environ:
        started = time.localtime(psutil.Process(os.getppid()).create_time())
        return _RUNS_FOLDER / f"{time.strftime(_TIME_FORMAT, started)}-{os.getppid()}"
    now = time.strftime(_TIME_FORMAT)
    paths = (_RUNS_FOLDER / now, _RUNS_FOLDER / f"{now}-{os.getpid()}")
    return next(path for path in paths if not path.exists())


def check_output(folder: Path, overwrite: bool) -> None:
    """Refuse, before any slow work, a folder that is taken or cannot be written."""
    check_free(folder, overwrite)
    check_writable(folder)
