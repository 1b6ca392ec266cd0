"""Runs the stages after the first sweep of `calibrate`: allocate, refine, correct and exact."""

from dataclasses import replace

import torch
from torch import nn

from sparsecal._calibration.job import CalibrationJob
from sparsecal._masking.mask_hooks import holds_masks, require_dense
from sparsecal._model.outputs import Loss
from sparsecal._run.record import Settings
from sparsecal._run.run import Run
from sparsecal._tuning.allocate import allocate_if_better
from sparsecal._tuning.correct import learn_biases
from sparsecal._tuning.exact import make_exact
from sparsecal._tuning.gradient_check import check_method
from sparsecal._tuning.recount import recount

__all__ = ["check_method", "dense_model", "run_stages"]


def dense_model(model: nn.Module) -> nn.Module:
    """Get the model to calibrate, which must have no masks.

    Args:
        model: The model that the user gave.

    Returns:
        A copy without masks if the model was loaded from an export, or else the model itself.

    Raises:
        InputError: If the model has the masks of `sparsify` on.
    """
    if isinstance(model, nn.Module) and holds_masks(model):
        from sparsecal._hf.serialization.sparse_model import dense_copy  # This is slow to import.

        model = dense_copy(model)
    require_dense(model, "calibrating")
    return model


def run_stages(
    job: CalibrationJob,
    run: Run,
    settings: Settings,
    loss: Loss | None,
    num_batches: int,
    is_brief: bool,
) -> Run:
    """Run each stage that the settings ask for. Every rank must call this.

    Args:
        job: The model, which must be in eval mode, and its batches.
        run: The run of the first sweep, over the dense model.
        settings: The requested settings.
        loss: The user's loss function for allocation, if there is one.
        num_batches: How many batches this rank has.
        is_brief: Leave out the first of the two refining sweeps.

    Returns:
        The finished run, with the requested settings.
    """
    run = Run(run.records, replace(settings, steps=run.settings.steps), run.history.frozen())
    # Allocation and correction take gradients, which inference mode would forbid.
    if settings.allocate == "sensitivity":
        with torch.inference_mode(False), torch.no_grad():
            run = allocate_if_better(job, run, loss, num_batches)
    if settings.refine and not is_brief:
        run = recount(job, run)
    if settings.correct:
        with torch.inference_mode(False), torch.no_grad():
            run = learn_biases(job, run)
    masked_by = None
    if settings.refine:
        # The stages above have moved the thresholds, so count once more with the new masks on.
        masked_by, run = run, recount(job, run)
    return make_exact(job, run, masked_by) if settings.exact else run
