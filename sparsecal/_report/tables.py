"""Runs in words and small tables, the same in the terminal, a notebook and the report."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from sparsecal._run.evaluation import Evaluation, formatted, stored_evaluations
from sparsecal._run.layers import STRAY_ZEROS, in_words
from sparsecal._run.run import Run, model_wide_sparsity
from sparsecal._run.same_weights import same_weights
from sparsecal._run.summary import to_frame
from sparsecal._utils import name_some, printable

MOST_KINDS = 24  # more rows than this are no pattern that a reader could use

_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.|$)|(?<=expert_)\d+")
_INDEX = re.compile(r"(?<!\d)\d+(?=\.)|(?<![^.])\d+$")  # layers.3.fc, block3.fc, net.3; not fc3


class Place(NamedTuple):
    block: str  # "model.layers.3", or "" outside every block
    kind: str  # "mlp.down_proj"; the experts of one block share "mlp.experts.*.down_proj"


def _split(name: str, depth: int) -> Place:
    """Cut after the name's `depth`-th index, or after its last."""
    indices = list(_INDEX.finditer(name))[:depth]
    if not indices:
        return Place("", name)
    start, end = indices[-1].span()
    return Place(name[:end], name[end + 1 :] or f"{name[:start]}*")


def places(names: Iterable[str]) -> dict[str, Place] | None:
    """Each layer's cell in the smallest grid that the names suggest. None if they suggest none."""
    pooled = {name: _EXPERT.sub("*", name) for name in names}

    def rows_and_columns(grid: dict[str, Place]) -> int:
        return sum(len(set(axis)) for axis in zip(*grid.values(), strict=True))

    # Which index counts the blocks: T5's first (block.3.layer.0), Swin's second (2.blocks.3).
    grids = ({name: _split(each, depth) for name, each in pooled.items()} for depth in (1, 2, 3))
    readable = [grid for grid in grids if len({p.kind for p in grid.values()}) <= MOST_KINDS]
    return min(readable, key=rows_and_columns, default=None)


def shortened(text: str, width: int) -> str:
    """Printable, and cut at the front: names differ at the end."""
    text = printable(text)
    return text if len(text) <= width else "..." + text[3 - width :]


# The columns of `Result.to_frame` that a table of layers shows, and their formats.
LAYER_COLUMNS = {
    "threshold": ".4g",
    "max": ".4g",
    "sparsity": ".3f",
    "p99_99": ".4g",
    "int8_scale": ".4g",
    "count": ",",
    "nonfinite": ",",
    "zeros": ".3f",
}


def cell(value: float | None, spec: str) -> str:
    return "-" if pd.isna(value) else format(value, spec)


def both_sparsities(masked: float | None, overall: float | None, spec: str = ".3f") -> str:
    """One figure, or both if some layers stay dense."""
    if overall is None or cell(masked, spec) == cell(overall, spec):
        return cell(masked, spec)
    return f"{cell(masked, spec)} of the masked layers' inputs and {overall:{spec}} of all"


def _sparsity(run: Run) -> str:
    if run.achieved_sparsity is None and run.settings.sparsity is None:
        return "unknown: these thresholds came without their counts"
    target = "" if run.settings.sparsity is None else f"target {in_words(run.settings.sparsity)}, "
    achieved = both_sparsities(run.achieved_sparsity, run.overall_sparsity)
    return f"{target}achieved {achieved} on the calibration data"


def _quality(scores: Evaluation) -> str:
    """Return the main scores in a line that fits a terminal, so with short labels."""
    labels = {"perplexity": "perplexity", "dense_perplexity": "dense", "kl": "KL"}
    labels |= {"top1_agreement": "top-1 agreement", "output_error": "error", "cosine": "cosine"}
    parts = (
        f"{label} {text}"
        for name, label in labels.items()
        for text in formatted(scores, [name]).values()
    )
    return ", ".join(parts) or "not finite"


def has_zeros(run: Run) -> bool:
    """Say whether any layer is sparse by itself, as one behind a ReLU is."""
    return any(r.seen.count and r.seen.zero_fraction > STRAY_ZEROS for r in run.records)


def facts(run: Run) -> dict[str, str]:
    """The headline, as {label: one line}. What is not known is left out."""
    settings = run.settings
    recipe, has_counts = settings.recipe, run.settings.sparsity is not None
    size = f"{settings.steps:,} step{'s' * (settings.steps != 1)}"
    # A merged run keeps the recipe that its parts share, though it has seen all of them.
    if settings.steps * (recipe.batch_size or 0) == recipe.samples:
        size = f"{recipe.samples} x {recipe.seq_len} tokens"
        if recipe.real_tokens:
            size = f"{recipe.real_tokens:,} tokens in {recipe.samples} windows"
    if settings.recent and settings.steps > settings.recent * 7 // 8:
        size += f", of which about the last {settings.recent:,} count"
    share = None if run.coverage is None else f"{run.coverage:.1%} of the linear weights"
    parts: dict[str, list[object]] = {  # only the strings among them are shown
        "model": [run.settings.model, recipe.revision and f"at {recipe.revision}", settings.dtype],
        "data": [settings.data, has_counts and size, not settings.finished and "unfinished"],
        "method": [
            has_counts and settings.method,
            settings.simulate and f"inputs rounded to {settings.simulate}",
        ],
        "sparsity": [_sparsity(run)],
        "zeros": [has_zeros(run) and f"{run.zero_fraction:.1%} of the inputs are exactly zero"],
        "coverage": [f"{len(run.thresholds)} of {len(run.records)} layers", share],
    }
    if export := run.export:
        parts["weights"] = [export["weights"] or "not rounded", f"{export['bytes'] / 1e6:,.0f} MB"]
        parts["dense prefix"] = [str(export["dense_prefix"]), export["clip"] and "inputs clipped"]
        parts["decodes"] = [export["decodes"]]
    evaluations = stored_evaluations(run)
    for scores in evaluations:
        which = f" ({scores.data})" if len(evaluations) > 1 else ""
        parts[f"quality{which}"] = [_quality(scores)]
        parts[f"scored on{which}"] = [
            scores.data,
            f"{scores.tokens:,} tokens" if scores.tokens else None,
            f"at sparsity {both_sparsities(scores.sparsity, scores.overall_sparsity)}",
            scores.weights and f"with {scores.weights} weights",
            scores.simulate != settings.simulate and f"inputs rounded to {scores.simulate}",
        ]
    lines = {
        label: ", ".join(p for p in line if isinstance(p, str) and p)
        for label, line in parts.items()
    }
    return {printable(label): printable(line) for label, line in lines.items() if line}


def layer_frame(run: Run) -> pd.DataFrame:
    """`to_frame`, with each layer's block and kind, and its max over its threshold.

    Names that follow no pattern have no block, and their role for a kind.
    """
    frame = to_frame(run)
    if grid := places(frame.index):
        frame[["block", "kind"]] = list(grid.values())
    else:
        frame["kind"] = frame["role"]
    frame["dense"] = [not run.settings.masks(record.layer) for record in run.records]
    frame["outliers"] = frame["max"] / frame["threshold"].where(frame["threshold"] > 0)
    return frame


def kind_label(kind: str, layers: pd.DataFrame) -> str:
    """Marks the head and routers, which are measured but not masked."""
    return shortened(kind, 22) + " (dense)" if layers["dense"].all() else shortened(kind, 30)


def _span(values: pd.Series, spec: str) -> str:
    low, high = cell(values.min(), spec), cell(values.max(), spec)
    return low if low == high else f"{low} to {high}"


def kind_table(frame: pd.DataFrame) -> list[list[str]]:
    """A header, and one row for each kind of layer in a `layer_frame`."""
    rows = [["kind", "layers", "threshold", "sparsity", "max", "zeros"]]
    for kind, layers in frame.groupby("kind", sort=False):
        observed = layers["threshold"].count()
        rows.append(
            [
                kind_label(str(kind), layers),
                str(observed) if observed == len(layers) else f"{observed}/{len(layers)}",
                _span(layers["threshold"], ".3g"),
                _span(layers["sparsity"], ".2f"),
                cell(layers["max"].max(), ".4g"),
                _span(layers["zeros"], ".2f"),
            ]
        )
    return rows if frame["zeros"].notna().any() else [row[:-1] for row in rows]


# The columns of `Comparison.layers`, and their formats.
_COLUMNS = {
    "threshold_a": ".4g",
    "threshold_b": ".4g",
    "ratio": ".3g",
    "sparsity_a": ".3f",
    "sparsity_b": ".3f",
    "sparsity_a_on_b": ".3f",  # what A's threshold gives on B's histogram
    "sparsity_b_on_a": ".3f",
}


class Comparison(NamedTuple):
    facts: dict[str, tuple[str, str]]  # settings and scores: {label: (in A, in B)}
    layers: pd.DataFrame  # those with a threshold in both, with the ratio farthest from 1 first
    notes: list[str]
    crossed: dict[str, float | None]  # the model's `sparsity_a_on_b` and `sparsity_b_on_a`

    def layer_table(self, most: int) -> list[list[str]]:
        """A header, and the layers that differ most. Empty if none differs."""
        layers = self.layers[self.layers["ratio"] != 1].head(most)
        header = ["layer", "threshold A", "threshold B", "B / A", "sparsity A", "sparsity B"]
        header += ["A on B", "B on A"]
        rows = [
            [printable(str(name)), *(cell(row[column], spec) for column, spec in _COLUMNS.items())]
            for name, row in layers.iterrows()
        ]
        return rows and [header, *rows]


def compare(first: Run, second: Run) -> Comparison:
    ours, theirs = facts(first), facts(second)
    pairs = {label: (ours.get(label, "-"), theirs.get(label, "-")) for label in ours | theirs}
    frames = (to_frame(run)[["threshold", "sparsity"]] for run in (first, second))
    layers = next(frames).join(next(frames), lsuffix="_a", rsuffix="_b")
    layers = layers.dropna(subset=["threshold_a", "threshold_b"])
    a, b = layers["threshold_a"], layers["threshold_b"]
    layers["ratio"] = (b / a).mask(a == b, 1)
    crossed = {}
    for column, source, target in (("a_on_b", first, second), ("b_on_a", second, first)):
        by_layer, crossed[f"sparsity_{column}"] = _applied(source, target)
        layers[f"sparsity_{column}"] = pd.Series(by_layer, dtype=float)
    if any(sparsity is not None for sparsity in crossed.values()):
        on_b, on_a = (cell(sparsity, ".3f") for sparsity in crossed.values())
        pairs["on the other's data"] = f"sparsity {on_b} on B's", f"sparsity {on_a} on A's"
    with np.errstate(divide="ignore"):  # a threshold of 0 is infinitely far from any other
        order = np.argsort(-np.abs(np.log(layers["ratio"].to_numpy())), kind="stable")
    return Comparison(pairs, layers.iloc[order][list(_COLUMNS)], _notes(first, second), crossed)


def _applied(source: Run, target: Run) -> tuple[dict[str, float], float | None]:
    """Return the sparsity of one run's thresholds on another's histograms: by layer, and in all."""
    thresholds = source.thresholds
    records = [r for r in target.records if r.seen.count and r.layer.name in thresholds]
    by_layer = {r.layer.name: r.seen.sparsity_at(thresholds[r.layer.name]) for r in records}
    means = model_wide_sparsity(records, thresholds, source.settings)
    return by_layer, means.masked if means else None


def _notes(first: Run, second: Run) -> list[str]:
    notes = []
    if first.thresholds == second.thresholds:
        notes.append("Every threshold is the same in both.")
    for label, own, other in (("A", first, second), ("B", second, first)):
        if alone := [printable(name) for name in own.thresholds if name not in other.thresholds]:
            notes.append(f"Only {label} has a threshold for {name_some(alone)}.")
    if same_weights(first.settings.fingerprint, second.settings.fingerprint) is False:
        notes.append("The two were calibrated on different weights.")
    ours, theirs = ({(e.data, e.tokens) for e in stored_evaluations(r)} for r in (first, second))
    if ours and theirs and ours.isdisjoint(theirs):
        notes.append("The two were scored on different text, so their scores cannot be compared.")
    return notes
