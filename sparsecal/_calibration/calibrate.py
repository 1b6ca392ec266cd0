"""Defines `calibrate`, which runs the model over given batches itself.

The first sweep over the batches counts the inputs of the dense model. Any further stages apply
masks, and are in `_tuning/stages.py`.
"""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import get_args

from torch import nn

from sparsecal._calibration.batch_stream import BatchStream
from sparsecal._calibration.calibrator import close_previous_calibrator, inspect_model
from sparsecal._calibration.distributed import rank_and_size
from sparsecal._calibration.job import CalibrationJob, count_dense
from sparsecal._errors import InputError
from sparsecal._model.batch_cache import rereadable
from sparsecal._model.batches import Batch, Progress, check_batches, evaluating, silent
from sparsecal._model.outputs import Loss
from sparsecal._model.simulate import check_precision
from sparsecal._model.wrappers import is_under_fsdp
from sparsecal._run.files import PathLike
from sparsecal._run.layers import Patterns, Sparsity, as_patterns, check_target, skip_reasons
from sparsecal._run.record import Allocation, Settings
from sparsecal._run.result import Result
from sparsecal._run.run import Run
from sparsecal._run.summary import warn_of_concerns
from sparsecal._run.writer import RunWriter


def calibrate(
    model: nn.Module,
    batches: Iterable[Batch],
    sparsity: Sparsity = 0.5,
    *,
    output: PathLike | None = None,
    overwrite: bool = False,
    resume: bool = False,
    include: Patterns = None,
    exclude: Patterns = None,
    exact: bool = False,
    refine: bool = False,
    allocate: Allocation = "uniform",
    loss: Loss | None = None,
    correct: bool = False,
    simulate: str | None = None,
    distributed: bool = False,
    channels: bool = False,
) -> Result:
    """Run the model over the batches, in eval mode, and return its thresholds.

    Args:
        model: Any module with linear layers, and no masks of `sparsify`. It gets its own mode
            back afterwards. A loaded model is calibrated without its masks.
        batches: Each is a tensor, a tuple of arguments or a mapping of keyword arguments.
        sparsity: The fraction of inputs to zero, from 0 to below 1. Or {glob: fraction}, where a
            layer takes the fraction of the first glob that matches its name.
        output: A folder to keep up to date as the model runs.
        overwrite: Replace a run in `output`, once the new run has a whole batch.
        resume: Continue the unfinished run in `output`. The batches must be the same.
        include: Globs over the layers' names. Measure only the layers that match one.
        exclude: Globs over the layers' names. Do not measure the layers that match one.
        exact: Sweep over the batches once more, so that each threshold is bit for bit the one
            that sorting the inputs would give.
        refine: Count again with the masks on, so that the masked model meets the target.
        allocate: "uniform" gives each layer the target. "sensitivity" puts the sparsity where it
            hurts least, and refines. If that does not beat uniform thresholds on a held-out
            quarter of the batches, the uniform thresholds are returned.
        loss: `loss(output, batch)`, which allocation needs unless the model gives logits.
        correct: Learn a bias for each layer that offsets the masks' error, and refine.
        simulate: Round every linear layer's input to "fp16", "bf16" or "bf16-truncate".
        distributed: Pool the batches of all ranks. Every rank must make the call.
        channels: Also keep each input channel's max, RMS and fraction of non-zero tokens.

    Returns:
        The result, which has a threshold and a histogram for each measured layer.

    Raises:
        InputError: If the options do not fit each other, the model or the run in `output`.

    Example:
        >>> result = sparsecal.calibrate(model, batches, 0.4, refine=True, output="runs/a")
        >>> round(result.achieved_sparsity, 2)
        0.4
    """
    settings = Settings(
        check_target(sparsity),
        include=as_patterns(include),
        exclude=as_patterns(exclude),
        simulate=simulate,
        exact=exact,
        refine=refine,
        allocate=allocate,
        correct=correct,
        channels=bool(channels),
    )
    run = calibrate_run(
        model,
        batches,
        settings,
        output=output,
        overwrite=overwrite,
        resume=resume,
        loss=loss,
        distributed=distributed,
    )
    return Result(run)


def calibrate_run(
    model: nn.Module,
    batches: Iterable[Batch],
    settings: Settings,
    *,
    output: PathLike | None,
    overwrite: bool,
    resume: bool,
    distributed: bool,
    loss: Loss | None = None,
    progress: Progress = silent,
    strict: bool = False,
    is_brief: bool = False,
) -> Run:
    """Do the work of `calibrate`, with further options for the command line and for `ship`.

    Args:
        model, batches, output, overwrite, resume, distributed, loss: As for `calibrate`.
        settings: The other arguments of `calibrate`, and what the caller knows about the data.
        progress: Wraps each sweep over the batches, for example in a progress bar.
        strict: Raise an error if a write fails, or if there is no layer to calibrate.
        is_brief: Save time by leaving out the check of the gradients, and the first of the two
            refining sweeps.

    Returns:
        The finished run, which is the same on every rank.
    """
    # The later stages apply masks, so they are in a folder that imports this one.
    from sparsecal._tuning import stages

    rank, ranks = rank_and_size() if distributed else (0, 1)
    check_request(settings, overwrite=overwrite, resume=resume, loss=loss)
    settings = _completed(settings, ranks)
    check_batches(batches)
    if resume and output is None:
        raise InputError("resume needs the output folder of the unfinished run")
    model = stages.dense_model(model)
    if settings.exact or settings.refine:
        batches = rereadable(batches)
    points, settings = inspect_model(model, settings)
    names = [layer.name for point in points for layer in point.layers]
    skipped = skip_reasons(names, settings.include, settings.exclude)
    if strict and len(skipped) == len(names):
        raise InputError("include and exclude leave no layer to calibrate")
    if is_under_fsdp(model) and (settings.correct or settings.allocate != "uniform"):
        raise InputError("allocate and correct need the whole model on each rank, not FSDP shards")
    job = CalibrationJob(model, batches, points, skipped, settings.simulate, progress, rank, ranks)
    if not is_brief:
        stages.check_method(job, settings, loss)
    writer = None if output is None else RunWriter(output, overwrite, rank, ranks)

    # Until the last stage is done, the files hold plain counts of the dense model, and say so.
    plain = replace(settings, exact=False, refine=False, allocate="uniform", correct=False)
    channels = [name for name in names if settings.channels and name not in skipped]
    # A refined run is meant for export, and int4+ chooses the residual rows of every layer, skipped
    # or not, by that layer's channel statistics.
    if settings.refine:
        channels = names
    with closing(BatchStream(job.new_observer(channels), plain, writer, strict)) as stream:
        if writer is not None:
            close_previous_calibrator(writer)
            writer.open(resume)
        run = stream.resume() if resume else None
        was_finished = run is not None
        if run is None:
            with evaluating(model):
                dense = _first_sweep(job, stream)
                run = stages.run_stages(job, dense, settings, loss, stream.observer.steps, is_brief)
        if rank > 0:
            stream.close()
        # Rank 0 deletes the ranks' shards, so it first waits until all have stopped writing.
        job.gather(None)
        if rank == 0:
            stream.finish(run, with_state=not was_finished)
    # The ranks wait for rank 0, so that each of them can read the folder on return.
    job.gather(None)
    warn_of_concerns(run)
    return run


def check_request(
    settings: Settings, *, overwrite: bool, resume: bool, loss: Loss | None = None
) -> None:
    """Check the options of a calibration, which can be done before its model is loaded.

    Args:
        settings: The requested settings.
        overwrite, resume, loss: As for `calibrate`.

    Raises:
        InputError: If an option has an unknown value, or conflicts with another.
    """
    if resume and overwrite:
        raise InputError("resume and overwrite exclude each other")
    check_precision(settings.simulate)
    if settings.allocate not in get_args(Allocation):
        raise InputError(f"allocate must be 'uniform' or 'sensitivity', not {settings.allocate!r}")
    if loss is not None and settings.allocate != "sensitivity":
        raise InputError("loss is used only by allocate='sensitivity'")
    if settings.exact and settings.allocate == "sensitivity":
        raise InputError("exact does not combine with allocate, whose thresholds are not quantiles")


def _completed(settings: Settings, ranks: int) -> Settings:
    """Return the settings with the options that others imply, and with the recipe filled in."""
    refine = settings.refine or settings.correct or settings.allocate != "uniform"
    sparsity = check_target(settings.sparsity)  # type: ignore[arg-type]
    settings = replace(settings, sparsity=sparsity, refine=refine)
    return replace(settings, recipe=replace(settings.recipe, ranks=ranks, method=settings.method))


def _first_sweep(job: CalibrationJob, stream: BatchStream) -> Run:
    """Count the dense model's inputs, and return the pooled run of all ranks."""
    stream.start()
    count_dense(job, stream)
    is_last_stage = job.ranks == 1 and stream.settings.recipe.method == "uniform"
    run = job.pool(stream.end_sweep(save=not is_last_stage))
    if not run.settings.steps:
        raise InputError("there are no batches to calibrate on")
    return run
