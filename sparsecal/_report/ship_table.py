"""Presents the candidates that `ship` measured: a table for the terminal, model card and page."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from sparsecal._report import series
from sparsecal._report.tables import cell
from sparsecal._run.budget import Budget

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The original model's row has this in the `weights` column, where the others have their scheme.
ORIGINAL = "original"
_HEADER = ["weights", "", "sparsity", "KL", "KL p99", "top-1", "tokens/s", "first token", "size"]
# These are the scores in the frame, with the values that the original has against itself.
_ORIGINAL_SCORES = dict.fromkeys(["sparsity", "kl", "kl_stderr", "kl_p99"], 0.0)
_ORIGINAL_SCORES["top1_agreement"] = 1.0


def candidates_frame(
    candidates: Sequence[Any], speeds: Sequence[Any], sizes: Mapping[str, int], best: int
) -> pd.DataFrame:
    """Build the frame that `ship` returns.

    Args:
        candidates: Each has a quantization `scheme`, a `target` sparsity, `scores` and
            `is_within_budget`.
        speeds: The speed of the original model, and then that of each candidate.
        sizes: The size in bytes for each scheme, and for `ORIGINAL`.
        best: The index of the chosen candidate in `candidates`.

    Returns:
        A row for the original model, and then one for each candidate.
    """
    rows = [{"weights": ORIGINAL, "target": 0.0, **_ORIGINAL_SCORES}]
    for candidate in candidates:
        scores = {name: getattr(candidate.scores, name) for name in _ORIGINAL_SCORES}
        rows.append({"weights": candidate.scheme, "target": candidate.target, **scores})
    frame = pd.concat([pd.DataFrame(rows), pd.DataFrame(speeds)], axis=1)
    frame["bytes"] = frame["weights"].map(sizes)
    frame["within_budget"] = [True, *(candidate.is_within_budget for candidate in candidates)]
    frame["chosen"] = frame.index == 1 + best
    return frame


def megabytes(size: float) -> str:
    """Format a number of bytes, such as "1,250 MB" or "0.125 MB"."""
    return f"{size / 1e6:,.0f} MB" if size >= 1e7 else f"{size / 1e6:.3g} MB"


def format_kl(kl: float | None, error: float | None) -> str:
    """Format a KL divergence with its standard error, such as "0.0123 +- 0.0004"."""
    spec = ".1e" if kl and abs(kl) < 1e-4 else ".4f"
    return f"{cell(kl, spec)} +- {cell(error, spec)}"


def table_rows(frame: pd.DataFrame) -> list[list[str]]:
    """Format the frame of candidates as a header and one row of texts for each model."""
    rows = [_HEADER]
    for row in frame.to_dict("records"):
        budget_note = "" if row["within_budget"] else "over budget"
        cells = [
            row["weights"],
            "chosen" if row["chosen"] else budget_note,
            f"{row['sparsity']:.2f}",
        ]
        kl = "0" if row["weights"] == ORIGINAL else format_kl(row["kl"], row["kl_stderr"])
        quality = [kl, cell(row["kl_p99"], ".3f"), cell(row["top1_agreement"], ".1%")]
        speed = [f"{row['tokens_per_second']:.1f}", f"{row['seconds_to_first_token']:.2f} s"]
        rows.append([*cells, *quality, *speed, megabytes(row["bytes"])])
    return rows


def method(budget: Budget, tokens: int, machine: str, prompt: int) -> str:
    """Write the paragraph that explains how `ship` chose among the candidates.

    Args:
        budget: The budget that the candidates had to keep to.
        tokens: How many tokens the chosen candidate was scored on.
        machine: A description of the machine that the candidates were timed on.
        prompt: The most tokens in a prompt that was timed.

    Returns:
        The paragraph, as plain text.
    """
    return (
        f"Of the candidates within {budget} of the original, the fastest was chosen, unless its "
        "lead was within the noise of the timings. The KL, its standard error, its 99th percentile "
        "and the top-1 agreement were measured on decoded tokens that played no part in choosing a "
        f"row's sparsity: {tokens:,} tokens for the chosen row. Speeds are for one sequence, after "
        f"a prompt of up to {prompt} tokens, on {machine}. The models were timed in turn, and the "
        "original ran in plain transformers."
    )


def markdown(frame: pd.DataFrame, method: str) -> str:
    """Write the model card's section on how the model was chosen.

    Args:
        frame: The frame of candidates.
        method: The paragraph that explains the choice.

    Returns:
        Markdown with a heading, that paragraph and the table.
    """
    header, *rows = (f"| {' | '.join(row)} |" for row in table_rows(frame))
    lines = ["", "## How it was chosen", "", method, "", header, "|---" * len(_HEADER) + "|", *rows]
    return "\n".join(lines) + "\n"


def describe_endings(answers: Sequence[Sequence[Any]], limit: int) -> str:
    """Write the paragraph on how many sample answers ended by themselves, and how long they were.

    Args:
        answers: For each prompt, the original model's answer and the sparse model's answer.
        limit: The number of tokens at which an answer was cut off.

    Returns:
        The paragraph, as plain text.
    """
    by_model = list(zip(*answers, strict=True))
    original_ended, sparse_ended = (sum(a.has_ended for a in model) for model in by_model)
    original_mean, sparse_mean = (sum(a.tokens for a in model) / len(model) for model in by_model)
    return (
        f"Of {len(answers)} answers, {sparse_ended} of the sparse model's and {original_ended} of "
        f"the original's ended by themselves within {limit} tokens. Their mean lengths are "
        f"{sparse_mean:.0f} and {original_mean:.0f} tokens."
    )


def plot(frame: pd.DataFrame, max_kl: float, *, ax: "Axes") -> None:
    """Plot each candidate's KL against its speed, with the budget as a line."""
    ax = series.prepare_axes(ax)
    ax.axhline(max_kl, color=series.GREY, linewidth=1, linestyle="--", label="budget")
    styles = dict(zip(frame["weights"].unique(), series.styles(), strict=False))
    for row in frame.to_dict("records"):
        # Each point is named in the legend, since labels beside the points could overlap.
        label, style = row["weights"], styles[row["weights"]] | {"linestyle": "none"}
        if row["target"]:
            label += f" at {row['sparsity']:.2f}"
        else:
            style["markerfacecolor"] = "white"
        ax.errorbar(row["tokens_per_second"], row["kl"], row["kl_stderr"], label=label, **style)
    chosen = frame[frame["chosen"]]
    ring: dict[str, Any] = {"s": 220, "facecolors": "none", "edgecolors": series.BLACK}
    ax.scatter(chosen["tokens_per_second"], chosen["kl"], label="chosen", **ring)
    ax.margins(0.15)
    ax.set(xlabel="tokens per second", ylabel="KL to the original", xlim=(0, None))
    ax.legend(labelspacing=1, **series.LEGEND_BESIDE)
    series.set_title(ax, "Loss against speed")
