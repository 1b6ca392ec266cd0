"""Defines the scores of a masked model, and keeps them in a run's eval.json and sweep.json.

Both files hold a digest of the thresholds that were scored. So scores are never shown beside other
thresholds than their own.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from sparsecal._errors import warn
from sparsecal._run import files
from sparsecal._run.run import Run

# This is the format version of eval.json and sweep.json.
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The scores of a masked model against the dense one, as `evaluate` returns them.

    A score that does not apply to the model is None. docs/api.md explains each.

    Example:
        >>> scores = sparsecal.evaluate(model, result, batches)
        >>> scores.tokens, scores.output_error
        (144, None)
    """

    sparsity: float
    """The fraction of the masked layers' inputs that are zero, without padding or dense prefix."""
    overall_sparsity: float | None = None
    """The same fraction over all linear layers. A layer that stays dense counts as 0."""
    perplexity: float | None = None
    dense_perplexity: float | None = None
    kl: float | None = None
    """The mean KL(dense || sparse) per token, in nats."""
    kl_stderr: float | None = None
    """The standard error of `kl`, with each sequence as one observation."""
    kl_p99: float | None = None
    """The 99th percentile of the per-token KL. One such token can derail an answer."""
    top1_agreement: float | None = None
    """The fraction of tokens for which both models have the same argmax."""
    output_error: float | None = None
    """|sparse - dense| / |dense| over all outputs."""
    cosine: float | None = None
    """The mean cosine between the sparse and dense embeddings, for outputs that are not logits."""
    metric: float | dict[str, float] | None = None
    """What the user's own metric returned for the masked model."""
    dense_metric: float | dict[str, float] | None = None
    tokens: int = 0
    """How many tokens were scored."""
    data: str = ""
    """A description of the data that was scored."""
    simulate: str | None = None
    """The 16-bit dtype that the layers' inputs were rounded to, if any."""
    weights: str | None = None
    """The quantization scheme of the masked model's weights, if any."""
    bits_read: float | None = None
    """The bits that decoding reads per masked weight, with group scales and residual rows."""
    layer_sparsity: dict[str, float] = field(default_factory=dict, repr=False)
    """The sparsity of each masked layer, by name."""


# Every table of scores takes its labels and format specs from here, so that they all agree.
SCORE_FORMATS = {
    "sparsity": ("sparsity of the masked layers", ".3f"),
    "overall_sparsity": ("sparsity of all layers", ".3f"),
    "bits_read": ("bits read for each weight", ".2f"),
    "perplexity": ("perplexity", ".2f"),
    "dense_perplexity": ("dense perplexity", ".2f"),
    "kl": ("KL to the dense model", ".4f"),
    "kl_stderr": ("its standard error", ".4f"),
    "kl_p99": ("99th percentile of the tokens' KL", ".3f"),
    "top1_agreement": ("top-1 agreement", ".1%"),
    "output_error": ("output error", ".4f"),
    "cosine": ("cosine to the dense output", ".4f"),
    "tokens": ("tokens scored", ","),
}


def format_scores(scores: Evaluation, names: Iterable[str] = SCORE_FORMATS) -> dict[str, str]:
    """Format scores for display.

    Args:
        scores: The scores to show.
        names: The fields to show, in order. By default, all that have a label.

    Returns:
        {label: text} for each of those fields that is not None.
    """
    rows = ((*SCORE_FORMATS[name], getattr(scores, name)) for name in names)
    return {label: format(value, spec) for label, spec, value in rows if value is not None}


def _digest(thresholds: Mapping[str, float]) -> str:
    return hashlib.sha256(json.dumps(thresholds).encode()).hexdigest()[:16]


def write_scores(run: Run, name: str, scores: Any) -> bool:
    """Store scores in the folder that the run was loaded from.

    A sweep replaces the stored sweep. An evaluation replaces only an earlier one on the same data.

    Args:
        run: The run whose thresholds were scored.
        name: The file's name, which is `files.EVALUATION` or `files.SWEEP`.
        scores: An `Evaluation` as a dict, or a sweep's list of such dicts.

    Returns:
        Whether the scores were stored. They are not if the run has no folder.
    """
    if run.folder is None:
        return False
    stored = {"version": _VERSION, "thresholds": _digest(run.thresholds), "scores": scores}
    if name == files.EVALUATION:
        earlier = read_scores(run, name) or ()
        stored["on_other_data"] = [old for old in earlier if old.get("data") != scores.get("data")]
    # A model that the masks broke scores NaN or infinity. Strict JSON has neither, so use null.
    strict = json.loads(json.dumps(stored), parse_constant=lambda _: None)
    files.write_json(run.folder / name, strict)
    return True


def read_scores(run: Run, name: str) -> Any:
    """Read the stored scores of the run's thresholds. A damaged file only causes a warning.

    Args:
        run: The run, with the folder that it was loaded from.
        name: The file's name, which is `files.EVALUATION` or `files.SWEEP`.

    Returns:
        A list of dicts: a sweep's rows, or one evaluation per data set with the latest last. None
        if there is no readable file, or if the file's scores are of other thresholds.
    """
    if run.folder is None or not (path := run.folder / name).exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > _VERSION:
            problem = "was written by a newer sparsecal, and is left out: upgrade sparsecal"
        elif stored["thresholds"] != _digest(run.thresholds):
            return None
        elif name == files.SWEEP:
            return _check_sweep(stored["scores"])
        else:
            return list(map(_check_scores, [*stored.get("on_other_data", ()), stored["scores"]]))
    except files.DAMAGED_JSON_ERRORS as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        problem = f"is damaged, and is left out: {cause}"
    warn(f"{path} {problem}")
    return None


def stored_evaluations(run: Run) -> list[Evaluation]:
    """Return one evaluation for each data set that the run was scored on, with the latest last."""
    names = {field.name for field in fields(Evaluation)}
    return [
        Evaluation(**{name: scores[name] for name in names & scores.keys()})
        for scores in read_scores(run, files.EVALUATION) or ()
    ]


def stored_evaluation(run: Run) -> Evaluation | None:
    """Return the latest evaluation in the run's folder, or None if there is none."""
    return next(reversed(stored_evaluations(run)), None)


def remove_stale_scores(run: Run, folder: Path) -> None:
    """Delete the folder's score files if they are of other thresholds than the run's."""
    for path in (folder / files.EVALUATION, folder / files.SWEEP):
        with suppress(*files.DAMAGED_JSON_ERRORS):
            if json.loads(path.read_bytes())["thresholds"] != _digest(run.thresholds):
                path.unlink()


def _check_sweep(rows: Any) -> Any:
    """Return a sweep's stored rows unchanged, or raise a TypeError or KeyError if one is wrong."""
    if not (isinstance(rows, list) and rows):
        raise TypeError("its scores are not a list of rows")
    for row in map(_check_scores, rows):
        _check_type("target", row["target"], float)
        _check_type("allocate", row["allocate"], str)
    return rows


def _check_scores(scores: Any) -> Any:
    """Return stored scores unchanged, if each has the type that `Evaluation` gives it.

    Keys that are not fields of `Evaluation` are not checked.
    """
    _check_type("scores", scores, dict)
    _check_type("sparsity", scores["sparsity"], float)
    types: dict[str, Any] = {field.name: field.type for field in fields(Evaluation)}
    # `isinstance` does not take the generic types that these three are declared with.
    types |= {"metric": float | None, "dense_metric": float | None, "layer_sparsity": dict}
    for name in sorted(types.keys() & scores.keys()):
        _check_type(name, scores[name], types[name])
    for name, sparsity in scores.get("layer_sparsity", {}).items():
        _check_type(name, sparsity, float | None)
    return scores


def _check_type(name: str, value: Any, expected_type: Any) -> None:
    # JSON may spell a float without a decimal point, and Python then reads it as an int.
    is_whole_float = type(value) is int and isinstance(float(value), expected_type)
    if not (isinstance(value, expected_type) or is_whole_float):
        raise TypeError(f"{name!r} is {value!r:.40}")
