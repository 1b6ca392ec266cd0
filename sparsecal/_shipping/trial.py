"""Opens a folder that has just been written, so that a broken one is never handed on."""

from pathlib import Path
from typing import Any

import torch

from sparsecal._errors import InputError, warn
from sparsecal._loaded.folder import open_export
from sparsecal._loaded.state import plan_in, runtime_of
from sparsecal._model.batches import evaluating, forward
from sparsecal._model.outputs import main_output
from sparsecal._transformers.auto import opens_as_causal
from sparsecal._transformers.example import example_for, keeping_weights

# On another device or attention, rounding moves some inputs across their thresholds. A weight that
# has not been loaded is off by about 1.
_TOLERANCE = 0.25


def _output(model: Any) -> torch.Tensor:
    runtime = runtime_of(model)
    assert runtime is not None
    runtime.configure(model, runtime.dense_prefix, kernels=False)  # they would copy the weights
    example = example_for(model)
    if example is None:
        raise NotImplementedError(f"no {model.main_input_name} can be made up")
    with keeping_weights(model), evaluating(model):
        return main_output(forward(model, example)).float().cpu()


def try_folder(folder: Path, model: Any) -> None:
    """`model` is the sparse model that was saved there."""
    from transformers import AutoModelForCausalLM

    name = type(model).__name__
    try:
        loaded = open_export(folder, kind=AutoModelForCausalLM if opens_as_causal(model) else None)
    except InputError as error:
        cause = str(error).replace(str(folder), "its folder")
        raise InputError(f"this {name} cannot be exported: {cause}") from error
    if type(loaded) is type(model) and plan_in(loaded) != plan_in(model):
        raise InputError(f"this {name} cannot be exported: its thresholds do not load again")
    try:
        expected = _output(model)
    except InputError:
        raise
    except Exception as error:  # it needs an input that only its user has
        warn(f"the folder loads, but was not tried in a forward pass: {error}")
        return
    if (_output(loaded) - expected).norm() > _TOLERANCE * expected.norm():
        raise InputError(f"this {name} cannot be exported: it gives other outputs once loaded")
