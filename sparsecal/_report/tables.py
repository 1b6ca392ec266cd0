"""Describes runs in words and small tables, for the terminal, a notebook and the report alike.

Layers are arranged by block and by kind. In "model.layers.3.mlp.down_proj", the block is
"model.layers.3" and the kind is "mlp.down_proj".
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from sparsecal._run.evaluation import SCORE_FORMATS, Evaluation, stored_evaluations
from sparsecal._run.layers import STRAY_ZEROS, format_target
from sparsecal._run.record import Settings
from sparsecal._run.run import Run, model_wide_sparsity
from sparsecal._run.same_weights import same_weights
from sparsecal._run.summary import to_frame
from sparsecal._utils import name_some, printable

# If the names give more kinds than this, they have no pattern that would help a reader.
MAX_KINDS = 24

_EXPERT_INDEX = re.compile(r"(?<=experts\.)\d+(?=\.|$)|(?<=expert_)\d+")
# This matches the 3 in layers.3.fc, block3.fc and net.3, but not the 3 in fc3.
_BLOCK_INDEX = re.compile(r"(?<!\d)\d+(?=\.)|(?<![^.])\d+$")


class GridCell(NamedTuple):
    """A layer's position in the grid of blocks and kinds.

    Attributes:
        block: The block's name. It is empty for a layer outside every block.
        kind: The layer's name within its block. All experts have the same kind, such as
            "mlp.experts.*.down_proj".
    """

    block: str
    kind: str


def _split_name(name: str, depth: int) -> GridCell:
    """Split a name after its `depth`-th index, or after its last index if it has fewer."""
    indices = list(_BLOCK_INDEX.finditer(name))[:depth]
    if not indices:
        return GridCell("", name)
    start, end = indices[-1].span()
    return GridCell(name[:end], name[end + 1 :] or f"{name[:start]}*")


def grid_cells(names: Iterable[str]) -> dict[str, GridCell] | None:
    """Place each layer in the smallest grid that the names suggest. None if they suggest none."""
    pooled = {name: _EXPERT_INDEX.sub("*", name) for name in names}

    def rows_plus_columns(grid: dict[str, GridCell]) -> int:
        return sum(len(set(axis)) for axis in zip(*grid.values(), strict=True))

    # Models differ in which index counts the blocks. In T5 it is the first (block.3.layer.0), and
    # in Swin the second (2.blocks.3).
    grids = ({name: _split_name(pooled[name], depth) for name in pooled} for depth in (1, 2, 3))
    readable = [grid for grid in grids if len({kind for _, kind in grid.values()}) <= MAX_KINDS]
    return min(readable, key=rows_plus_columns, default=None)


def shortened(text: str, width: int) -> str:
    """Make a name printable and fit it in a width. Its start is cut, as names differ at the end."""
    text = printable(text)
    return text if len(text) <= width else "..." + text[3 - width :]


# A table of layers shows these columns of `Result.to_frame`, with these format specs.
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
    """Format a number with a format spec. None and NaN become a dash."""
    return "-" if pd.isna(value) else format(value, spec)


def _format_sparsities(masked: float | None, overall: float | None) -> str:
    """Format the masked layers' sparsity, and also the overall one if it differs."""
    if overall is None or cell(masked, ".3f") == cell(overall, ".3f"):
        return cell(masked, ".3f")
    return f"{cell(masked, '.3f')} of the masked layers' inputs and {overall:.3f} of all"


def _describe_sparsity(run: Run) -> str:
    target = run.settings.sparsity
    if run.achieved_sparsity is None and target is None:
        return "unknown: these thresholds came without their counts"
    prefix = "" if target is None else f"target {format_target(target)}, "
    achieved = _format_sparsities(run.achieved_sparsity, run.overall_sparsity)
    return f"{prefix}achieved {achieved} on the calibration data"


def _describe_quality(scores: Evaluation) -> str:
    """Return the main scores in one line. The labels are short so that it fits a terminal."""
    labels = {"perplexity": "perplexity", "dense_perplexity": "dense", "kl": "KL"}
    labels |= {"top1_agreement": "top-1 agreement", "output_error": "error", "cosine": "cosine"}
    values = {name: value for name in labels if (value := getattr(scores, name)) is not None}
    parts = (f"{labels[name]} {value:{SCORE_FORMATS[name][1]}}" for name, value in values.items())
    return ", ".join(parts) or "not finite"


def _describe_amount(settings: Settings) -> str:
    """Say how much data a run has seen: in tokens if that is known, and otherwise in steps."""
    recipe = settings.recipe
    # A merged run keeps the recipe that its parts have in common, though it has seen them all. So
    # the recipe gives the amount only if it agrees with the number of steps.
    if settings.steps * (recipe.batch_size or 0) != recipe.samples:
        amount = "1 step" if settings.steps == 1 else f"{settings.steps:,} steps"
    elif recipe.real_tokens:
        amount = f"{recipe.real_tokens:,} tokens in {recipe.samples} windows"
    else:
        amount = f"{recipe.samples} x {recipe.seq_len} tokens"
    # Old steps are dropped an eighth of `recent` at a time, so the first may go before `recent`.
    if settings.recent and settings.steps > settings.recent * 7 // 8:
        amount += f", of which about the last {settings.recent:,} count"
    return amount


def has_zeros(run: Run) -> bool:
    """Say whether any layer is sparse by itself, as one behind a ReLU is."""
    return any(r.seen.count and r.seen.zero_fraction > STRAY_ZEROS for r in run.records)


def facts(run: Run) -> dict[str, str]:
    """Describe a run in a few lines, for the top of its summary.

    Args:
        run: A run, or the description of an exported model.

    Returns:
        {label: one printable line}, in the order of display. What is not known is left out.
    """
    settings, revision = run.settings, run.settings.recipe.revision
    has_counts = settings.sparsity is not None
    # Each line is a list of phrases, of which the empty ones are left out.
    lines: dict[str, list[str | None]] = {
        "model": [settings.model, f"at {revision}" if revision else "", settings.dtype],
        "data": [settings.data, _describe_amount(settings) if has_counts else ""],
        "method": [settings.method if has_counts else ""],
        "sparsity": [_describe_sparsity(run)],
    }
    if not settings.finished:
        lines["data"].append("unfinished")
    if settings.simulate:
        lines["method"].append(f"inputs rounded to {settings.simulate}")
    if has_zeros(run):
        lines["zeros"] = [f"{run.zero_fraction:.1%} of the inputs are exactly zero"]
    coverage = "" if run.coverage is None else f"{run.coverage:.1%} of the linear weights"
    lines["coverage"] = [f"{len(run.thresholds)} of {len(run.records)} layers", coverage]
    if export := run.export:
        lines["weights"] = [
            export["weights"] or "not quantized",
            f"{export['bytes'] / 1e6:,.0f} MB",
        ]
        clipped = "inputs clipped" if export["clip"] else ""
        lines["dense prefix"] = [str(export["dense_prefix"]), clipped]
        lines["decodes"] = [export["decodes"]]
    evaluations = stored_evaluations(run)
    for scores in evaluations:
        suffix = f" ({scores.data})" if len(evaluations) > 1 else ""
        is_cast = scores.simulate != settings.simulate
        lines[f"quality{suffix}"] = [_describe_quality(scores)]
        lines[f"scored on{suffix}"] = [
            scores.data,
            f"{scores.tokens:,} tokens" if scores.tokens else "",
            f"at sparsity {_format_sparsities(scores.sparsity, scores.overall_sparsity)}",
            f"with {scores.weights} weights" if scores.weights else "",
            f"inputs rounded to {scores.simulate}" if is_cast else "",
        ]
    joined = {label: ", ".join(filter(None, phrases)) for label, phrases in lines.items()}
    return {printable(label): printable(line) for label, line in joined.items() if line}


def layer_frame(run: Run) -> pd.DataFrame:
    """Extend a run's frame of layers with the columns that tables and plots need.

    Args:
        run: The run.

    Returns:
        The frame of `Result.to_frame`, with the further columns `block`, `kind`, `dense` (whether
        the layer stays dense by default) and `outliers` (its max divided by its threshold). If the
        names follow no pattern, there is no `block`, and a layer's `kind` is its role.
    """
    frame = to_frame(run)
    if grid := grid_cells(frame.index):
        frame[["block", "kind"]] = list(grid.values())
    else:
        frame["kind"] = frame["role"]
    frame["dense"] = [not run.settings.masks(record.layer) for record in run.records]
    frame["outliers"] = frame["max"] / frame["threshold"].where(frame["threshold"] > 0)
    return frame


def kind_label(kind: str, layers: pd.DataFrame) -> str:
    """Return the label of one kind of layer. It marks a kind that is measured but not masked."""
    return shortened(kind, 22) + " (dense)" if layers["dense"].all() else shortened(kind, 30)


def _format_range(values: pd.Series, spec: str) -> str:
    low, high = cell(values.min(), spec), cell(values.max(), spec)
    return low if low == high else f"{low} to {high}"


def kind_table(frame: pd.DataFrame) -> list[list[str]]:
    """Summarize the layers by kind.

    Args:
        frame: What `layer_frame` returned.

    Returns:
        A header, and a row of texts for each kind. A run without histograms has no column of zeros.
    """
    rows = [["kind", "layers", "threshold", "sparsity", "max", "zeros"]]
    for kind, layers in frame.groupby("kind", sort=False):
        observed = layers["threshold"].count()
        row = [
            kind_label(str(kind), layers),
            str(observed) if observed == len(layers) else f"{observed}/{len(layers)}",
            _format_range(layers["threshold"], ".3g"),
            _format_range(layers["sparsity"], ".2f"),
            cell(layers["max"].max(), ".4g"),
            _format_range(layers["zeros"], ".2f"),
        ]
        rows.append(row)
    return rows if frame["zeros"].notna().any() else [row[:-1] for row in rows]


# These are the columns of `Comparison.layers`, each with its heading and its format spec.
# `sparsity_a_on_b` is the sparsity that A's threshold gives on B's histogram.
_COMPARISON_COLUMNS = {
    "threshold_a": ("threshold A", ".4g"),
    "threshold_b": ("threshold B", ".4g"),
    "ratio": ("B / A", ".3g"),
    "sparsity_a": ("sparsity A", ".3f"),
    "sparsity_b": ("sparsity B", ".3f"),
    "sparsity_a_on_b": ("A on B", ".3f"),
    "sparsity_b_on_a": ("B on A", ".3f"),
}


class Comparison(NamedTuple):
    """Two runs, A and B, side by side.

    Attributes:
        facts: Their settings and scores, as {label: (line for A, line for B)}.
        layers: A row for each layer that has a threshold in both. The layer whose ratio of
            thresholds is farthest from 1 comes first.
        notes: Sentences on anything else that a reader of the comparison should know.
        crossed: The whole model's `sparsity_a_on_b` and `sparsity_b_on_a`, which are the
            sparsities that each run's thresholds give on the other run's histograms.
    """

    facts: dict[str, tuple[str, str]]
    layers: pd.DataFrame
    notes: list[str]
    transferred_sparsity: dict[str, float | None]

    def layer_table(self, most: int) -> list[list[str]]:
        """Return a header and the rows of up to `most` layers that differ, or [] if none does."""
        headings, specs = zip(*_COMPARISON_COLUMNS.values(), strict=True)
        layers = self.layers[self.layers["ratio"] != 1].head(most)
        rows = [[printable(str(name)), *map(cell, row, specs)] for name, row in layers.iterrows()]
        return [["layer", *headings], *rows] if rows else []


def compare(first: Run, second: Run) -> Comparison:
    """Compare the settings, scores and thresholds of two runs.

    Args:
        first: The run A.
        second: The run B. It may have other layers than A.

    Returns:
        The comparison.
    """
    facts_a, facts_b = facts(first), facts(second)
    pairs = {key: (facts_a.get(key, "-"), facts_b.get(key, "-")) for key in facts_a | facts_b}
    frame_a, frame_b = (to_frame(run)[["threshold", "sparsity"]] for run in (first, second))
    layers = frame_a.join(frame_b, lsuffix="_a", rsuffix="_b")
    layers = layers.dropna(subset=["threshold_a", "threshold_b"])
    a, b = layers["threshold_a"], layers["threshold_b"]
    layers["ratio"] = (b / a).mask(a == b, 1)
    transferred_sparsity = {}
    for column, runs in ("sparsity_a_on_b", (first, second)), ("sparsity_b_on_a", (second, first)):
        by_layer, transferred_sparsity[column] = _transferred_sparsity(*runs)
        layers[column] = pd.Series(by_layer, dtype=float)
    if any(sparsity is not None for sparsity in transferred_sparsity.values()):
        on_b, on_a = (cell(sparsity, ".3f") for sparsity in transferred_sparsity.values())
        pairs["on the other's data"] = f"sparsity {on_b} on B's", f"sparsity {on_a} on A's"
    # A threshold of 0 counts as infinitely far from any other, so log(0) is no error here.
    with np.errstate(divide="ignore"):
        order = np.argsort(-np.abs(np.log(layers["ratio"].to_numpy())), kind="stable")
    layers = layers.iloc[order][list(_COMPARISON_COLUMNS)]
    return Comparison(pairs, layers, _comparison_notes(first, second), transferred_sparsity)


def _transferred_sparsity(source: Run, target: Run) -> tuple[dict[str, float], float | None]:
    """Apply one run's thresholds to another's histograms. Return the sparsities and their mean."""
    thresholds = source.thresholds
    records = [r for r in target.records if r.seen.count and r.name in thresholds]
    by_layer = {record.name: record.seen.sparsity_at(thresholds[record.name]) for record in records}
    means = model_wide_sparsity(records, thresholds, source.settings)
    return by_layer, means.masked if means else None


def _comparison_notes(first: Run, second: Run) -> list[str]:
    notes = []
    if first.thresholds == second.thresholds:
        notes.append("Every threshold is the same in both.")
    for label, run, other in (("A", first, second), ("B", second, first)):
        if unshared := [printable(name) for name in run.thresholds if name not in other.thresholds]:
            notes.append(f"Only {label} has a threshold for {name_some(unshared)}.")
    if same_weights(first.settings.fingerprint, second.settings.fingerprint) is False:
        notes.append("The two were calibrated on different weights.")
    data_a, data_b = ({(e.data, e.tokens) for e in stored_evaluations(r)} for r in (first, second))
    if data_a and data_b and data_a.isdisjoint(data_b):
        notes.append("The two were scored on different text, so their scores cannot be compared.")
    return notes
