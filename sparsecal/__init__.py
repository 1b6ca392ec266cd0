"""Activation-sparsity calibration for PyTorch."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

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
    from sparsecal._shipping.export import export_hf
    from sparsecal._shipping.load import load_model
    from sparsecal._shipping.ship import ship
    from sparsecal._sparsify import sparsify
    from sparsecal._tuning.calibrate import calibrate

__version__ = "0.1.0"

# The callbacks are left out so that `import *` loads neither transformers nor Lightning.
__all__ = [
    "Calibrator",
    "Evaluation",
    "InputError",
    "Plan",
    "Result",
    "SparsecalWarning",
    "calibrate",
    "decoding",
    "evaluate",
    "export_hf",
    "export_onnx",
    "firing_rates",
    "load",
    "load_model",
    "plots",
    "rules",
    "ship",
    "sparsify",
    "sweep",
]

# Imported on first use, so that `sparsecal --help` does not wait for torch.
_HOMES = {
    "CalibrationCallback": "_calibration.trainer",
    "Calibrator": "_calibration.calibrator",
    "Evaluation": "_run.scores",
    "LightningCallback": "_calibration.lightning",
    "Plan": "_run.plan",
    "Result": "_result",
    "calibrate": "_calibration.calibrate",
    "decoding": "_decode.path",
    "evaluate": "_scoring.evaluate",
    "export_hf": "_shipping.write",
    "export_onnx": "_onnx.export",
    "firing_rates": "_scoring.firing",
    "load": "_result",
    "load_model": "_shipping.load",
    "ship": "_choosing.ship",
    "sparsify": "_sparsify",
    "sweep": "_scoring.sweep",
}
_find = _forwarding(__name__, _HOMES)


def __getattr__(name: str) -> object:
    return _import_module(f".{name}", __name__) if name in ("plots", "rules") else _find(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
