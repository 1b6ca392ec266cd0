"""sparsecal eval"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from sparsecal._cli import options as o
from sparsecal._cli.console import note, print_json, print_table, progress
from sparsecal._cli.inputs import (
    Text,
    device_for,
    find_checkpoint,
    is_other_model,
    load_weights,
    open_checkpoint,
    open_export_checkpoint,
    open_exported,
    open_run,
)
from sparsecal._data import SCORING_TEXT, Source
from sparsecal._errors import InputError, warn
from sparsecal._result import Result
from sparsecal._run.files import EVALUATION
from sparsecal._run.manifest import is_export
from sparsecal._run.run import Run
from sparsecal._run.scores import write_scores

if TYPE_CHECKING:
    from sparsecal._checkpoints.checkpoint import Checkpoint
    from sparsecal._run.scores import Evaluation


def warn_if_seen(result: Run, text: Text) -> None:
    if text.source.name() == result.settings.data:
        warn("this is the text that the run was calibrated on: the scores may be too good")


def is_runs_own(result: Run, checkpoint: "Checkpoint", model: Any) -> bool:
    """Whether the loaded model is the one that the run's stored scores speak of."""
    from sparsecal._model.fingerprint import has_other_weights
    from sparsecal._model.sites import find_sites

    is_changed = has_other_weights(find_sites(model), result.settings.fingerprint)
    return not (is_changed or is_other_model(result, checkpoint))


def described(
    scores: "Evaluation", text: Text, checkpoint: "Checkpoint", model: Any, dtype: str
) -> "Evaluation":
    """With the name of the data, and the bits that `generate` would read with the same flags."""
    from sparsecal._checkpoints.placement import DTYPES

    bits = scores.bits_read
    if bits and not scores.weights and dtype == "auto":  # scoring may widen a 16-bit model
        bits *= DTYPES.get(checkpoint.own_dtype, model.dtype).itemsize / model.dtype.itemsize
    return replace(scores, data=text.source.describe(), bits_read=bits)


def _rows(scores: "Evaluation") -> list[tuple[str, str]]:
    from sparsecal._display.overview import both_shares

    rows = [("sparsity", both_shares(scores.sparsity, scores.overall_sparsity, ".4f"))]
    if scores.bits_read is not None:
        rows.append(("bits read a weight", f"{scores.bits_read:.2f}"))
    if scores.perplexity and scores.dense_perplexity:
        increase = scores.perplexity / scores.dense_perplexity - 1
        rows.append(("dense perplexity", f"{scores.dense_perplexity:.2f}"))
        rows.append(("sparse perplexity", f"{scores.perplexity:.2f} ({increase:+.1%})"))
    if scores.kl is not None:
        error = "" if scores.kl_stderr is None else f" +- {scores.kl_stderr:.4f}"
        rows.append(("KL to dense", f"{scores.kl:.4f}{error}"))
        rows.append(("top-1 agreement", f"{scores.top1_agreement:.1%}"))
    if scores.output_error is not None:
        rows.append(("output error", f"{scores.output_error:.4f}"))
    if scores.cosine is not None:
        rows.append(("cosine to dense", f"{scores.cosine:.4f}"))
    return rows


def _print(scores: "Evaluation", as_json: bool, layers: bool) -> None:
    if as_json:
        print_json(asdict(scores))
    else:
        shares = scores.layer_sparsity.items() if layers else ()
        print_table([*((name, f"{share:.4f}") for name, share in shares), *_rows(scores)], left=2)


def _of_export(
    folder: Path,
    original: str | None,
    trust_remote_code: bool,
    text: Text,
    batch_size: int,
    simulate: str | None,
    **loading: Any,
) -> "Evaluation":
    """The exported weights and masks, against the model that they were made from."""
    from sparsecal._checkpoints.placement import DTYPES
    from sparsecal._model.fingerprint import has_other_weights
    from sparsecal._model.sites import find_sites
    from sparsecal._scoring import evaluate as scoring

    own = open_export_checkpoint(folder)
    options = own.config.quantization_config
    if not (original := original or options.get("original")):
        raise InputError(f"{folder} names no model on the Hub: give the original with -m")
    checkpoint = find_checkpoint(original, trust_remote_code)
    loading["device"] = device_for(options["weights"], loading["device"])
    reference = load_weights(checkpoint, **loading)
    if has_other_weights(find_sites(reference), options.get("fingerprint")):
        warn(
            f"{folder} was made from other weights than {original}'s, so the scores cover that too"
        )
    dtype = next((name for name, each in DTYPES.items() if each == reference.dtype), "auto")
    sparse = open_exported(folder, dtype)
    sparse.to("cpu" if reference.device.type == "meta" else reference.device)
    prefix = sparse.config.quantization_config["dense_prefix"]
    batches = progress(own.batches(text.windows(own, prefix), batch_size), "scoring")
    scores = scoring.evaluate(sparse, None, batches, reference=reference, simulate=simulate)
    return described(scores, text, own, sparse, loading["dtype"])


def evaluate(
    run: o.RunOrExport,
    data: o.Data = None,
    sparsity: o.OtherSparsity = None,
    layers: Annotated[bool, Option("--layers", help="Print each layer's sparsity too.")] = False,
    weights: o.Weights = None,
    simulate: o.Simulate = None,
    clip: o.Clip = False,
    dense_prefix: o.DensePrefix = 1,
    include: o.Include = None,
    exclude: o.Exclude = None,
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
    json: o.Json = False,
) -> None:
    """Measure what a run's masks, or an exported model, lose on held-out text."""
    source = Source(
        tuple(data or ()), dataset, dataset_config, split, text_column, encoding, assistant_only
    )
    source = replace(source, template_options=chat_template_kwargs or {})
    text = Text(source, num_samples, seq_len, sampling, seed).checked(SCORING_TEXT)
    if is_export(run):
        if any([sparsity is not None, weights, clip, dense_prefix != 1, include, exclude]):
            raise InputError(f"{run} is an export: its weights and its plan cannot be changed")
        loading = {"dtype": dtype, "device": device, "max_memory": max_memory}
        found = _of_export(run, model, trust_remote_code, text, batch_size, simulate, **loading)
        _print(found, json, layers)
        return
    result, device = open_run(run, sparsity), device_for(weights, device)
    warn_if_seen(result, text)
    checkpoint = open_checkpoint(result, model, trust_remote_code)
    batches = checkpoint.batches(text.windows(checkpoint, dense_prefix), batch_size)

    from sparsecal._scoring import evaluate as scoring

    loaded = load_weights(checkpoint, dtype, device, max_memory)
    is_own = is_runs_own(result, checkpoint, loaded)
    scores = scoring.evaluate(
        loaded,
        Result(result),
        progress(batches, "scoring"),
        dense_prefix=dense_prefix,
        clip=clip,
        include=include,
        exclude=exclude,
        simulate=simulate,
        weights=weights,
    )
    scores = described(scores, text, checkpoint, loaded, dtype)
    _print(scores, json, layers)
    altered = weights or clip or include or exclude or dense_prefix != 1 or not is_own
    altered = altered or scores.simulate != result.settings.simulate
    if result.folder is None and result.settings.sparsity is None:
        note(f"These scores are not stored: {run} is no folder of sparsecal's.")
    elif altered or not write_scores(result, EVALUATION, asdict(scores)):
        note("These scores are not stored: they are not those of the run as it stands.")
