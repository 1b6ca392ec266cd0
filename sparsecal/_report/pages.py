"""Builds the HTML pages about one run, two runs or a shipped model. Each is self-contained."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib.figure import Figure

from sparsecal import __version__, plots
from sparsecal._errors import InputError
from sparsecal._report import series, ship_table
from sparsecal._report.html import fill, render
from sparsecal._report.tables import LAYER_COLUMNS, Comparison, has_zeros, layer_frame
from sparsecal._run.budget import Budget
from sparsecal._run.result import Result
from sparsecal._run.run import Run
from sparsecal._run.summary import to_frame

# A plot is a function that draws on the axes which it gets as `ax`.
Plot = Callable[..., Any]

# Text in an SVG stays text, so that the browser's fonts can show any alphabet. The fixed salt makes
# the SVG's ids repeatable, so that the same run always gives the same page.
_STYLE: dict[str, Any] = {"svg.fonttype": "none", "svg.hashsalt": "sparsecal", "font.size": 11}


def _report_plots(run: Run) -> dict[str, Plot]:
    """Return {caption: plot} for the report on one run, in the order of the page."""
    result = Result(run)
    layer_map, drift = partial(plots.layer_map, result), partial(plots.drift, result)
    wanted: dict[str, Plot] = {
        "What each sparsity costs, as measured by sparsecal sweep.": partial(plots.quality, result),
        "Each layer's fraction of zero inputs after masking.": partial(layer_map, "sparsity"),
    }
    if has_zeros(run):
        caption = "The fraction of each layer's inputs that is exactly zero, before its mask."
        wanted[caption] = partial(layer_map, "zeros")
        wanted["How those zeros changed during the run."] = partial(drift, "zeros")
    wanted["Inputs of a smaller magnitude are zeroed."] = partial(layer_map, "threshold")
    caption = "Bright layers have outliers, which leave few int8 values for their other inputs."
    wanted[caption] = partial(layer_map, "outliers")
    outliers = layer_frame(run)["outliers"].dropna()
    if len(outliers):
        caption = "The inputs of the layer whose max is farthest above its threshold."
        wanted[caption] = partial(plots.distribution, result, str(outliers.idxmax()))
    caption = "Sparsity and lost energy (sum of squares), as means weighted by weight count."
    wanted[caption] = partial(plots.tradeoff, result)
    caption = "Lines that have gone flat have seen enough data."
    if run.settings.refine:
        caption += " They show the first sweep over the data, which is uniform and has no masks."
    return wanted | {caption: drift}


def _draw_svg(plot: Plot) -> bytes:
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        # The browser draws the text, so it does not matter if matplotlib's font lacks a glyph.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, file = Figure(series.FIGURE_SIZE, layout="constrained"), io.BytesIO()
        plot(ax=figure.subplots())
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _page_variables(heading: str, subject: str, wanted: Mapping[str, Plot]) -> dict[str, Any]:
    """Draw a page's plots, and return the variables of page.html, which every page extends.

    A plot that cannot be drawn for this data is left out, and the page gives the reason.
    """
    pictures, reasons = {}, []
    for caption, plot in wanted.items():
        try:
            pictures[caption] = base64.b64encode(_draw_svg(plot)).decode()
        except InputError as error:
            reasons.append(str(error))
    variables = {"heading": heading, "subject": subject, "version": __version__}
    return variables | {"pictures": pictures, "not_drawn": reasons}


def page(run: Run) -> str:
    """Return the HTML of the report on one run: its summary, plots and table of layers."""
    variables = _page_variables("Activation sparsity", run.settings.model, _report_plots(run))
    layers = to_frame(run).to_dict("index")
    return render("report.html", run, columns=LAYER_COLUMNS, layers=layers, **variables)


def comparison_page(
    runs: tuple[Run, Run], names: tuple[str, str], comparison: Comparison, most_layers: int
) -> str:
    """Build the page that puts two runs side by side.

    Args:
        runs: The runs A and B.
        names: What the page calls them, such as their paths.
        comparison: What `tables.compare` returned for them.
        most_layers: How many of the layers that differ most to list.

    Returns:
        The HTML.
    """
    ratios = partial(plots.compare, Result(runs[0]), Result(runs[1]), labels=("A", "B"))
    wanted = {
        "Each layer's threshold in B, divided by that in A.": partial(ratios, "threshold"),
        "Each layer's largest input in B, divided by that in A.": partial(ratios, "max"),
    }
    variables = _page_variables("Two runs", " and ".join(names), wanted)
    table = comparison.layer_table(most_layers)
    return fill("comparison.html", names=names, comparison=comparison, table=table, **variables)


def shipping_page(
    model: str,
    frame: pd.DataFrame,
    method: str,
    budget: Budget,
    answers: Iterable[tuple[str, Any]],
    endings: str,
) -> str:
    """Build the page that shows what `ship` chose, and why.

    Args:
        model: The original model's name.
        frame: The candidates, as `ship_table` lists them.
        method: The paragraph on how the choice was made.
        budget: The budget that the candidates had to keep to.
        answers: For each prompt, its text and a pair of answers: the original model's and the
            sparse model's. An answer has a `text`, a number of `tokens` and `has_ended`.
        endings: The paragraph on how many of the answers ended by themselves.

    Returns:
        The HTML.
    """
    caption = "Numbers are sparsities; hollow points mask nothing. Bars are standard errors."
    plot = partial(ship_table.plot, frame, budget.kl or 0)
    variables = _page_variables("What was shipped", model, {caption: plot})
    variables |= {"table": ship_table.table_rows(frame), "method": method}
    return fill("shipping.html", answers=answers, endings=endings, **variables)
