"""sparsecal eval, and sweep"""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sparsecal._cli import options as o
from sparsecal._cli.console import print_json, print_table
from sparsecal._cli.data_options import ScoredWindowFlags, WindowFlags
from sparsecal._cli.inputs import (
    check_output,
    find_checkpoint,
    is_other_model,
    load_weights,
    new_folder,
    open_checkpoint,
    open_export_checkpoint,
    open_exported,
    open_run,
)
from sparsecal._errors import InputError, warn
from sparsecal._progress import note, progress
from sparsecal._run.budget import budget_of
from sparsecal._run.evaluation import FIGURES, Evaluation, formatted, read_scores, write_scores
from sparsecal._run.export_manifest import is_export
from sparsecal._run.files import EVALUATION, SWEEP
from sparsecal._run.result import Result
from sparsecal._run.run import Run
from sparsecal._run.writer import save_run
from sparsecal._utils import check_sparsity

if TYPE_CHECKING:
    from sparsecal._hf.checkpoints.checkpoint import Checkpoint


def _opened(
    run: Run,
    model: str | None,
    text: WindowFlags,
    loading: o.LoadingFlags,
    weights: Any,
    dense_prefix: Any,
) -> tuple["Checkpoint", list[Any], Any]:
    """The run's checkpoint, the batches to score on, and the model."""
    if text.source.name() == run.settings.data:
        warn("this is the text that the run was calibrated on: the scores may be too good")
    checkpoint = open_checkpoint(run, model, loading)
    batches = checkpoint.batches(text.windows(checkpoint, dense_prefix), text.batch_size)
    loading.suit(weights)
    return checkpoint, batches, load_weights(checkpoint, loading)


def is_runs_own(result: Run, checkpoint: "Checkpoint", model: Any) -> bool:
    """Whether the loaded model is the one that the run's stored scores speak of."""
    from sparsecal._model.fingerprint import has_other_weights
    from sparsecal._model.hook_points import find_hook_points

    is_changed = has_other_weights(find_hook_points(model), result.settings.fingerprint)
    return not (is_changed or is_other_model(result, checkpoint))


def described(
    scores: Evaluation, text: WindowFlags, checkpoint: "Checkpoint", model: Any, dtype: str
) -> Evaluation:
    """With the name of the data, and the bits that `generate` would read with the same flags."""
    from sparsecal._hf.checkpoints.placement import DTYPES

    bits = scores.bits_read
    if bits and not scores.weights and dtype == "auto":  # scoring may widen a 16-bit model
        bits *= DTYPES.get(checkpoint.own_dtype, model.dtype).itemsize / model.dtype.itemsize
    return replace(scores, data=text.source.describe(), bits_read=bits)


def _print(scores: Evaluation, as_json: bool, layers: bool) -> None:
    if as_json:
        print_json(asdict(scores))
    else:
        shares = scores.layer_sparsity.items() if layers else ()
        print_table(
            [*((name, f"{share:.4f}") for name, share in shares), *formatted(scores).items()],
            left=2,
        )


def _of_export(
    folder: Path,
    original: str | None,
    text: WindowFlags,
    loading: o.LoadingFlags,
    simulate: str | None,
) -> Evaluation:
    """The exported weights and masks, against the model that they were made from."""
    from sparsecal import _evaluate
    from sparsecal._hf.checkpoints.placement import DTYPES
    from sparsecal._model.fingerprint import has_other_weights
    from sparsecal._model.hook_points import find_hook_points

    own = open_export_checkpoint(folder)
    options = own.config.quantization_config
    if not (original := original or options.get("original")):
        raise InputError(f"{folder} names no model on the Hub: give the original with -m")
    checkpoint = find_checkpoint(original, loading.trust_remote_code, loading.revision)
    loading.suit(options["weights"])
    reference = load_weights(checkpoint, loading)
    if has_other_weights(find_hook_points(reference), options.get("fingerprint")):
        warn(
            f"{folder} was made from other weights than {original}'s, so the scores cover that too"
        )
    dtype = next((name for name, each in DTYPES.items() if each == reference.dtype), "auto")
    sparse = open_exported(folder, dtype)
    sparse.to("cpu" if reference.device.type == "meta" else reference.device)
    prefix = sparse.config.quantization_config["dense_prefix"]
    batches = progress(own.batches(text.windows(own, prefix), text.batch_size), "scoring")
    scores = _evaluate.evaluate(sparse, None, batches, reference=reference, simulate=simulate)
    return described(scores, text, own, sparse, loading.dtype)


def evaluate(
    run: o.RunOrExport,
    *,
    sparsity: o.OtherSparsity = None,
    layers: Annotated[bool, Option("--layers", help="Print each layer's sparsity too.")] = False,
    rounding: o.QuantizationFlags,
    simulate: o.Simulate = None,
    masking: o.MaskFlags,
    text: ScoredWindowFlags,
    model: o.Model = None,
    loading: o.LoadingFlags,
    json: o.Json = False,
) -> None:
    """Measure what a run's masks, or an exported model, lose on held-out text."""
    if is_export(run):
        if sparsity is not None or rounding.weights or masking != o.MaskFlags():
            raise InputError(f"{run} is an export: its weights and its plan cannot be changed")
        _print(_of_export(run, model, text, loading, simulate), json, layers)
        return
    result = open_run(run, sparsity)
    checkpoint, batches, loaded = _opened(
        result, model, text, loading, rounding.weights, masking.dense_prefix
    )

    from sparsecal import _evaluate

    is_own = is_runs_own(result, checkpoint, loaded)
    options: dict[str, Any] = vars(masking) | vars(rounding) | {"simulate": simulate}
    scores = _evaluate.evaluate(loaded, Result(result), progress(batches, "scoring"), **options)
    scores = described(scores, text, checkpoint, loaded, loading.dtype)
    _print(scores, json, layers)
    altered = rounding.weights or masking != o.MaskFlags() or not is_own
    altered = altered or scores.simulate != result.settings.simulate
    if result.folder is None and result.settings.sparsity is None:
        note(f"These scores are not stored: {run} is no folder of sparsecal's.")
    elif altered or not write_scores(result, EVALUATION, asdict(scores)):
        note("These scores are not stored: they are not those of the run as it stands.")


Row = dict[str, Any]
Scored = tuple[Run, Evaluation]

_COLUMNS = {"target": "g", "allocate": ""} | {name: style for name, (_, style) in FIGURES.items()}


def _parse_share(text: str) -> float:
    """'5%' or '0.05'. A bare 5 could mean either 5% or 500%, and is refused."""
    try:
        budget = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        budget = -1
    if not 0 < budget < (1e6 if "%" in text else 1):
        raise InputError(f"--max-ppl-increase takes a share such as 5% or 0.05, not {text!r}")
    return budget


def _naming(run: Run, checkpoint: "Checkpoint") -> Run:
    """The run, remembering the model that was scored, which `-m` may have named."""
    recipe = replace(run.settings.recipe, pretrained=True, revision=checkpoint.revision)
    return replace(run, settings=replace(run.settings, model=checkpoint.name, recipe=recipe))


def _write(found: Scored, rows: list[Row], folder: Path, overwrite: bool, is_own: bool) -> None:
    run, scores = found
    save_run(run, folder, overwrite)
    if is_own:
        write_scores(replace(run, folder=folder), SWEEP, rows)
        write_scores(replace(run, folder=folder), EVALUATION, asdict(scores))


def _print_rows(rows: list[Row]) -> None:
    columns = [column for column in _COLUMNS if column in rows[0] and column != "kl_stderr"]
    if all(abs(row["overall_sparsity"] - row["sparsity"]) < 5e-4 for row in rows):
        columns.remove("overall_sparsity")
    cells = ([format(row[column], _COLUMNS[column]) for column in columns] for row in rows)
    print_table([columns, *cells], left=2)


def sweep(
    run: o.RunFolder,
    *,
    sparsity: Annotated[
        list[float] | None,
        Option("--sparsity", "-s", help="A target to score; repeatable. By default 0.2 to 0.7."),
    ] = None,
    max_ppl_increase: Annotated[
        str | None,
        Option(help="Find the highest target within this budget, such as 5%, and write it."),
    ] = None,
    max_kl: Annotated[
        float | None,
        Option(help="Find the highest target within this KL, such as 0.1, and write it."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Where to write the run that was found.")
    ] = None,
    include: o.Include = None,
    exclude: o.Exclude = None,
    rounding: o.QuantizationFlags,
    dense_prefix: o.DensePrefix = 1,
    text: ScoredWindowFlags,
    model: o.Model = None,
    loading: o.LoadingFlags,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Score a range of targets from a run's stored counts."""
    targets = [check_sparsity(target) for target in sparsity or ()]
    budget = budget_of(max_kl, None if max_ppl_increase is None else _parse_share(max_ppl_increase))
    if budget is None and output is not None:
        raise InputError("-o needs --max-ppl-increase or --max-kl: a plain sweep writes no run")
    if budget is not None and targets:
        raise InputError("a search within a budget chooses its own targets: leave out --sparsity")
    folder = output or new_folder()
    if budget is not None:
        check_output(folder, overwrite)
    result = open_run(run)

    from sparsecal._evaluate import TARGETS, sweep_rows, swept, with_weights
    from sparsecal._masking.scoring import score_runs

    # The layers are chosen in the run itself, so that the one that is written needs no flags.
    chosen = result.narrowed(include, exclude)
    chosen.require_counts("give another sparsity")
    if result.settings.correct:
        note("The learned bias fits one target only, so the sweep leaves it out.")
    if isinstance(result.settings.sparsity, tuple):
        note("The sweep gives the whole model one target, in place of the run's globs.")
    weights, unrounded = rounding.weights, rounding.unrounded
    checkpoint, batches, loaded = _opened(result, model, text, loading, weights, dense_prefix)
    masked, reference = with_weights(loaded, None, weights, unrounded, chosen)
    chosen = _naming(chosen, checkpoint)

    def score(runs: list[Run]) -> list[Evaluation]:
        shown = progress(batches, f"scoring {runs[0].settings.sparsity}" if budget else "scoring")
        scores = score_runs(masked, runs, shown, reference=reference, dense_prefix=dense_prefix)
        return [described(each, text, checkpoint, loaded, loading.dtype) for each in scores]

    scored = swept(chosen, budget or targets or TARGETS, score)
    best = next((each for each in reversed(scored) if budget and budget.allows(each[1])), None)
    flags: Row = {"weights": weights} if weights else {}  # that a run does not remember
    flags |= {} if dense_prefix == 1 else {"dense_prefix": dense_prefix}
    rows = [row | {"data": text.source.describe()} | flags for row in sweep_rows(scored)]
    if not json:
        _print_rows(rows)
    if budget is not None and best is None:
        raise InputError(f"even sparsity 0.01 costs more than {budget}")
    if best is not None:
        _write(best, rows, folder, overwrite, is_runs_own(chosen, checkpoint, loaded))
    elif flags or include or exclude or not is_runs_own(result, checkpoint, loaded):
        note("These scores are not stored: they are not those of the run as it stands.")
    else:
        if (earlier := read_scores(result, SWEEP)) and earlier[0].get("data") != rows[0]["data"]:
            note(
                f"This sweep replaces the run's stored one, which was on {earlier[0].get('data')}."
            )
        write_scores(result, SWEEP, rows)
    best_row = best and rows[scored.index(best)]
    if json:
        print_json({"rows": rows, "best": best_row, "folder": best and str(folder)})
    elif best_row:
        print(f"\nThe highest target within {budget} is {best_row['target']}. Wrote {folder}")
        if flags:
            given = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in flags.items())
            given += "".join(f" --unrounded {shlex.quote(glob)}" for glob in unrounded or ())
            note(f"Give eval, generate and export {given}, to get what was scored.")
