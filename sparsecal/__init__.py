"""Activation-sparsity calibration for PyTorch."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from sparsecal import hf
from sparsecal._errors import InputError, SparsecalWarning
from sparsecal._utils import forwarding as _forwarding

if _TYPE_CHECKING:
    from sparsecal import plots, rules
    from sparsecal._calibration.calibrate import calibrate
    from sparsecal._calibration.calibrator import Calibrator
    from sparsecal._calibration.lightning_callback import LightningCallback as LightningCallback
    from sparsecal._calibration.trainer_callback import CalibrationCallback as CalibrationCallback
    from sparsecal._evaluate import evaluate, sweep
    from sparsecal._hf.acceleration.switch import decoding
    from sparsecal._masking.scoring import firing_rates
    from sparsecal._onnx.export import export_onnx
    from sparsecal._run.evaluation import Evaluation
    from sparsecal._run.plan import Plan
    from sparsecal._run.result import Result, load
    from sparsecal._shipping.load_model import load_model
    from sparsecal._shipping.ship import ship
    from sparsecal._shipping.write_export import export_hf
    from sparsecal._sparsify import sparsify

__version__ = "0.5.0"

# Each name is imported at its first use, so that `sparsecal --help` does not wait for torch.
_HOMES = {
    "CalibrationCallback": "_calibration.trainer_callback",
    "Calibrator": "_calibration.calibrator",
    "Evaluation": "_run.evaluation",
    "LightningCallback": "_calibration.lightning_callback",
    "Plan": "_run.plan",
    "Result": "_run.result",
    "calibrate": "_calibration.calibrate",
    "decoding": "_hf.acceleration.switch",
    "evaluate": "_evaluate",
    "export_hf": "_shipping.write_export",
    "export_onnx": "_onnx.export",
    "firing_rates": "_masking.scoring",
    "load": "_run.result",
    "load_model": "_shipping.load_model",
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
