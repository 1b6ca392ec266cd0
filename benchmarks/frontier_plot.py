"""Draws what decode_frontier.py measured: KL against speed, with a panel for each model.

python benchmarks/frontier_plot.py docs/images/frontier.png WORK WORK ...
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from sparsecal._report import series

# Speeds and sizes are drawn relative to this format of llama.cpp.
PEER = "Q4_K_M"
_LABEL_STYLE = {"textcoords": "offset points", "fontsize": 8}


def draw(ax, figures, styles):
    """Draw one model's panel, with a line for each quantization scheme."""

    def point(name):
        """Return a contender's decoding speed relative to `PEER`, and its KL."""
        speeds = (figures[key]["speeds"]["decoding"] for key in (name, PEER))
        return np.median(np.divide(*speeds)), figures[name]["kl"]

    for scheme, style in styles.items():
        names = [name for name in figures if name.startswith(f"{scheme}@") and " " not in name]
        names.sort(key=lambda name: figures[name]["kl"])
        if names:
            size = figures[names[0]]["gigabytes"] / figures[PEER]["gigabytes"]
            label = f"{scheme}, {size:.2f}x the size"
            ax.plot(*zip(*map(point, names), strict=True), label=label, **style)
        for rank, name in enumerate(names):
            # The lowest label goes below its point, to stay clear of the others.
            label, offset = name.partition("@")[2], (6, 3 if rank else -9)
            ax.annotate(label, point(name), offset, color=style["color"], **_LABEL_STYLE)
    ax.plot(*point(PEER), "D", color=series.BLACK, label=f"llama.cpp's {PEER}")
    ax.axhline(figures[PEER]["kl"], color=series.GREY, linewidth=0.8)
    ax.set(xlim=(0.9, 1.7), ylim=(0, 0.13), xlabel=f"decoding, against {PEER}")
    ax.legend(loc="upper left", edgecolor="none", fontsize=8)
    ax.grid(alpha=0.25)


def main():
    path, *folders = sys.argv[1:]
    figure = Figure((2.8 * len(folders), 3.9), layout="constrained")
    panels = figure.subplots(1, len(folders), sharey=True, squeeze=False)[0]
    styles = dict(zip(("int4+", "int4+4"), series.styles(), strict=False))
    for ax, folder in zip(panels, folders, strict=True):
        stored = json.loads(Path(folder, "figures.json").read_bytes())
        draw(ax, stored["of"], styles)
        ax.set_title(stored["model"].rpartition("/")[2], fontsize=9)
    panels[0].set_ylabel("KL to the original (lower is better)")
    figure.supxlabel("The numbers are sparsities.", fontsize=9)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
