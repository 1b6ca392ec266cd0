"""Activation-sparsity calibration for PyTorch."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._errors import InputError, SparsecalWarning

if _TYPE_CHECKING:
    from . import plots
    from ._calibrate import calibrate
    from ._calibrator import Calibrator
    from ._evaluate import evaluate, sweep
    from ._onnx import export_onnx
    from ._result import Result, load
    from ._scores import Evaluation
    from ._sparsify import sparsify
    from ._trainer import CalibrationCallback as CalibrationCallback

__version__ = "0.1.0"

# CalibrationCallback is left out so that `import *` does not load transformers.
__all__ = [
    "Calibrator",
    "Evaluation",
    "InputError",
    "Result",
    "SparsecalWarning",
    "calibrate",
    "evaluate",
    "export_onnx",
    "load",
    "plots",
    "sparsify",
    "sweep",
]

# Imported on first use, so that `sparsecal --help` does not wait for torch.
_HOMES = {
    "CalibrationCallback": "_trainer",
    "Calibrator": "_calibrator",
    "Evaluation": "_scores",
    "Result": "_result",
    "calibrate": "_calibrate",
    "evaluate": "_evaluate",
    "export_onnx": "_onnx",
    "load": "_result",
    "sparsify": "_sparsify",
    "sweep": "_evaluate",
}


def __getattr__(name: str) -> object:
    if name == "plots":
        return _import_module(".plots", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module 'sparsecal' has no attribute {name!r}")
    return getattr(_import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
