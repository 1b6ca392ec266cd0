"""The commands `sparsecal eval` and `sweep`, which score masks against the dense model."""

import shlex
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sparsecal._cli import options
from sparsecal._cli.console import print_json, print_table
from sparsecal._cli.data_options import ScoredWindowFlags, WindowFlags
from sparsecal._cli.inputs import (
    check_output,
    checkpoint_of_export,
    checkpoint_of_run,
    load_exported_model,
    load_weights,
    new_run_folder,
    open_checkpoint,
    open_run,
)
from sparsecal._errors import InputError, warn
from sparsecal._progress import note, progress
from sparsecal._run.budget import make_budget
from sparsecal._run.evaluation import (
    SCORE_FORMATS,
    Evaluation,
    format_scores,
    read_scores,
    write_scores,
)
from sparsecal._run.export_manifest import is_export
from sparsecal._run.files import EVALUATION, SWEEP
from sparsecal._run.result import Result
from sparsecal._run.run import Run
from sparsecal._run.writer import save_run
from sparsecal._utils import check_sparsity

if TYPE_CHECKING:
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint

_NOT_STORED = "These scores are not stored: the flags or the weights are not the run's own."
# This gives the format of each column of a sweep's table.
_COLUMNS = {"target": "g", "allocate": ""} | {
    name: style for name, (_, style) in SCORE_FORMATS.items()
}


def _load_for_scoring(
    run: Run, model_name: str | None, text: WindowFlags, loading: options.LoadingFlags, prefix: Any
) -> tuple["Checkpoint", list[Any], Any]:
    """Return the run's checkpoint, the batches to score with this dense prefix, and the model."""
    if text.source.name() == run.settings.data:
        warn("this is the text that the run was calibrated on: the scores may be too good")
    checkpoint = checkpoint_of_run(run, model_name, loading)
    batches = checkpoint.batches(text.windows(checkpoint, prefix), text.batch_size)
    return checkpoint, batches, load_weights(checkpoint, loading)


def _is_calibrated_model(run: Run, checkpoint: "Checkpoint", model: Any) -> bool:
    """Say whether the loaded model is the one that the run calibrated, by name and by weights."""
    from sparsecal._model.fingerprint import has_other_weights
    from sparsecal._model.hook_points import find_hook_points

    has_other_name = run.settings.recipe.pretrained and checkpoint.name != run.settings.model
    is_changed = has_other_weights(find_hook_points(model), run.settings.fingerprint)
    return not (has_other_name or is_changed)


def _annotate(
    scores: Evaluation, text: WindowFlags, checkpoint: "Checkpoint", model: Any, dtype: str
) -> Evaluation:
    """Add the data's name to the scores, and state the bits that `generate` would read."""
    from sparsecal._hf.checkpoints.placement import DTYPES

    bits = scores.bits_read
    # With --dtype auto, scoring may upcast a 16-bit model to fp32, which `generate` never does.
    if bits and not scores.weights and dtype == "auto":
        bits *= DTYPES.get(checkpoint.stored_dtype, model.dtype).itemsize / model.dtype.itemsize
    return replace(scores, data=text.source.describe(), bits_read=bits)


def _print_scores(scores: Evaluation, as_json: bool, layers: bool) -> None:
    if as_json:
        print_json(asdict(scores))
    else:
        sparsities = scores.layer_sparsity if layers else {}
        layer_rows = [(name, f"{sparsity:.4f}") for name, sparsity in sparsities.items()]
        print_table([*layer_rows, *format_scores(scores).items()], left=2)


def _score_export(
    folder: Path,
    original: str | None,
    text: WindowFlags,
    loading: options.LoadingFlags,
    simulate: str | None,
) -> Evaluation:
    """Score an export against the model that `original` names, or else the one it was made from."""
    from sparsecal import _evaluate
    from sparsecal._hf.checkpoints.placement import DTYPES
    from sparsecal._model.fingerprint import has_other_weights
    from sparsecal._model.hook_points import find_hook_points

    export = checkpoint_of_export(folder)
    stored = export.config.quantization_config
    if not (original := original or stored.get("original")):
        raise InputError(f"{folder} names no model on the Hub: give the original with -m")
    checkpoint = open_checkpoint(original, loading.trust_remote_code, loading.revision)
    loading.prefer_cpu_for(stored["weights"])
    reference = load_weights(checkpoint, loading)
    if has_other_weights(find_hook_points(reference), stored.get("fingerprint")):
        warn(f"{folder} was made from other weights than {original}'s, which adds to its loss")
    dtype_name = next((name for name, dtype in DTYPES.items() if dtype == reference.dtype), "auto")
    sparse = load_exported_model(folder, dtype_name)
    # An offloaded model says that it is on the meta device.
    sparse.to("cpu" if reference.device.type == "meta" else reference.device)
    prefix = sparse.config.quantization_config["dense_prefix"]
    batches = progress(export.batches(text.windows(export, prefix), text.batch_size), "scoring")
    scores = _evaluate.evaluate(sparse, None, batches, reference=reference, simulate=simulate)
    return _annotate(scores, text, export, sparse, loading.dtype)


def evaluate(
    run_folder: options.RunOrExport,
    *,
    sparsity: options.OtherSparsity = None,
    layers: Annotated[bool, Option("--layers", help="Print each layer's sparsity too.")] = False,
    quantization: options.QuantizationFlags,
    simulate: options.Simulate = None,
    masking: options.MaskFlags,
    text: ScoredWindowFlags,
    model_name: options.Model = None,
    loading: options.LoadingFlags,
    json: options.Json = False,
) -> None:
    """Measure the quality that a run's masks, or an export, lose.

    A mask zeroes a layer's inputs below its threshold. This command runs the model on held-out
    text with and without the masks, and prints the sparsity that they achieve, both perplexities,
    and the KL divergence between the two predictions of each token (0 if nothing changes).

    An export is scored against the model that it was made from. A run's scores are stored with the
    run, unless a flag changes what is scored.
    """
    changes_model = quantization.weights or masking != options.MaskFlags()
    if is_export(run_folder):
        if changes_model or sparsity is not None:
            raise InputError(f"{run_folder} is an export: its weights and masks cannot be changed")
        _print_scores(_score_export(run_folder, model_name, text, loading, simulate), json, layers)
        return
    run, prefix = open_run(run_folder, sparsity), masking.dense_prefix
    loading.prefer_cpu_for(quantization.weights)
    checkpoint, batches, model = _load_for_scoring(run, model_name, text, loading, prefix)

    from sparsecal import _evaluate

    is_calibrated_model = _is_calibrated_model(run, checkpoint, model)
    kwargs: dict[str, Any] = vars(masking) | vars(quantization) | {"simulate": simulate}
    scores = _evaluate.evaluate(model, Result(run), progress(batches, "scoring"), **kwargs)
    scores = _annotate(scores, text, checkpoint, model, loading.dtype)
    _print_scores(scores, json, layers)
    differs = changes_model or not is_calibrated_model or scores.simulate != run.settings.simulate
    if run.folder is None and run.settings.sparsity is None:
        note(f"These scores are not stored, since sparsecal did not write {run_folder}.")
    # A run that --sparsity has changed belongs to no folder, so `write_scores` returns False.
    elif differs or not write_scores(run, EVALUATION, asdict(scores)):
        note(_NOT_STORED)


def _parse_ppl_increase(text: str | None) -> float | None:
    """Parse "5%" or "0.05" as a fraction. A bare 5 could mean 5% or 500%, so it is refused."""
    if text is None:
        return None
    scale, limit = (100, 1e6) if "%" in text else (1, 1)
    with suppress(ValueError):
        if 0 < (fraction := float(text.strip().removesuffix("%")) / scale) < limit:
            return fraction
    raise InputError(f"--max-ppl-increase takes a fraction such as 5% or 0.05, not {text!r}")


def _with_checkpoint(run: Run, checkpoint: "Checkpoint") -> Run:
    """Return the run with the scored checkpoint, which `-m` may have named, as its model."""
    recipe = replace(run.settings.recipe, pretrained=True, revision=checkpoint.revision)
    return replace(run, settings=replace(run.settings, model=checkpoint.name, recipe=recipe))


def _print_sweep(rows: list[dict[str, Any]]) -> None:
    """Print a sweep's table, without the overall sparsity if that only repeats the sparsity."""
    columns = [column for column in _COLUMNS if column in rows[0] and column != "kl_stderr"]
    if all(abs(row["overall_sparsity"] - row["sparsity"]) < 5e-4 for row in rows):
        columns.remove("overall_sparsity")
    cells = ([format(row[column], _COLUMNS[column]) for column in columns] for row in rows)
    print_table([columns, *cells], left=2)


def sweep(
    run_folder: options.RunFolder,
    *,
    sparsity: Annotated[
        list[float] | None,
        Option("--sparsity", "-s", help="A sparsity to score; repeatable. By default 0.2 to 0.7."),
    ] = None,
    max_ppl_increase: Annotated[
        str | None, Option(help="A budget: the most that the perplexity may rise, such as 5%.")
    ] = None,
    max_kl: Annotated[
        float | None, Option(help="A budget: the most KL divergence per token, such as 0.1.")
    ] = None,
    output: options.NewRunFolder = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    quantization: options.QuantizationFlags,
    dense_prefix: options.DensePrefixFlag = 1,
    text: ScoredWindowFlags,
    model_name: options.Model = None,
    loading: options.LoadingFlags,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Score several sparsities, or find the highest within a budget.

    The sparsity is the fraction of the layers' inputs that are zeroed. A run's histograms give the
    thresholds for any sparsity, so nothing is calibrated again. Each sparsity is scored as by
    `eval`: by its perplexity, and by its KL divergence from the dense model (0 if nothing changes).

    With a budget, this searches for the highest sparsity that stays within it, and writes that as a
    new run to -o.
    """
    targets = [check_sparsity(target) for target in sparsity or ()]
    budget = make_budget(max_kl, _parse_ppl_increase(max_ppl_increase))
    if budget is None and output is not None:
        raise InputError("-o needs --max-ppl-increase or --max-kl: a plain sweep writes no run")
    if budget is not None and targets:
        raise InputError("a search within a budget chooses its own targets: leave out --sparsity")
    folder = output or new_run_folder()
    if budget is not None:
        check_output(folder, overwrite)
    run = open_run(run_folder)

    from sparsecal._evaluate import DEFAULT_TARGETS, quantize_for_scoring, score_targets, sweep_rows
    from sparsecal._masking.scoring import score_runs

    # The choice of layers is made part of the run, so that a run that is written needs no flags.
    narrowed = run.narrowed(include, exclude)
    narrowed.require_counts("give another sparsity")
    if run.settings.correct:
        note("The learned bias fits one target only, so the sweep leaves it out.")
    if isinstance(run.settings.sparsity, tuple):
        note("The sweep gives the whole model one target, in place of the run's globs.")
    weights, unrounded = quantization.weights, quantization.unrounded
    loading.prefer_cpu_for(weights)
    checkpoint, batches, model = _load_for_scoring(run, model_name, text, loading, dense_prefix)
    masked, reference = quantize_for_scoring(model, None, weights, unrounded, narrowed)
    narrowed = _with_checkpoint(narrowed, checkpoint)

    def score(runs: list[Run]) -> list[Evaluation]:
        shown = progress(batches, f"scoring {runs[0].settings.sparsity}" if budget else "scoring")
        results = score_runs(masked, runs, shown, reference=reference, dense_prefix=dense_prefix)
        return [_annotate(scores, text, checkpoint, model, loading.dtype) for scores in results]

    scored = score_targets(narrowed, budget or targets or DEFAULT_TARGETS, score)
    # A run does not remember these flags, so the rows record them.
    flags: dict[str, Any] = {"weights": weights} if weights else {}
    if dense_prefix != 1:
        flags["dense_prefix"] = dense_prefix
    rows = [row | {"data": text.source.describe()} | flags for row in sweep_rows(scored)]
    if not json:
        _print_sweep(rows)
    if budget is None:
        if flags or include or exclude or not _is_calibrated_model(run, checkpoint, model):
            note(_NOT_STORED)
        else:
            _store_sweep(run, rows)
        if json:
            print_json({"rows": rows, "best": None, "folder": None})
        return

    within = [index for index, (_, scores) in enumerate(scored) if budget.allows(scores)]
    if not within:
        raise InputError(f"even sparsity 0.01 costs more than {budget}")
    # The targets are in ascending order, so the last one within the budget is the best.
    (best_run, best_scores), best_row = scored[within[-1]], rows[within[-1]]
    save_run(best_run, folder, overwrite)
    if _is_calibrated_model(narrowed, checkpoint, model):
        write_scores(replace(best_run, folder=folder), SWEEP, rows)
        write_scores(replace(best_run, folder=folder), EVALUATION, asdict(best_scores))
    if json:
        print_json({"rows": rows, "best": best_row, "folder": str(folder)})
        return
    print(f"\nThe highest target within {budget} is {best_row['target']}. Wrote {folder}")
    if flags:
        words = [f"--{name.replace('_', '-')} {value}" for name, value in flags.items()]
        words += [f"--unrounded {shlex.quote(glob)}" for glob in unrounded or ()]
        note(f"Give eval, generate and export {' '.join(words)}, to get what was scored.")


def _store_sweep(run: Run, rows: list[dict[str, Any]]) -> None:
    """Store a sweep with its run, and say so if that replaces a sweep on other data."""
    old_rows = read_scores(run, SWEEP)
    if old_rows and old_rows[0].get("data") != rows[0]["data"]:
        note(f"This sweep replaces the run's stored one, which was on {old_rows[0].get('data')}.")
    write_scores(run, SWEEP, rows)
