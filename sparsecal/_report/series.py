"""Computes the numbers that the plots draw, and gives all their axes the same style."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sparsecal._errors import InputError
from sparsecal._report.tables import MAX_KINDS, grid_cells, kind_label, shortened
from sparsecal._run.histogram import Histogram
from sparsecal._run.layers import Patterns, as_patterns
from sparsecal._run.run import Run
from sparsecal._utils import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

# A distribution is drawn with about this many bars.
_BARS = 60
# A bar is at least this many octaves wide. In narrower bars, bf16's spacing would show as ripples.
_MIN_BAR_OCTAVES = 0.25
# This fraction of the smallest inputs is not drawn, since it would stretch a log axis by decades.
_HIDDEN_TAIL = 0.002
# With more blocks than this, the cells of a layer map would be too thin to see.
_MAX_BLOCKS = 150
# A channel's firing rate falls in one of these bands. The edges lie between the bands.
_FIRING_BANDS = ("never", "under 10%", "10 to 50%", "50 to 90%", "over 90%", "always")
_FIRING_EDGES = (np.finfo(float).tiny, 0.1, 0.5, 0.9, 1)

# These are Okabe and Ito's colours, which colour-blind readers can tell apart. Their yellow is left
# out, because it is too faint.
_COLOURS = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000"
BLUE, ORANGE, _, RED, _, SKY, BLACK = _COLOURS
GREY = "#666666"
# A figure's width and height are in inches.
FIGURE_SIZE = (6.0, 3.8)
# These options put a legend beside the axes, where it covers no data.
LEGEND_BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
LEGEND_BESIDE |= {"frameon": False, "fontsize": "small"}


class Grid(NamedTuple):
    """The content of a layer map.

    Attributes:
        cells: [rows, columns], with NaN where there is no value.
        rows, columns: The tick labels.
        x_label: What the columns stand for.
    """

    cells: np.ndarray
    rows: list[str]
    columns: list[str]
    x_label: str


def histogram_to_plot(run: Run, name: str) -> Histogram:
    """Return a layer's histogram, or raise an `InputError` if it has nothing for a log axis."""
    histogram = run.counted_record(name).seen
    if not histogram.max:
        raise InputError(f"{name} has nothing to plot: every input was zero")
    return histogram


def select_layers(frame: pd.DataFrame, patterns: Patterns) -> pd.DataFrame:
    """Return the rows whose name matches a glob or equals one. Without globs, return all rows."""
    globs = as_patterns(patterns)
    if not globs:
        return frame
    matches = [name in globs or any(fnmatchcase(name, g) for g in globs) for name in frame.index]
    if not any(matches):
        raise InputError(f"no layer matches {', '.join(globs)}")
    return frame[matches]


def magnitude_range(histogram: Histogram, threshold: float) -> tuple[float, float]:
    """Return the limits of a log axis that shows the threshold and nearly all nonzero inputs."""
    is_nonzero, low = histogram.keys > 0, histogram.max
    edges, counts = histogram.edges[is_nonzero], histogram.counts[is_nonzero]
    if len(edges):
        low = float(edges[np.cumsum(counts).searchsorted(_HIDDEN_TAIL * counts.sum())])
    return min(low, threshold or np.inf) / 2, histogram.max


def bars(histogram: Histogram, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Regroup a histogram into bars of equal width on a log axis.

    Args:
        histogram: One layer's histogram.
        threshold: The layer's threshold. It becomes an edge, so that no bar is partly masked.

    Returns:
        The edges [bars + 1], and the fraction of the inputs in each bar [bars].
    """
    low, high = magnitude_range(histogram, threshold)
    anchor, octaves = threshold or high, max(np.log2(high / low) / _BARS, _MIN_BAR_OCTAVES)
    first, last = np.floor(np.log2(np.array([low, high]) / anchor) / octaves)
    edges = anchor * 2 ** (octaves * np.arange(first, last + 2))
    counts, _ = np.histogram(histogram.edges.astype(float), edges, weights=histogram.counts)
    return edges, counts / histogram.count


def removed_fractions(histogram: Histogram, thresholds: np.ndarray) -> np.ndarray:
    """Compute what each of some thresholds would remove from a layer's inputs.

    Args:
        histogram: The layer's histogram.
        thresholds: The thresholds to try, [n].

    Returns:
        [2, n]. The first row is the sparsity, and the second is the fraction of the energy (the sum
        of squares) that is removed.
    """
    edges, counts = histogram.edges.astype(float), histogram.counts
    # The bin of the zeros counts as removed even by a threshold of 0.
    removed_bins = np.maximum(edges.searchsorted(thresholds), 1 if edges[0] == 0 else 0)
    cumulative = np.cumsum([np.append(0, counts), np.append(0, counts * edges**2)], axis=1)
    totals = cumulative[:, -1:]
    return cumulative[:, removed_bins] / np.where(totals > 0, totals, 1)


def _block_labels(blocks: Sequence[str]) -> list[str]:
    """Label blocks by their numbers alone, unless there are several stacks, as in T5."""
    stems = {block.rstrip("0123456789") for block in blocks if block}
    if len(stems) == 1:
        stem = stems.pop()
        return [block.removeprefix(stem) for block in blocks]
    return [shortened(block, 22) for block in blocks]


def layer_grid(frame: pd.DataFrame, value: str) -> Grid:
    """Arrange one value of every layer in a grid.

    Args:
        frame: What `layer_frame` returned.
        value: The column to show.

    Returns:
        A row for each kind and a column for each block. If the names have no pattern or there are
        too many blocks, the layers are in model order instead, wrapped into rows like a text.
    """
    if "block" not in frame or frame["block"].nunique() > _MAX_BLOCKS:
        width = math.ceil(len(frame) / (MAX_KINDS // 2))
        cells = np.append(frame[value], [np.nan] * (-len(frame) % width)).reshape(-1, width)
        offsets = [f"+{offset}" for offset in range(width)]
        return Grid(cells, list(frame.index[::width]), offsets, "layers after the one named")
    # The experts of a block have one cell. For the max, the worst expert counts, since a single one
    # is enough to overflow.
    pooling = "max" if value in ("max", "outliers") else "median"
    # The layers outside every block go in the last column.
    blocks = sorted(frame["block"].unique(), key=lambda block: not block)
    rows, labels = [], []
    for kind, layers in frame.groupby("kind", sort=False):
        rows.append(layers.groupby("block")[value].agg(pooling).reindex(blocks))
        labels.append(kind_label(str(kind), layers))
    x_label = "block" if any(blocks) else ""
    if frame.duplicated(["block", "kind"]).any():
        x_label = f"block (* is the {pooling} over its experts)"
    return Grid(np.array(rows, float), labels, _block_labels(blocks), x_label)


def group_layers(frame: pd.DataFrame) -> dict[tuple[str, ...], list[str]]:
    """Group layers into no more series than there are colours.

    Args:
        frame: The layers to draw, as `layer_frame` returns them.

    Returns:
        {lines of the legend's label: layer names}. Each layer is a series of its own if there are
        few layers. Otherwise they are grouped by kind or, if there are many kinds too, by role.
    """
    if len(frame) <= len(_COLOURS):
        return {(name,): [name] for name in frame.index}
    # Kinds with equal values form one series. The q, k and v projections read the same input, so
    # their marks would hide each other.
    alike = defaultdict(list)
    for kind, layers in frame.groupby("kind", sort=False):
        alike[tuple(layers["max"].fillna(layers["threshold"]))].append(str(kind))
    if len(alike) > len(_COLOURS):
        return {(f"{role} layers",): list(layers.index) for role, layers in frame.groupby("role")}
    return {tuple(kinds): list(frame.index[frame["kind"].isin(kinds)]) for kinds in alike.values()}


def firing_fractions(rates: Mapping[str, Any], patterns: Patterns) -> pd.DataFrame:
    """Sort the layers' input channels into bands by their firing rates.

    Args:
        rates: {layer name: rates [in_features]}, as `firing_rates` returns them.
        patterns: Globs that select the layers, or None for all.

    Returns:
        A row for each layer, or for each kind if there are many layers. A column holds the fraction
        of the row's channels that fall in one band.
    """
    if not isinstance(rates, Mapping) or not rates:
        raise InputError("rates must be the {name: rates} that sparsecal.firing_rates returns")
    bands = (np.digitize(np.ravel(layer_rates), _FIRING_EDGES) for layer_rates in rates.values())
    counts = [np.bincount(layer_bands, minlength=len(_FIRING_BANDS)) for layer_bands in bands]
    frame = select_layers(pd.DataFrame(counts, list(rates), list(_FIRING_BANDS)), patterns)
    if len(frame) > MAX_KINDS:
        grid = grid_cells(frame.index)
        kinds = [grid[name].kind if grid else "all layers" for name in frame.index]
        frame = frame.groupby(np.array(kinds), sort=False).sum()
    return frame.div(frame.sum(axis=1), axis=0)


def prepare_axes(ax: "Axes | None") -> "Axes":
    """Return the user's axes, or those of a new figure, without the top and right border."""
    if ax is None:
        pyplot = require("matplotlib.pyplot", "plots")
        _, ax = pyplot.subplots(figsize=FIGURE_SIZE, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def styles() -> Iterator[dict[str, Any]]:
    """Return an endless cycle of styles for series. They differ in marker as well as in colour."""
    return cycle({"color": c, "marker": m} for c, m in zip(_COLOURS, "os^Dv<>", strict=True))


def escape(label: str, width: int = 60) -> str:
    """Shorten a user's text, and escape its dollar signs, between which matplotlib reads TeX."""
    return shortened(label, width).replace("$", r"\$")


def set_title(ax: "Axes", title: str) -> None:
    ax.set_title(title, fontsize="medium", fontweight="bold")


def add_group_legend(ax: "Axes", handles: Sequence[Any], groups: Iterable[tuple[str, ...]]) -> None:
    """Add a legend beside the axes, with one handle for each label that `group_layers` returned."""
    labels = []
    for lines in groups:
        lines = lines if len(lines) <= 3 else (*lines[:2], f"and {len(lines) - 2} more")
        # Without the leading space, matplotlib would hide a label that starts with an underscore.
        labels.append("\n".join(f" {escape(line, 26)}" for line in lines))
    spacing: dict[str, Any] = {"handlelength": 1.2, "handletextpad": 0.2, "borderaxespad": 0}
    ax.legend(handles, labels, **LEGEND_BESIDE | spacing)


def suits_log_scale(values: ArrayLike) -> bool:
    """Say whether the finite values are all positive and span more than a factor of 5."""
    finite = np.asarray(values, float)
    finite = finite[np.isfinite(finite)]
    return bool(len(finite) and 0 < 5 * finite.min() < finite.max())


def set_plain_log_ticks(axis: "Axis", values: ArrayLike) -> None:
    """Label a log axis with numbers like 0.02 and 0.05, as a short one has few powers of ten."""
    from matplotlib.ticker import LogLocator, NullFormatter

    decades = np.log10(np.nanmax(values) / np.nanmin(values))
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def fit_y_scale(ax: "Axes", values: ArrayLike) -> None:
    """Make the y axis logarithmic if that suits the drawn values, and add grid lines."""
    if suits_log_scale(values):
        ax.set_yscale("log")
        set_plain_log_ticks(ax.yaxis, values)
    ax.grid(axis="y", alpha=0.25)
