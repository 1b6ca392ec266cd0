"""Activation-sparsity calibration for PyTorch."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from sparsecal import hf as _migrations
from sparsecal._errors import InputError, SparsecalWarning
from sparsecal._errors import forwarding as _forwarding

if _TYPE_CHECKING:
    from sparsecal import plots, rules
    from sparsecal._calibration.calibrator import Calibrator
    from sparsecal._calibration.lightning import LightningCallback as LightningCallback
    from sparsecal._calibration.trainer import CalibrationCallback as CalibrationCallback
    from sparsecal._evaluate import evaluate, sweep
    from sparsecal._hf.kernels import decoding
    from sparsecal._masking.score import firing_rates
    from sparsecal._onnx.export import export_onnx
    from sparsecal._run.plan import Plan
    from sparsecal._run.result import Result, load
    from sparsecal._run.scores import Evaluation
    from sparsecal._shipping.load import load_model
    from sparsecal._shipping.ship import ship
    from sparsecal._shipping.write import export_hf
    from sparsecal._sparsify import sparsify
    from sparsecal._tuning.calibrate import calibrate

__version__ = "0.5.0"

# Each name is imported at its first use, so that `sparsecal --help` does not wait for torch.
_HOMES = {
    "CalibrationCallback": "_calibration.trainer",
    "Calibrator": "_calibration.calibrator",
    "Evaluation": "_run.scores",
    "LightningCallback": "_calibration.lightning",
    "Plan": "_run.plan",
    "Result": "_run.result",
    "calibrate": "_tuning.calibrate",
    "decoding": "_hf.kernels",
    "evaluate": "_evaluate",
    "export_hf": "_shipping.write",
    "export_onnx": "_onnx.export",
    "firing_rates": "_masking.score",
    "load": "_run.result",
    "load_model": "_shipping.load",
    "ship": "_shipping.ship",
    "sparsify": "_sparsify",
    "sweep": "_evaluate",
}
# The callbacks are left out so that `import *` loads neither transformers nor Lightning.
__all__ = sorted(
    {*_HOMES, "InputError", "SparsecalWarning", "plots", "rules"}
    - {"CalibrationCallback", "LightningCallback"}
)
_find = _forwarding(__name__, _HOMES)


def __getattr__(name: str) -> object:
    return _import_module(f".{name}", __name__) if name in ("plots", "rules") else _find(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
