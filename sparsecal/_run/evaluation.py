"""Measured quality: its figures, their files in a run's folder, and budgets for them."""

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

_VERSION = 1
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """A masked model against the dense one, as `evaluate` returns it.

    A figure that does not apply to the model is None. docs/api.md explains each.

    Example:
        >>> scores = sparsecal.evaluate(model, result, batches)
        >>> scores.tokens, scores.output_error
        (144, None)
    """

    sparsity: float
    """The masked layers' share of zero inputs, outside padding and the dense prefix."""
    overall_sparsity: float | None = None
    """The same over all linear layers, where those that stay dense have no zeros."""
    perplexity: float | None = None
    dense_perplexity: float | None = None
    kl: float | None = None
    """Mean KL(dense || sparse) a token, in nats."""
    kl_stderr: float | None = None
    """Its standard error, with each sequence as one observation."""
    kl_p99: float | None = None
    """The 99th percentile of the tokens' KL. One such token can derail an answer."""
    top1_agreement: float | None = None
    output_error: float | None = None
    """|sparse - dense| / |dense| over all outputs."""
    cosine: float | None = None
    """Of an embedding to the dense one, in the mean. It is for outputs that are no logits."""
    metric: float | dict[str, float] | None = None
    dense_metric: float | dict[str, float] | None = None
    tokens: int = 0
    data: str = ""
    simulate: str | None = None
    weights: str | None = None
    """What the masked model's weights were rounded to."""
    bits_read: float | None = None
    """For each weight of the masked layers, while decoding. Steps and second rows are included."""
    layer_sparsity: dict[str, float] = field(default_factory=dict, repr=False)


# The label and the format of each figure of an `Evaluation`, wherever it is shown.
FIGURES = {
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


def formatted(scores: Evaluation, names: Iterable[str] = FIGURES) -> dict[str, str]:
    """Return {label: text} for each of the named figures that the scores have."""
    figures = ((*FIGURES[name], getattr(scores, name)) for name in names)
    return {label: format(value, style) for label, style, value in figures if value is not None}


def _digest(thresholds: Mapping[str, float]) -> str:
    return hashlib.sha256(json.dumps(thresholds).encode()).hexdigest()[:16]


def write_scores(run: Run, name: str, scores: Any) -> bool:
    """Keep scores in the folder that the run came from. False if it came from none.

    An evaluation replaces only an earlier one on the same data.
    """
    if run.folder is None:
        return False
    stored = {"version": _VERSION, "thresholds": _digest(run.thresholds), "scores": scores}
    if name == files.EVALUATION:
        data = scores.get("data")
        others = (old for old in read_scores(run, name) or () if old.get("data") != data)
        stored["on_other_data"] = list(others)
    # A model that the masks broke scores NaN or infinity, which strict JSON spells null.
    strict = json.loads(json.dumps(stored), parse_constant=lambda _: None)
    files.write_json(run.folder / name, strict)
    return True


def read_scores(run: Run, name: str) -> Any:
    """Return the stored scores of these very thresholds, or None. A damaged file only warns.

    They are a sweep's rows, or the evaluation on each data from the oldest to the latest.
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
            return _checked_sweep(stored["scores"])
        else:
            return list(map(_checked, [*stored.get("on_other_data", ()), stored["scores"]]))
    except _UNREADABLE as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        problem = f"is damaged, and is left out: {cause}"
    warn(f"{path} {problem}")
    return None


def stored_evaluations(run: Run) -> list[Evaluation]:
    """Return the evaluation on each data that the run was scored on, with the latest last."""
    names = {field.name for field in fields(Evaluation)}
    return [
        Evaluation(**{name: scores[name] for name in names & scores.keys()})
        for scores in read_scores(run, files.EVALUATION) or ()
    ]


def stored_evaluation(run: Run) -> Evaluation | None:
    return next(reversed(stored_evaluations(run)), None)


def remove_stale_scores(run: Run, folder: Path) -> None:
    """Delete the scores of thresholds that the run has moved on from."""
    for path in (folder / files.EVALUATION, folder / files.SWEEP):
        with suppress(*_UNREADABLE):
            if json.loads(path.read_bytes())["thresholds"] != _digest(run.thresholds):
                path.unlink()


def _checked_sweep(rows: Any) -> Any:
    if not (isinstance(rows, list) and rows):
        raise TypeError("its scores are no list of rows")
    for row in map(_checked, rows):
        _check_type("target", row["target"], float)
        _check_type("allocate", row["allocate"], str)
    return rows


def _checked(scores: Any) -> Any:
    """The scores, if each has the type that `Evaluation` gives it. Other keys are let be."""
    _check_type("scores", scores, dict)
    _check_type("sparsity", scores["sparsity"], float)
    for each in fields(Evaluation):
        if each.name == "layer_sparsity" and each.name in scores:
            _check_type(each.name, scores[each.name], dict)
            for name, share in scores[each.name].items():
                _check_type(name, share, float | None)
        elif each.name in scores:
            kind = float | None if each.name.endswith("metric") else each.type
            _check_type(each.name, scores[each.name], kind)
    return scores


def _check_type(name: str, value: Any, kind: Any) -> None:
    is_float_as_int = type(value) is int and isinstance(float(value), kind)
    if not (isinstance(value, kind) or is_float_as_int):
        raise TypeError(f"{name!r} is {value!r:.40}")
