"""The candidates of `ship`: one table for the terminal, the card and the page, and their plot."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from sparsecal._report import series
from sparsecal._report.tables import cell
from sparsecal._run.budget import Budget

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ORIGINAL = "original"
_HEADER = ["weights", "", "sparsity", "KL", "KL p99", "top-1", "tokens/s", "first token", "size"]
_SCORES = ("sparsity", "kl", "kl_stderr", "kl_p99", "top1_agreement")


def frame_of(
    candidates: Sequence[Any], speeds: Sequence[Any], sizes: Mapping[str, int], best: int
) -> pd.DataFrame:
    """`speeds` has the original's first."""
    exact = dict(zip(_SCORES, (0.0, 0.0, 0.0, 0.0, 1.0), strict=True))
    rows = [{"weights": ORIGINAL, "target": 0.0, **exact}]
    for each in candidates:
        scores = {name: getattr(each.scores, name) for name in _SCORES}
        rows.append({"weights": each.scheme, "target": each.target, **scores})
    frame = pd.concat([pd.DataFrame(rows), pd.DataFrame(speeds)], axis=1)
    frame["bytes"] = frame["weights"].map(sizes)
    frame["within_budget"] = [True, *(each.is_within for each in candidates)]
    frame["chosen"] = frame.index == 1 + best
    return frame


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB" if size >= 1e7 else f"{size / 1e6:.3g} MB"


def with_error(kl: float | None, error: float | None) -> str:
    spec = ".1e" if kl and abs(kl) < 1e-4 else ".4f"
    return f"{cell(kl, spec)} +- {cell(error, spec)}"


def rows_of(frame: pd.DataFrame) -> list[list[str]]:
    """A header, and a row of text for each candidate."""
    return [_HEADER] + [
        [
            row["weights"],
            "chosen" if row["chosen"] else "" if row["within_budget"] else "over budget",
            f"{row['sparsity']:.2f}",
            "0" if row["weights"] == ORIGINAL else with_error(row["kl"], row["kl_stderr"]),
            cell(row["kl_p99"], ".3f"),
            cell(row["top1_agreement"], ".1%"),
            f"{row['tokens_per_second']:.1f}",
            f"{row['seconds_to_first_token']:.2f} s",
            megabytes(row["bytes"]),
        ]
        for row in frame.to_dict("records")
    ]


def method(budget: Budget, tokens: int, machine: str, prompt: int) -> str:
    return (
        f"Of those within {budget} of the original, the fastest was chosen, unless its lead was "
        "within the timings' noise. KL, with its standard error and its 99th percentile, and top-1 "
        "agreement are of decoded tokens that played no part in choosing a row's sparsity: "
        f"{tokens:,} for the chosen one. Speeds are of one sequence, after up to {prompt} tokens, "
        f"on {machine}, taking turns; the original runs in transformers alone."
    )


def markdown(frame: pd.DataFrame, method: str) -> str:
    header, *rows = (f"| {' | '.join(row)} |" for row in rows_of(frame))
    lines = ["", "## How it was chosen", "", method, "", header, "|---" * len(_HEADER) + "|", *rows]
    return "\n".join(lines) + "\n"


def endings(answers: Sequence[Sequence[Any]], limit: int) -> str:
    """`answers` has the original's and the sparse model's to each prompt."""
    sides = list(zip(*answers, strict=True))
    ended = [sum(each.has_ended for each in side) for side in sides]
    lengths = [sum(each.tokens for each in side) / len(side) for side in sides]
    return (
        f"Of {len(answers)} answers, {ended[1]} of the sparse model's and {ended[0]} of the "
        f"original's ended by themselves within {limit} tokens. Their mean lengths are "
        f"{lengths[1]:.0f} and {lengths[0]:.0f} tokens."
    )


def plot(frame: pd.DataFrame, max_kl: float, *, ax: "Axes") -> None:
    series.prepared(ax).axhline(
        max_kl, color=series.GREY, linewidth=1, linestyle="--", label="budget"
    )
    # Each point is named in the legend, where no two names can overprint.
    styles = dict(zip(frame["weights"].unique(), series.styles(), strict=False))
    for row in frame.to_dict("records"):
        style = styles[row["weights"]] | {"linestyle": "none"}
        style |= {} if row["target"] else {"markerfacecolor": "white"}
        label = row["weights"] + f" at {row['sparsity']:.2f}" * bool(row["target"])
        ax.errorbar(row["tokens_per_second"], row["kl"], row["kl_stderr"], label=label, **style)
    chosen = frame[frame["chosen"]]
    ring: dict[str, Any] = {"s": 220, "facecolors": "none", "edgecolors": series.BLACK}
    ax.scatter(chosen["tokens_per_second"], chosen["kl"], label="chosen", **ring)
    ax.margins(0.15)
    ax.set(xlabel="tokens a second", ylabel="KL to the original", xlim=(0, None))
    ax.legend(
        loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small", labelspacing=1
    )
    series.title(ax, "Loss against speed")
