"""Pages about one run, two runs or a shipped model, each with everything inside it."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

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

Plot = Callable[..., Any]

# Text stays text, so the browser's fonts serve every script. The salt makes pages repeatable.
_STYLE: dict[str, Any] = {"svg.fonttype": "none", "svg.hashsalt": "sparsecal", "font.size": 11}


class Picture(NamedTuple):
    caption: str
    svg_base64: str


def _plots(run: Run) -> Iterator[tuple[str, Plot]]:
    result = Result(run)
    yield (
        "What each sparsity costs, as measured by sparsecal sweep.",
        partial(plots.quality, result),
    )
    yield (
        "The share of each layer's inputs that is zero after masking.",
        partial(plots.layer_map, result, "sparsity"),
    )
    if has_zeros(run):
        yield (
            "The fraction of each layer's inputs that is exactly zero, before its mask.",
            partial(plots.layer_map, result, "zeros"),
        )
        yield "How those zeros changed during the run.", partial(plots.drift, result, "zeros")
    yield "Inputs of a smaller magnitude are zeroed.", partial(plots.layer_map, result, "threshold")
    yield (
        "Bright layers have outliers, which leave few int8 steps for their other inputs.",
        partial(plots.layer_map, result, "outliers"),
    )
    outliers = layer_frame(run)["outliers"].dropna()
    if len(outliers):
        yield (
            "The inputs of the layer whose max is farthest above its threshold.",
            partial(plots.distribution, result, str(outliers.idxmax())),
        )
    yield (
        "Sparsity and lost energy (sum of squares), as means weighted by weight count.",
        partial(plots.tradeoff, result),
    )
    yield (
        "Lines that have gone flat have seen enough data."
        + " They show the first pass: uniform, with no masks." * run.settings.refine,
        partial(plots.drift, result),
    )


def _svg(plot: Plot) -> bytes:
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, file = Figure(series.SIZE, layout="constrained"), io.BytesIO()
        plot(ax=figure.subplots())
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _drawn(wanted: Iterable[tuple[str, Plot]]) -> dict[str, Any]:
    """What every page shows: its pictures, and the reason for each plot that it cannot have."""
    pictures, absent = [], []
    for caption, plot in wanted:
        try:
            pictures.append(Picture(caption, base64.b64encode(_svg(plot)).decode()))
        except InputError as error:
            absent.append(str(error))
    return {"pictures": pictures, "absent": absent, "version": __version__}


def page(run: Run) -> str:
    return render(
        "report.html",
        run,
        heading="Activation sparsity",
        subject=run.settings.model,
        columns=LAYER_COLUMNS,
        layers=to_frame(run).to_dict("index"),
        **_drawn(_plots(run)),
    )


def comparison_page(
    runs: tuple[Run, Run], names: tuple[str, str], found: Comparison, most_layers: int
) -> str:
    ratios = partial(plots.compare, Result(runs[0]), Result(runs[1]), labels=("A", "B"))
    wanted = {
        "Each layer's threshold in B over that in A.": partial(ratios, "threshold"),
        "Each layer's largest input in B over that in A.": partial(ratios, "max"),
    }
    return fill(
        "comparison.html",
        heading="Two runs",
        subject=" and ".join(names),
        names=names,
        facts=found.facts,
        notes=found.notes,
        table=found.layer_table(most_layers),
        **_drawn(wanted.items()),
    )


def shipping_page(
    model: str,
    frame: pd.DataFrame,
    method: str,
    budget: Budget,
    answers: Iterable[tuple[str, Any]],
    endings: str,
) -> str:
    """`answers` has each prompt, with the original's answer and the sparse model's."""
    caption = "Numbers are sparsities; hollow points mask nothing. Bars are standard errors."
    return fill(
        "shipping.html",
        heading="What was shipped",
        subject=model,
        table=ship_table.rows_of(frame),
        method=method,
        answers=answers,
        endings=endings,
        **_drawn([(caption, partial(ship_table.plot, frame, budget.kl or 0))]),
    )
