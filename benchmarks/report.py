"""Times `sparsecal report` as a user runs it, against a process that only opens the run.

    python benchmarks/report.py [--layers 500] [--updates 100] [--repeats 3]

The run comes from a stack of random linear layers, whose histograms are as full as a real model's.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import sparsecal

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "down_proj")
HIDDEN_SIZE = 64


def write_run(folder: Path, layers: int, updates: int) -> None:
    """Calibrate random layers into a folder, with this many updates in the run's history."""
    blocks = nn.ModuleList(
        nn.ModuleDict({name: nn.Linear(HIDDEN_SIZE, 1) for name in PROJECTIONS})
        for _ in range(layers // len(PROJECTIONS))
    )
    with sparsecal.Calibrator(blocks, output=folder) as calibrator, torch.no_grad():
        for update in range(updates):
            x = torch.randn(2**15 if update == 0 else 16, HIDDEN_SIZE)
            for index, layer in enumerate(layer for block in blocks for layer in block.values()):
                layer(x * (1 + index / 10))
            calibrator.flush()


def seconds(*arguments: str) -> float:
    """Run Python with these arguments, and return how long it took."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=500)
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "report.html")
        write_run(Path(folder), options.layers, options.updates)
        program = "import sys, sparsecal; sparsecal.load(sys.argv[1]).thresholds()"
        open_command = ("-c", program, folder)
        report_command = ("-m", "sparsecal", "report", folder, "-o", str(page))
        pairs = [(seconds(*open_command), seconds(*report_command)) for _ in range(options.repeats)]
        opened, reported = map(statistics.median, zip(*pairs, strict=True))
        print(f"open the run      {opened:.1f} s")
        print(f"write the report  {reported:.1f} s, {reported / opened:.1f}x")
        print(f"page              {page.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    main()
