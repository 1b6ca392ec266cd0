"""sparsecal sweep"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sparsecal._cli import options as o
from sparsecal._cli.console import note, print_json, print_table, progress
from sparsecal._cli.evaluate import described, is_runs_own, warn_if_seen
from sparsecal._cli.inputs import (
    Text,
    check_output,
    device_for,
    load_weights,
    new_folder,
    open_checkpoint,
    open_run,
)
from sparsecal._data import SCORING_TEXT, Source
from sparsecal._errors import InputError, check_sparsity
from sparsecal._run.budget import budget_of, search
from sparsecal._run.files import EVALUATION, SWEEP
from sparsecal._run.run import Run
from sparsecal._run.scores import Evaluation, write_scores
from sparsecal._run.store import save_run

Row = dict[str, Any]
Scored = tuple[Run, Evaluation]

_COLUMNS = {
    "target": "g",
    "allocate": "",
    "sparsity": ".3f",
    "overall_sparsity": ".3f",
    "bits_read": ".2f",
    "perplexity": ".2f",
    "dense_perplexity": ".2f",
    "kl": ".4f",
    "top1_agreement": ".1%",
    "output_error": ".4f",
    "cosine": ".4f",
}


def _parse_share(text: str) -> float:
    """'5%' or '0.05'. A bare 5 could mean either 5% or 500%, and is refused."""
    try:
        budget = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        budget = -1
    if not 0 < budget < (1e6 if "%" in text else 1):
        raise InputError(f"--max-ppl-increase takes a share such as 5% or 0.05, not {text!r}")
    return budget


def _naming(run: Run, model: str) -> Run:
    """The run, remembering the model that was scored, which `-m` may have named."""
    recipe = replace(run.settings.recipe, pretrained=True)
    return replace(run, settings=replace(run.settings, model=model, recipe=recipe))


def _write(found: Scored, rows: list[Row], folder: Path, overwrite: bool, is_own: bool) -> None:
    run, scores = found
    save_run(run, folder, overwrite)
    if is_own:
        write_scores(replace(run, folder=folder), SWEEP, rows)
        write_scores(replace(run, folder=folder), EVALUATION, asdict(scores))


def _print_rows(rows: list[Row]) -> None:
    columns = [column for column in _COLUMNS if column in rows[0]]
    if all(abs(row["overall_sparsity"] - row["sparsity"]) < 5e-4 for row in rows):
        columns.remove("overall_sparsity")
    cells = ([format(row[column], _COLUMNS[column]) for column in columns] for row in rows)
    print_table([columns, *cells], left=2)


def sweep(
    run: o.RunFolder,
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
    data: o.Data = None,
    weights: o.Weights = None,
    dense_prefix: o.DensePrefix = 1,
    dataset: o.Dataset = None,
    dataset_config: o.DatasetConfig = None,
    split: o.Split = None,
    text_column: o.TextColumn = None,
    encoding: o.Encoding = None,
    chat_template_kwargs: o.ChatTemplateKwargs = None,
    assistant_only: o.AssistantOnly = False,
    num_samples: o.NumSamples = None,
    seq_len: o.SeqLen = None,
    batch_size: o.BatchSize = 1,
    sampling: o.Sampling = "even",
    seed: o.Seed = 0,
    model: o.Model = None,
    dtype: o.Dtype = "auto",
    device: o.Device = None,
    max_memory: o.MaxMemory = None,
    trust_remote_code: o.TrustRemoteCode = False,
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
    source = Source(
        tuple(data or ()), dataset, dataset_config, split, text_column, encoding, assistant_only
    )
    source = replace(source, template_options=chat_template_kwargs or {})
    text = Text(source, num_samples, seq_len, sampling, seed).checked(SCORING_TEXT)
    result, device = open_run(run), device_for(weights, device)
    warn_if_seen(result, text)

    from sparsecal._scoring.evaluate import with_weights
    from sparsecal._scoring.sweep import TARGETS, score_runs, sweep_rows, variants

    # The layers are chosen in the run itself, so that the one that is written needs no flags.
    chosen = result.narrowed(include, exclude)
    candidates = variants(chosen, targets or TARGETS)
    if result.settings.correct:
        note("The learned bias fits one target only, so the sweep leaves it out.")
    if isinstance(result.settings.sparsity, tuple):
        note("The sweep gives the whole model one target, in place of the run's globs.")
    checkpoint = open_checkpoint(result, model, trust_remote_code)
    batches = checkpoint.batches(text.windows(checkpoint, dense_prefix), batch_size)
    loaded = load_weights(checkpoint, dtype, device, max_memory)
    masked, reference = with_weights(loaded, None, weights)
    chosen = _naming(chosen, checkpoint.name)

    def score(runs: list[Run], label: str) -> list[Scored]:
        shown = progress(batches, label)
        scores = score_runs(masked, runs, shown, reference=reference, dense_prefix=dense_prefix)
        found = (described(each, text, checkpoint, loaded, dtype) for each in scores)
        return list(zip(runs, found, strict=True))

    if budget is None:
        scored, best = score(candidates, "scoring"), None
    else:
        found = search(lambda at: score(variants(chosen, [at])[:1], f"scoring {at}")[0][1], budget)
        pairs = {at: (variants(chosen, [at])[0], scores) for at, scores in found.tried.items()}
        scored, best = list(pairs.values()), pairs[found.best] if found.best else None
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
        write_scores(result, SWEEP, rows)
    best_row = best and rows[scored.index(best)]
    if json:
        print_json({"rows": rows, "best": best_row, "folder": best and str(folder)})
    elif best_row:
        print(f"\nThe highest target within {budget} is {best_row['target']}. Wrote {folder}")
        if flags:
            given = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in flags.items())
            note(f"Give eval, generate and export {given}, to get what was scored.")
