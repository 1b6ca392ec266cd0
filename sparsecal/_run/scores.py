"""Measured quality, and its files in a run's folder."""

import hashlib
import json
from collections.abc import Mapping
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

    A figure that does not apply to the model is None. docs/quality.md explains each.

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


def _digest(thresholds: Mapping[str, float]) -> str:
    return hashlib.sha256(json.dumps(thresholds).encode()).hexdigest()[:16]


def write_scores(run: Run, name: str, scores: Any) -> bool:
    """Keep scores in the folder that the run came from. False if it came from none."""
    if run.folder is None:
        return False
    stored = {"version": _VERSION, "thresholds": _digest(run.thresholds), "scores": scores}
    # A model that the masks broke scores NaN or infinity, which strict JSON spells null.
    strict = json.loads(json.dumps(stored), parse_constant=lambda _: None)
    files.write_json(run.folder / name, strict)
    return True


def read_scores(run: Run, name: str) -> Any:
    """The stored scores of these very thresholds, or None. A damaged file is only a warning."""
    if run.folder is None or not (path := run.folder / name).exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] > _VERSION:
            problem = "was written by a newer sparsecal, and is left out: upgrade sparsecal"
        elif stored["thresholds"] != _digest(run.thresholds):
            return None
        else:
            return (_checked_sweep if name == files.SWEEP else _checked)(stored["scores"])
    except _UNREADABLE as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        problem = f"is damaged, and is left out: {cause}"
    warn(f"{path} {problem}")
    return None


def stored_evaluation(run: Run) -> Evaluation | None:
    scores = read_scores(run, files.EVALUATION)
    if scores is None:
        return None
    return Evaluation(**{f.name: scores[f.name] for f in fields(Evaluation) if f.name in scores})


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
