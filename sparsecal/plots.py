"""Plots the results of calibration. These functions need the `plots` extra.

Each function draws on `ax`, or on a new figure, and returns the axes. A layer's *kind* is its name
within its block, such as "mlp.down_proj".
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np
import pandas as pd

from sparsecal._errors import InputError
from sparsecal._report import series
from sparsecal._report.series import BLACK, BLUE, GREY, ORANGE, RED
from sparsecal._report.tables import layer_frame
from sparsecal._run.layers import Patterns
from sparsecal._run.plan import Plan
from sparsecal._run.result import Result, run_of
from sparsecal._run.summary import to_frame

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["compare", "distribution", "drift", "firing", "layer_map", "quality", "tradeoff"]

_CompareValue = Literal["threshold", "max"]
_DriftValue = Literal["threshold", "max", "sparsity", "zeros"]
_MapValue = Literal["threshold", "max", "sparsity", "zeros", "outliers"]
# These values are fractions, so they are always drawn on a linear scale from 0 to 1.
_FRACTION_LABELS = {"sparsity": "achieved sparsity", "zeros": "fraction of exact zeros"}
# By default, `quality` draws the first of these columns that a sweep has.
_METRIC_LABELS = {
    "perplexity": "perplexity",
    "kl": "KL to the dense model",
    "output_error": "output error",
    "top1_agreement": "top-1 agreement",
    "cosine": "cosine to the dense output",
    "metric": "metric",
}
# There is one colour for each band of firing rates, from "never" to "always".
_FIRING_COLOURS = (RED, ORANGE, "#F3DFB0", "#BFDFF2", series.SKY, BLUE)
# More labels than this would overlap along the x axis of a layer map.
_MAX_TICKS = 11


def __dir__() -> list[str]:
    return __all__


def _check_choice(argument: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{argument} must be one of {', '.join(choices)}, not {value!r}")


def _finish(ax: "Axes", title: str) -> "Axes":
    """Add a title, and a legend inside the axes."""
    ax.legend(fontsize="small", edgecolor="none")
    series.set_title(ax, title)
    return ax


def _set_log_x(ax: "Axes", values: np.ndarray) -> None:
    ax.set_xscale("log")
    series.set_plain_log_ticks(ax.xaxis, values)


def distribution(result: Result | Plan, layer: str, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the distribution of one layer's input magnitudes, with its threshold and its max.

    Args:
        result: A result, or a plan that was made from one.
        layer: The layer's name.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> sparsecal.plots.distribution(result, "lm_head").get_title()
        'lm_head'
    """
    run = run_of(result)
    run.require_counts("show a distribution")
    histogram, threshold = series.histogram_to_plot(run, layer), run.thresholds[layer]
    edges, heights = series.bars(histogram, threshold)
    masked = np.where(edges[:-1] < threshold, heights, 0)
    zeros, sparsity = histogram.sparsity_at(0), histogram.sparsity_at(threshold)

    ax, largest = series.prepare_axes(ax), histogram.max
    ax.stairs(masked, edges, fill=True, color=ORANGE, label=f"masked: {sparsity - zeros:.1%}")
    ax.stairs(heights - masked, edges, fill=True, color=BLUE, label=f"kept: {1 - sparsity:.1%}")
    # A log axis has no place for zeros, so they are only in the legend, unless they round to 0.0%.
    if zeros >= 0.0005:
        ax.plot([], [], " ", label=f"zero already: {zeros:.1%}")
    if threshold:
        ax.axvline(threshold, color=BLACK, linewidth=1.2, label=f"threshold {threshold:.3g}")
    ax.axvline(largest, color=RED, linewidth=1.2, linestyle="--", label=f"max {largest:.4g}")
    _set_log_x(ax, edges)
    ax.yaxis.set_major_formatter(lambda fraction, _: f"{100 * fraction:g}%")
    ax.set(xlabel="|input|", ylabel="fraction of the inputs")
    return _finish(ax, series.escape(layer))


def layer_map(
    result: Result | Plan, value: _MapValue = "threshold", *, ax: "Axes | None" = None
) -> "Axes":
    """Plot one value of every layer as a heat map, with a column per block and a row per kind.

    Args:
        result: A result, or a plan that was made from one.
        value: "threshold", "max", "sparsity", "zeros" for the fraction of inputs that are exactly
            zero, or "outliers" for the max divided by the threshold.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> sparsecal.plots.layer_map(result, "outliers").get_title()
        'Max over threshold'
    """
    run = run_of(result)
    _check_choice("value", value, get_args(_MapValue))
    if value in _FRACTION_LABELS:
        run.require_counts(f"show the {_FRACTION_LABELS[value]}")
    cells, rows, columns, x_label = series.layer_grid(layer_frame(run), value)
    heading = ({"outliers": "max over threshold"} | _FRACTION_LABELS).get(value, value)
    if np.isnan(cells).all():
        raise InputError(f"no layer has a {heading} to plot")

    ax = series.prepare_axes(ax)
    is_log = value not in _FRACTION_LABELS and series.suits_log_scale(cells)
    # Without a fixed scale, a uniform run's differences in the fourth digit would look meaningful.
    limits = (0, 1) if value in _FRACTION_LABELS else None
    norm = "log" if is_log else "linear"
    image = ax.imshow(cells, "viridis", norm, clim=limits, aspect="auto", interpolation="none")
    bar = ax.figure.colorbar(image, ax=ax, pad=0.02)
    if is_log:
        series.set_plain_log_ticks(bar.ax.yaxis, cells)
    # A small grid has room to write the numbers into its cells.
    if len(columns) <= 4 and len(rows) <= 12:
        for (row, column), number in np.ma.ndenumerate(np.ma.masked_invalid(cells)):
            ink = "white" if np.less(image.norm(number), 0.6) else BLACK
            ax.text(column, row, f"{number:.4g}", color=ink, ha="center", va="center")
    # Labels that are names, and not short numbers, fit only when they are upright.
    rotation = 90 if max(map(len, columns)) > 4 else 0
    ticks = np.arange(0, len(columns), math.ceil(len(columns) / _MAX_TICKS))
    ax.set_xticks(ticks, [series.escape(columns[index]) for index in ticks], rotation=rotation)
    ax.set_yticks(range(len(rows)), [series.escape(row, 30) for row in rows])
    ax.tick_params(length=0, labelsize="small" if len(rows) <= 16 else "x-small")
    ax.spines[:].set_visible(False)
    ax.set_xlabel(x_label)
    series.set_title(ax, heading.capitalize())
    return ax


def tradeoff(
    result: Result | Plan, layer: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot the sparsity, and the fraction of the energy (sum of squares) removed, by threshold.

    Args:
        result: A result, or a plan that was made from one.
        layer: A layer's name. With None, every threshold is scaled by the same factor.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> sparsecal.plots.tradeoff(result).get_xlabel()
        'factor on every threshold'
    """
    run = run_of(result)
    run.require_counts("show other thresholds")
    thresholds = run.thresholds
    if layer is None:
        histograms = {record.layer: record.seen for record in run.records if record.observed}
        masked = run.settings.masked_or_all(histograms)
        if not any(thresholds[m.name] for m in masked):
            raise InputError("no threshold is above zero, so none can be scaled: name a layer")
        current, x = 1.0, 2 ** np.linspace(-4, 4, 81)
        by_layer = [series.removed_fractions(histograms[m], x * thresholds[m.name]) for m in masked]
        curves = np.average(by_layer, axis=0, weights=[m.weights for m in masked])
    else:
        histogram, current = series.histogram_to_plot(run, layer), thresholds[layer]
        x = np.geomspace(*series.magnitude_range(histogram, current), 200)
        x = np.union1d(x, [current] if current else [])
        curves = series.removed_fractions(histogram, x)

    ax, is_current = series.prepare_axes(ax), x == current
    styles = (("sparsity", BLUE, "-"), ("energy removed", RED, "--"))
    for curve, (name, colour, dashes) in zip(curves, styles, strict=True):
        label = f"{name}: {curve[is_current][0]:.1%}" if current else name
        ax.plot(x, curve, dashes, color=colour, marker="o", markevery=is_current, label=label)
    if current:
        ax.axvline(current, color=GREY, linewidth=0.8, label="this run")
    _set_log_x(ax, x)
    ax.yaxis.set_major_formatter("{x:.0%}")
    ax.set(xlabel="threshold" if layer is not None else "factor on every threshold", ylim=(0, 1.02))
    ax.grid(axis="y", alpha=0.25)
    return _finish(ax, "What the masks remove" if layer is None else series.escape(layer))


def drift(
    result: Result | Plan,
    value: _DriftValue = "threshold",
    *,
    layers: Patterns = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot how a value moved during calibration.

    A line shows the run's value at each step. Marks show the value on only the inputs since the
    previous update, so marks that leave the line are a sign of drift.

    Args:
        result: A result, or a plan that was made from one.
        value: "threshold", "max", "sparsity", or "zeros" for the fraction of inputs that are
            exactly zero.
        layers: Globs that select the layers. More than seven are drawn as a median for each kind.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> streamed = sparsecal.calibrate(model, batches, output="run")
        >>> sparsecal.plots.drift(streamed, layers="*down_proj").get_ylabel()
        'threshold'
    """
    run = run_of(result)
    _check_choice("value", value, get_args(_DriftValue))
    frame, history = series.select_layers(layer_frame(run), layers), run.history.to_frame()
    # The histories of earlier releases have only the threshold and the max.
    history = history.dropna(subset=value)
    frame = frame[frame.index.isin(history["name"].unique())]
    if frame.empty:
        raise InputError(
            f"there is no history of the {value} to plot: only a run at its own target has one, "
            "not a merged or imported one"
        )
    # A slow step may have several updates.
    updates = history.groupby(["step", "name"])
    running = updates[value].last().unstack().ffill()
    interval = updates[f"interval_{value}"].agg("max" if value == "max" else "last").unstack()
    groups = series.group_layers(frame)

    ax, handles, drawn = series.prepare_axes(ax), [], []
    for names, style in zip(groups.values(), series.styles(), strict=False):
        line, marks = running[names].median(axis=1), interval[names].median(axis=1)
        drawn += [line, marks]
        (line_handle,) = ax.plot(line, color=style["color"])
        (marks_handle,) = ax.plot(marks, linestyle="", markersize=3.5, alpha=0.6, **style)
        handles.append((line_handle, marks_handle))
    if value in _FRACTION_LABELS:
        ax.set_ylim(-0.02, 1.02)
    else:
        series.fit_y_scale(ax, drawn)
        # A linear axis starts at zero, or else noise would look like drift.
        if ax.get_yscale() == "linear":
            ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    recent, heading = run.settings.recent, _FRACTION_LABELS.get(value, value)
    covered = f"last {recent:,} calls" if recent else "all so far"
    ax.set_xlabel(f"step (line: {covered}; marks: since the last update)")
    ax.set_ylabel(heading if len(groups) == len(frame) else f"median {heading}")
    series.add_group_legend(ax, handles, groups)
    series.set_title(ax, f"Drift of the {heading}")
    return ax


def quality(
    sweep: Result | Plan | pd.DataFrame, metric: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot quality against achieved sparsity, with a line for each way of allocating.

    Args:
        sweep: The frame that `sparsecal.sweep` returns, or a result whose folder stores a sweep.
        metric: One of its columns. By default the perplexity, or else the KL or output error.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> frame = sparsecal.sweep(model, result, batches, [0.3, 0.5])
        >>> sparsecal.plots.quality(frame, "kl").get_ylabel()
        'KL to the dense model'
    """
    frame = sweep if isinstance(sweep, pd.DataFrame) else Result(run_of(sweep)).sweep_frame()
    if frame is None:
        raise InputError("this run holds no sweep: run `sparsecal sweep` on its folder")
    user_metrics = (str(column) for column in frame if str(column).startswith("metric_"))
    available = (*(column for column in _METRIC_LABELS if column in frame), *user_metrics)
    if not available or not {"sparsity", "allocate"} <= set(frame):
        raise InputError("this frame holds no scores from sparsecal.sweep")
    metric = metric or available[0]
    _check_choice("metric", metric, available)
    finite = frame[np.isfinite(frame[metric].astype(float))].sort_values("sparsity")
    # This list holds the dense model's score, if the metric has one.
    dense = list(frame.get(f"dense_{metric}", pd.Series()).dropna()[:1])

    ax, styles = series.prepare_axes(ax), series.styles()
    for allocate, style in zip(("sensitivity", "uniform"), styles, strict=False):
        rows = finite[finite["allocate"] == allocate]
        if len(rows):
            label = "allocated by sensitivity" if allocate == "sensitivity" else allocate
            ax.plot(rows["sparsity"], rows[metric], markersize=5, label=label, **style)
    for score in dense:
        ax.axhline(score, color=GREY, linewidth=1, linestyle="--", label=f"dense: {score:.4g}")
    if broken := len(frame) - len(finite):
        ax.plot([], [], " ", label=f"not finite: {broken} of {len(frame)}")
    series.fit_y_scale(ax, [*finite[metric], *dense])
    ax.set(xlabel="achieved sparsity", ylabel=_METRIC_LABELS.get(metric) or series.escape(metric))
    return _finish(ax, "Quality against sparsity")


def compare(
    first: Result | Plan,
    second: Result | Plan,
    value: _CompareValue = "threshold",
    *,
    labels: tuple[str, str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot each layer's value in the second run divided by that in the first, in model order.

    Args:
        first, second: Results, or plans that were made from them.
        value: "threshold" or "max".
        labels: Names for the two runs. By default, the names of their data.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> sparsecal.plots.compare(result, result.with_sparsity(0.7)).get_title()
        'second / first'
    """
    _check_choice("value", value, get_args(_CompareValue))
    runs = run_of(first), run_of(second)
    frame = layer_frame(runs[0]).assign(position=lambda frame: range(len(frame)))
    first_values, second_values = frame[value], to_frame(runs[1])[value]
    total = len(first_values.index.union(second_values.index))
    second_values = second_values.reindex(frame.index)
    # Two values of zero are equal, so their ratio is 1.
    frame["ratio"] = (second_values / first_values).mask(second_values == first_values, 1)
    frame = frame[frame["ratio"].between(0, np.inf, inclusive="neither")]
    if frame.empty:
        raise InputError(f"the two runs share no layer whose {value} can be compared")
    if labels is None:
        labels = runs[0].settings.data, runs[1].settings.data
        labels = labels if all(labels) and labels[0] != labels[1] else ("first", "second")
    groups = series.group_layers(frame)

    ax, handles = series.prepare_axes(ax), []
    ax.axhline(1, color=GREY, linewidth=0.8)
    for names, style in zip(groups.values(), series.styles(), strict=False):
        x, y = frame["position"][names], frame["ratio"][names]
        handles += ax.plot(x, y, linestyle="", markersize=4, alpha=0.8, **style)
    series.fit_y_scale(ax, [*frame["ratio"], 1])
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    left_out = f" ({total - len(frame)} have no ratio)" if total > len(frame) else ""
    farthest = str(np.log(frame["ratio"]).abs().idxmax())
    note = f"farthest from 1: {series.escape(farthest, 36)}, {frame['ratio'][farthest]:.3g}"
    ax.set(xlabel=f"layer, in model order{left_out}\n{note}", ylabel=f"ratio of the {value}")
    series.add_group_legend(ax, handles, groups)
    series.set_title(ax, f"{series.escape(labels[1], 24)} / {series.escape(labels[0], 24)}")
    return ax


def firing(
    rates: Mapping[str, Any], layers: Patterns = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot the fraction of input channels that the masks keep always, never, or in between.

    Args:
        rates: What `sparsecal.firing_rates` returns.
        layers: Globs that select the layers. More than 24 are pooled by kind.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Example:
        >>> rates = sparsecal.firing_rates(model, result, batches)
        >>> sparsecal.plots.firing(rates, "*mlp*").get_xlabel()
        'fraction of the input channels'
    """
    fractions = series.firing_fractions(rates, layers)
    ax, left, rows = series.prepare_axes(ax), np.zeros(len(fractions)), np.arange(len(fractions))
    for band, colour in zip(fractions, _FIRING_COLOURS, strict=True):
        ax.barh(rows, fractions[band], left=left, color=colour, label=band)
        left += fractions[band].to_numpy()
    # The two bands of most interest are often too thin to see, so they are written out too.
    extremes = (f"{row.iloc[0]:.1%} | {row.iloc[-1]:.1%}" for _, row in fractions.iterrows())
    numbers = ax.secondary_yaxis("right")
    numbers.set_yticks(rows, list(extremes))
    numbers.set_ylabel("never | always", fontsize="small")
    ax.set_yticks(rows, [series.escape(label, 34) for label in fractions.index])
    for side in (ax, numbers):
        side.tick_params(axis="y", length=0, labelsize="small" if len(rows) <= 16 else "x-small")
    ax.xaxis.set_major_formatter("{x:.0%}")
    ax.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xlabel="fraction of the input channels")
    ax.legend(
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=3,
        frameon=False,
        fontsize="small",
        title="Tokens that keep a channel",
        title_fontproperties={"weight": "bold"},
    )
    return ax
