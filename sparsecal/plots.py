"""Plots of a run. Each draws on `ax`, or on a new figure, and returns the axes.

They need the `plots` extra.
"""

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

_Compared = Literal["threshold", "max"]
_Tracked = Literal["threshold", "max", "sparsity", "zeros"]
_Mapped = Literal["threshold", "max", "sparsity", "zeros", "outliers"]
_FRACTIONS = {"sparsity": "achieved sparsity", "zeros": "fraction of exact zeros"}
_METRICS = {
    "perplexity": "perplexity",
    "kl": "KL to the dense model",
    "output_error": "output error",
    "top1_agreement": "top-1 agreement",
    "cosine": "cosine to the dense output",
    "metric": "metric",
}
_FIRING_COLOURS = (RED, ORANGE, "#F3DFB0", "#BFDFF2", series.SKY, BLUE)
_MOST_TICKS = 11


def __dir__() -> list[str]:
    return __all__


def _check_choice(value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"choose one of {', '.join(choices)}, not {value!r}")


def _log_x(ax: "Axes", values: np.ndarray) -> None:
    ax.set_xscale("log")
    series.plain_log_ticks(ax.xaxis, values)


def distribution(result: Result | Plan, layer: str, *, ax: "Axes | None" = None) -> "Axes":
    """One layer's input magnitudes, with its threshold and max.

    Args:
        result: A result, or a plan that was made from one.
        layer: The layer's name.
        ax: The axes to draw on. By default, those of a new figure.

    Example:
        >>> sparsecal.plots.distribution(result, "lm_head").get_title()
        'lm_head'
    """
    run = run_of(result)
    run.require_counts("show a distribution")
    seen, threshold = series.counted_record(run, layer).seen, run.thresholds[layer]
    edges, shares = series.bars(seen, threshold)
    masked, zeros = edges[:-1] < threshold, seen.sparsity_at(0)
    sparsity = seen.sparsity_at(threshold)

    ax = series.prepared(ax)
    ax.stairs(
        shares * masked, edges, fill=True, color=ORANGE, label=f"masked: {sparsity - zeros:.1%}"
    )
    ax.stairs(shares * ~masked, edges, fill=True, color=BLUE, label=f"kept: {1 - sparsity:.1%}")
    if zeros >= 0.0005:
        ax.plot([], [], " ", label=f"zero already: {zeros:.1%}")
    if threshold:
        ax.axvline(threshold, color=BLACK, linewidth=1.2, label=f"threshold {threshold:.3g}")
    ax.axvline(seen.max, color=RED, linewidth=1.2, linestyle="--", label=f"max {seen.max:.4g}")
    _log_x(ax, edges)
    ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    ax.set(xlabel="|input|", ylabel="share of the inputs")
    ax.legend(fontsize="small", edgecolor="none")
    series.title(ax, series.text(layer))
    return ax


def layer_map(
    result: Result | Plan, value: _Mapped = "threshold", *, ax: "Axes | None" = None
) -> "Axes":
    """Every layer as a cell, by block and projection.

    Args:
        result: A result, or a plan that was made from one.
        value: "threshold", "max", "sparsity", "zeros" for the fraction of inputs that are exactly
            zero, or "outliers" for the max over the threshold.
        ax: The axes to draw on. By default, those of a new figure.

    Example:
        >>> sparsecal.plots.layer_map(result, "outliers").get_title()
        'Max over threshold'
    """
    run = run_of(result)
    _check_choice(value, get_args(_Mapped))
    if value in _FRACTIONS:
        run.require_counts(f"show the {_FRACTIONS[value]}")
    cells, rows, columns, across = series.grid(layer_frame(run), value)
    heading = ({"outliers": "max over threshold"} | _FRACTIONS).get(value, value)
    if np.isnan(cells).all():
        raise InputError(f"no layer has a {heading} to plot")

    ax = series.prepared(ax)
    is_log = value not in _FRACTIONS and series.suits_log(cells)
    # A fixed scale, or a uniform run's differences in the fourth digit would look like structure.
    limits = (0, 1) if value in _FRACTIONS else None
    norm = "log" if is_log else "linear"
    image = ax.imshow(cells, "viridis", norm, clim=limits, aspect="auto", interpolation="none")
    bar = ax.figure.colorbar(image, ax=ax, pad=0.02)
    if is_log:
        series.plain_log_ticks(bar.ax.yaxis, cells)
    if len(columns) <= 4 and len(rows) <= 12:  # there is room for the numbers
        for (row, column), number in np.ma.ndenumerate(np.ma.masked_invalid(cells)):
            ink = "white" if np.less(image.norm(number), 0.6) else BLACK
            ax.text(column, row, f"{number:.4g}", color=ink, ha="center", va="center")
    are_names = max(map(len, columns)) > 4
    ticks = np.arange(0, len(columns), -(-len(columns) // _MOST_TICKS))
    ax.set_xticks(ticks, [series.text(columns[at]) for at in ticks], rotation=90 * are_names)
    ax.set_yticks(range(len(rows)), [series.text(row, 30) for row in rows])
    ax.tick_params(length=0, labelsize="small" if len(rows) <= 16 else "x-small")
    ax.spines[:].set_visible(False)
    ax.set_xlabel(across)
    series.title(ax, heading.capitalize())
    return ax


def tradeoff(
    result: Result | Plan, layer: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Sparsity against threshold, and the share of the energy (sum of squares) that is removed.

    Args:
        result: A result, or a plan that was made from one.
        layer: A layer's name. With None, every threshold is scaled by the same factor.
        ax: The axes to draw on. By default, those of a new figure.

    Example:
        >>> sparsecal.plots.tradeoff(result).get_xlabel()
        'factor on every threshold'
    """
    run = run_of(result)
    run.require_counts("show other thresholds")
    thresholds = run.thresholds
    if layer is None:
        counted = [record for record in run.records if record.observed]
        masked = [record for record in counted if run.settings.masks(record.layer)] or counted
        if not any(thresholds[record.layer.name] for record in masked):
            raise InputError("no threshold is above zero, so none can be scaled: name a layer")
        chosen, x = 1.0, 2 ** np.linspace(-4, 4, 81)
        curves = [series.removed(r.seen, x * thresholds[r.layer.name]) for r in masked]
        shares = np.average(curves, axis=0, weights=[record.layer.weights for record in masked])
    else:
        seen, chosen = series.counted_record(run, layer).seen, thresholds[layer]
        x = np.geomspace(*series.magnitude_range(seen, chosen), 200)
        x = np.union1d(x, [chosen] if chosen else [])
        shares = series.removed(seen, x)

    ax = series.prepared(ax)
    looks = (("sparsity", BLUE, "-"), ("energy removed", RED, "--"))
    for share, (label, colour, dashes) in zip(shares, looks, strict=True):
        here = f": {share[x == chosen][0]:.1%}" if chosen else ""
        ax.plot(
            x, share, dashes, color=colour, marker="o", markevery=x == chosen, label=label + here
        )
    if chosen:
        ax.axvline(chosen, color=GREY, linewidth=0.8, label="this run")
    _log_x(ax, x)
    ax.yaxis.set_major_formatter("{x:.0%}")
    ax.set(xlabel="threshold" if layer is not None else "factor on every threshold", ylim=(0, 1.02))
    ax.grid(axis="y", alpha=0.25)
    ax.legend(fontsize="small", edgecolor="none")
    series.title(ax, "What the masks remove" if layer is None else series.text(layer))
    return ax


def drift(
    result: Result | Plan,
    value: _Tracked = "threshold",
    *,
    layers: Patterns = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """How a value moved as calibration went on: so far as a line, and since each update as marks.

    Args:
        result: A result, or a plan that was made from one.
        value: "threshold", "max", "sparsity", or "zeros" for the fraction of inputs that are
            exactly zero.
        layers: Globs. More than seven layers are drawn as a median for each kind.
        ax: The axes to draw on. By default, those of a new figure.

    Example:
        >>> streamed = sparsecal.calibrate(model, batches, output="run")
        >>> sparsecal.plots.drift(streamed, layers="*down_proj").get_ylabel()
        'threshold'
    """
    run = run_of(result)
    _check_choice(value, get_args(_Tracked))
    frame, history = series.selected(layer_frame(run), layers), run.history.to_frame()
    history = history.dropna(subset=value)  # Earlier releases kept only the threshold and the max.
    frame = frame[frame.index.isin(history["name"].unique())]
    if frame.empty:
        raise InputError(
            f"there is no history of the {value} to plot: only a run at its own target has one, "
            "not a merged or imported one"
        )
    updates = history.groupby(["step", "name"])  # a slow step is updated more than once
    running = updates[value].last().unstack().ffill()
    interval = updates[f"interval_{value}"].agg("max" if value == "max" else "last").unstack()
    groups = series.groups(frame, series.MOST_SERIES)

    ax, handles, drawn = series.prepared(ax), [], []
    for names, style in zip(groups.values(), series.styles(), strict=False):
        line, marks = running[names].median(axis=1), interval[names].median(axis=1)
        drawn += [line, marks]
        handles.append(
            (
                *ax.plot(line, color=style["color"]),
                *ax.plot(marks, linestyle="", markersize=3.5, alpha=0.6, **style),
            )
        )
    if value in _FRACTIONS:
        ax.set_ylim(-0.02, 1.02)
    else:
        series.fit_y_scale(ax, drawn)
        if ax.get_yscale() == "linear":  # from zero, or noise would look like drift
            ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    recent, heading = run.settings.recent, _FRACTIONS.get(value, value)
    covered = f"last {recent:,} calls" if recent else "all so far"
    ax.set_xlabel(f"step (line: {covered}; marks: since the last update)")
    ax.set_ylabel(heading if len(groups) == len(frame) else f"median {heading}")
    series.legend(ax, handles, list(groups))
    series.title(ax, f"Drift of the {heading}")
    return ax


def quality(
    sweep: Result | Plan | pd.DataFrame, metric: str | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Quality against achieved sparsity, with a line for each allocation.

    Args:
        sweep: The frame of `sparsecal.sweep`, or a run that stores one.
        metric: One of its columns. By default the perplexity, or else the KL or output error.
        ax: The axes to draw on. By default, those of a new figure.

    Example:
        >>> frame = sparsecal.sweep(model, result, batches, [0.3, 0.5])
        >>> sparsecal.plots.quality(frame, "kl").get_ylabel()
        'KL to the dense model'
    """
    frame = sweep if isinstance(sweep, pd.DataFrame) else Result(run_of(sweep)).sweep_frame()
    if frame is None:
        raise InputError("this run holds no sweep: run `sparsecal sweep` on its folder")
    own = (str(column) for column in frame if str(column).startswith("metric_"))
    offered = (*(column for column in _METRICS if column in frame), *own)
    if not offered or not {"sparsity", "allocate"} <= set(frame):
        raise InputError("this frame holds no scores from sparsecal.sweep")
    metric = metric or offered[0]
    _check_choice(metric, offered)
    finite = frame[np.isfinite(frame[metric].astype(float))].sort_values("sparsity")
    dense = list(frame.get(f"dense_{metric}", pd.Series()).dropna()[:1])

    ax, styles = series.prepared(ax), series.styles()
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
    ax.set(xlabel="achieved sparsity", ylabel=_METRICS.get(metric) or series.text(metric))
    ax.legend(fontsize="small", edgecolor="none")
    series.title(ax, "Quality against sparsity")
    return ax


def compare(
    first: Result | Plan,
    second: Result | Plan,
    value: _Compared = "threshold",
    *,
    labels: tuple[str, str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each shared layer's value in the second run over that in the first, in model order.

    Args:
        first, second: Results, or plans that were made from them.
        value: "threshold" or "max".
        labels: Names for the two. By default, those of their data.
        ax: The axes to draw on. By default, those of a new figure.

    Example:
        >>> sparsecal.plots.compare(result, result.with_sparsity(0.7)).get_title()
        'second / first'
    """
    _check_choice(value, get_args(_Compared))
    runs = run_of(first), run_of(second)
    frame = layer_frame(runs[0]).assign(position=lambda frame: range(len(frame)))
    ours, theirs = frame[value], to_frame(runs[1])[value]
    frame["ratio"] = (
        (theirs / ours).reindex(frame.index).mask(theirs.reindex(frame.index) == ours, 1)
    )
    total = len(frame.index.union(theirs.index))
    frame = frame[frame["ratio"].between(0, np.inf, inclusive="neither")]
    if frame.empty:
        raise InputError(f"the two runs share no layer whose {value} can be compared")
    if labels is None:
        labels = runs[0].settings.data, runs[1].settings.data
        labels = labels if all(labels) and labels[0] != labels[1] else ("first", "second")
    groups = series.groups(frame, series.MOST_SERIES)

    ax, handles = series.prepared(ax), []
    ax.axhline(1, color=GREY, linewidth=0.8)
    for names, style in zip(groups.values(), series.styles(), strict=False):
        layers = frame.loc[names]
        handles += ax.plot(
            layers["position"], layers["ratio"], linestyle="", markersize=4, alpha=0.8, **style
        )
    series.fit_y_scale(ax, [*frame["ratio"], 1])
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    left_out = f" ({total - len(frame)} have no ratio)" if total > len(frame) else ""
    farthest = str(np.log(frame["ratio"]).abs().idxmax())
    most = f"farthest from 1: {series.text(farthest, 36)}, {frame['ratio'][farthest]:.3g}"
    ax.set(xlabel=f"layer, in model order{left_out}\n{most}", ylabel=f"ratio of the {value}")
    series.legend(ax, handles, list(groups))
    series.title(ax, f"{series.text(labels[1], 24)} / {series.text(labels[0], 24)}")
    return ax


def firing(
    rates: Mapping[str, Any], layers: Patterns = None, *, ax: "Axes | None" = None
) -> "Axes":
    """The share of input channels that are always kept, never kept, or in between.

    Args:
        rates: What `sparsecal.firing_rates` returns.
        layers: Globs. More than 24 layers are pooled by kind.
        ax: The axes to draw on. By default, those of a new figure.

    Example:
        >>> rates = sparsecal.firing_rates(model, result, batches)
        >>> sparsecal.plots.firing(rates, "*mlp*").get_xlabel()
        'share of the input channels'
    """
    shares = series.firing_fractions(rates, layers)
    ax, left, rows = series.prepared(ax), np.zeros(len(shares)), np.arange(len(shares))
    for band, colour in zip(shares, _FIRING_COLOURS, strict=True):
        ax.barh(rows, shares[band], left=left, color=colour, label=band)
        left += shares[band].to_numpy()
    # The two bands of most interest are often too thin to see, so they are written out too.
    extremes = (f"{row.iloc[0]:.1%} | {row.iloc[-1]:.1%}" for _, row in shares.iterrows())
    numbers = ax.secondary_yaxis("right")
    numbers.set_yticks(rows, list(extremes))
    numbers.set_ylabel("never | always", fontsize="small")
    ax.set_yticks(rows, [series.text(label, 34) for label in shares.index])
    for each in (ax, numbers):
        each.tick_params(axis="y", length=0, labelsize="small" if len(rows) <= 16 else "x-small")
    ax.xaxis.set_major_formatter("{x:.0%}")
    ax.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xlabel="share of the input channels")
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
