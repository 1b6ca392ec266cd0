"""Draws what decode_frontier.py measured: KL against speed, and against memory."""

from statistics import median

import torch
from common import cpu_name
from matplotlib.figure import Figure

from sparsecal._report import series as axes

_SMALL = {"textcoords": "offset points", "fontsize": 8}


def _draw(ax, points):
    """`points` is {name: (x, KL)}."""
    ours = sorted((name.split("@"), at) for name, at in points.items() if "@" in name)
    widths = sorted({width for (width, _), _ in ours}, key=len, reverse=True)
    for width, style in zip(widths, axes.styles(), strict=False):
        own = {sparsity: at for (each, sparsity), at in ours if each == width}
        ax.plot(*zip(*own.values(), strict=True), label=f"sparsecal, {width}", **style)
        for label, at in own.items():
            ax.annotate(label, at, (6, -6), color=style["color"], **_SMALL)
    peers = {name: at for name, at in points.items() if "@" not in name}
    label = "llama.cpp, with an importance matrix"
    ax.plot(*zip(*peers.values(), strict=True), "D", color=axes.BLACK, label=label)
    for name, at in peers.items():
        ax.annotate(name, at, (-7, -3), ha="right", **_SMALL)
    ax.set_yscale("log")
    axes.plain_log_ticks(ax.yaxis, [kl for _, kl in points.values()])
    ax.set_xlim(0, 1.15 * max(x for x, _ in points.values()))
    ax.grid(alpha=0.25)


def plot(figures, title, path):
    figure = Figure((10, 4.8), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    _draw(speed, {name: (median(each["speeds"]), each["kl"]) for name, each in figures.items()})
    _draw(memory, {name: (each["gigabytes"], each["kl"]) for name, each in figures.items()})
    speed.set_xlabel("tokens a second (right is better)")
    memory.set_xlabel("GB of weights in memory (left is better)")
    speed.set_ylabel("KL to the original model (lower is better)")
    speed.legend(title="numbers are sparsities", loc="upper left", edgecolor="none", fontsize=8)
    figure.suptitle(f"{title}, on {torch.get_num_threads()} threads of an {cpu_name()}")
    figure.savefig(path, dpi=110)
