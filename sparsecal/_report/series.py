"""The numbers and the axes behind the plots."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from sparsecal._errors import InputError
from sparsecal._report.tables import MOST_KINDS, kind_label, places, shortened
from sparsecal._run.histogram import Histogram
from sparsecal._run.layers import Patterns, as_patterns
from sparsecal._run.record import Record
from sparsecal._run.run import Run
from sparsecal._utils import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_BARS = 60
_MOST_BLOCKS = 150  # any more, and a cell is too thin to see
_HIDDEN_TAIL = 0.002  # of the smallest inputs, which would stretch a log axis by decades
_NARROWEST_BAR = 0.25  # octaves: any narrower, and bf16's steps would show as ripples
_FIRING_BANDS = ("never", "under 10%", "10 to 50%", "50 to 90%", "over 90%", "always")
_FIRING_EDGES = (np.finfo(float).tiny, 0.1, 0.5, 0.9, 1)


class Grid(NamedTuple):
    cells: np.ndarray  # [rows, columns]; NaN where there is no value
    rows: list[str]
    columns: list[str]
    across: str  # what the columns are


def counted_record(run: Run, name: str) -> Record:
    if not (record := run.counted_record(name)).seen.max:
        raise InputError(f"{name} has nothing to plot: every input was zero")
    return record


def selected(frame: pd.DataFrame, patterns: Patterns) -> pd.DataFrame:
    """The layers that match a glob or are named outright; all, if there is no glob."""
    globs = as_patterns(patterns)
    if not globs:
        return frame
    matches = [name in globs or any(fnmatchcase(name, g) for g in globs) for name in frame.index]
    if not any(matches):
        raise InputError(f"no layer matches {', '.join(globs)}")
    return frame[matches]


def magnitude_range(seen: Histogram, threshold: float) -> tuple[float, float]:
    """Where a log axis starts and ends, to show the threshold and nearly all that is not zero."""
    edges, counts = seen.edges[seen.keys > 0], seen.counts[seen.keys > 0]
    low = (
        edges[np.cumsum(counts).searchsorted(_HIDDEN_TAIL * counts.sum())]
        if len(edges)
        else seen.max
    )
    return min(float(low), threshold or np.inf) / 2, seen.max


def bars(seen: Histogram, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Edges, even on a log axis and with the threshold among them, and each bar's share."""
    low, high = magnitude_range(seen, threshold)
    anchor, width = threshold or high, max(np.log2(high / low) / _BARS, _NARROWEST_BAR)
    first, last = np.floor(np.log2(np.array([low, high]) / anchor) / width)
    edges = anchor * 2 ** (width * np.arange(first, last + 2))
    counts, _ = np.histogram(seen.edges.astype(float), edges, weights=seen.counts)
    return edges, counts / seen.count


def removed(seen: Histogram, thresholds: np.ndarray) -> np.ndarray:
    """[2, thresholds]: the share of the inputs that is zero after each, and of the energy."""
    edges = seen.edges.astype(float)
    below = np.maximum(edges.searchsorted(thresholds), edges[0] == 0)
    amounts = np.cumsum([np.append(0, seen.counts), np.append(0, seen.counts * edges**2)], axis=1)
    totals = amounts[:, -1:]
    return amounts[:, below] / np.where(totals > 0, totals, 1)


def _block_labels(blocks: Sequence[str]) -> list[str]:
    """Bare numbers, unless there are several stacks, such as an encoder and a decoder."""
    stems = {block.rstrip("0123456789") for block in blocks if block}
    if len(stems) == 1:
        stem = stems.pop()
        return [block.removeprefix(stem) for block in blocks]
    return [shortened(block, 22) for block in blocks]


def grid(frame: pd.DataFrame, value: str) -> Grid:
    """A `layer_frame` as kinds by blocks or, if its names have no pattern, wrapped like text."""
    if "block" not in frame or frame["block"].nunique() > _MOST_BLOCKS:
        width = -(-len(frame) // (MOST_KINDS // 2))
        cells = np.append(frame[value], [np.nan] * (-len(frame) % width)).reshape(-1, width)
        offsets = [f"+{offset}" for offset in range(width)]
        return Grid(cells, list(frame.index[::width]), offsets, "layers after the one named")
    pooling = "max" if value in ("max", "outliers") else "median"  # one expert can overflow
    blocks = sorted(frame["block"].unique(), key=lambda block: not block)
    rows, labels = [], []
    for kind, layers in frame.groupby("kind", sort=False):
        rows.append(layers.groupby("block")[value].agg(pooling).reindex(blocks))
        labels.append(kind_label(str(kind), layers))
    pooled = frame.duplicated(["block", "kind"]).any()
    across = f"block (* is the {pooling} over its experts)" if pooled else "block" * any(blocks)
    return Grid(np.array(rows, float), labels, _block_labels(blocks), across)


def groups(frame: pd.DataFrame, most: int) -> dict[tuple[str, ...], list[str]]:
    """{label's lines: layer names}: each layer alone, else by kind, else by role, as fits."""
    if len(frame) <= most:
        return {(name,): [name] for name in frame.index}
    alike = defaultdict(list)  # q, k and v read one input, so their marks would hide each other
    for kind, layers in frame.groupby("kind", sort=False):
        alike[tuple(layers["max"].fillna(layers["threshold"]))].append(str(kind))
    if len(alike) > most:
        return {(f"{role} layers",): list(each.index) for role, each in frame.groupby("role")}
    return {tuple(kinds): list(frame.index[frame["kind"].isin(kinds)]) for kinds in alike.values()}


def firing_fractions(rates: Mapping[str, Any], patterns: Patterns) -> pd.DataFrame:
    """For each layer, or each kind if there are many, the share of its channels in each band."""
    if not isinstance(rates, Mapping) or not rates:
        raise InputError("expected the {name: rates} that sparsecal.firing_rates returns")
    bands = {name: np.digitize(np.ravel(each), _FIRING_EDGES) for name, each in rates.items()}
    counts = [np.bincount(each, minlength=len(_FIRING_BANDS)) for each in bands.values()]
    frame = selected(pd.DataFrame(counts, list(bands), list(_FIRING_BANDS)), patterns)
    if len(frame) > MOST_KINDS:
        grid = places(frame.index)
        kinds = [grid[name].kind if grid else "all layers" for name in frame.index]
        frame = frame.groupby(np.array(kinds), sort=False).sum()
    return frame.div(frame.sum(axis=1), axis=0)


# Okabe and Ito's colours, which colour-blind readers can tell apart, less the faint yellow.
COLOURS = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000"
BLUE, ORANGE, _, RED, _, SKY, BLACK = COLOURS
GREY = "#666666"
MOST_SERIES = len(COLOURS)
SIZE = (6.0, 3.8)  # inches


def prepared(ax: "Axes | None") -> "Axes":
    if ax is None:
        _, ax = require("matplotlib.pyplot", "plots").subplots(figsize=SIZE, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def styles() -> Iterator[dict[str, Any]]:
    """A series differs from the others in shape as well as in colour."""
    return cycle({"color": c, "marker": m} for c, m in zip(COLOURS, "os^Dv<>", strict=True))


def text(label: str, width: int = 60) -> str:
    """A user's text, which matplotlib would otherwise read as TeX between dollar signs."""
    return shortened(label, width).replace("$", r"\$")


def title(ax: "Axes", heading: str) -> None:
    ax.set_title(heading, fontsize="medium", fontweight="bold")


def legend(ax: "Axes", handles: Sequence[Any], groups: Sequence[tuple[str, ...]]) -> None:
    """Beside the data, where it covers none. The space keeps a label such as _fc from hiding."""
    lines = (
        each if len(each) <= 3 else (*each[:2], f"and {len(each) - 2} more") for each in groups
    )
    labels = ["\n".join(f" {text(line, 26)}" for line in each) for each in lines]
    ax.legend(
        handles,
        labels,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize="small",
        handlelength=1.2,
        handletextpad=0.2,
        borderaxespad=0,
    )


def suits_log(values: ArrayLike) -> bool:
    finite = np.asarray(values, float)
    finite = finite[np.isfinite(finite)]
    return bool(len(finite) and 0 < 5 * finite.min() < finite.max())


def plain_log_ticks(axis: "Axis", values: ArrayLike) -> None:
    """0.02 and 0.05 rather than powers of ten, of which a short axis shows one or none."""
    from matplotlib.ticker import LogLocator, NullFormatter

    decades = np.log10(np.nanmax(values) / np.nanmin(values))
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2.5 else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def fit_y_scale(ax: "Axes", values: ArrayLike) -> None:
    if suits_log(values):
        ax.set_yscale("log")
        plain_log_ticks(ax.yaxis, values)
    ax.grid(axis="y", alpha=0.25)
