"""Measures each calibration method's achieved sparsity, perplexity and KL on held-out text.

python benchmarks/quality.py wiki.valid.raw wiki.test.raw --methods sensitivity --sparsity 0.5
"""

import argparse
from pathlib import Path

from common import MODEL, load_model, windows

import sparsecal

METHODS = {
    "uniform": {},
    "refined": {"refine": True},
    "sensitivity": {"allocate": "sensitivity"},
    "corrected": {"allocate": "sensitivity", "correct": True},
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("calibration_text")
parser.add_argument("scoring_text")
parser.add_argument("--model", default=MODEL)
parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
parser.add_argument("--sparsity", nargs="+", type=float, default=[0.4, 0.5, 0.6])
parser.add_argument("--windows", type=int, default=16)
parser.add_argument("--length", type=int, default=512)
parser.add_argument(
    "--prefixes", nargs="+", type=lambda text: text if text == "prompt" else int(text), default=[1]
)
parser.add_argument("--keep", type=Path, help="a folder to keep the runs in")
options = parser.parse_args()

model = load_model(options.model)
calibration, scoring = (
    windows(options.windows, path, options.model, options.length)
    for path in (options.calibration_text, options.scoring_text)
)
for sparsity in options.sparsity:
    for method in options.methods:
        output = options.keep / f"{method}-{sparsity}" if options.keep else None
        result = sparsecal.calibrate(model, calibration, sparsity, output=output, **METHODS[method])
        for prefix in options.prefixes:
            scores = sparsecal.evaluate(model, result, scoring, dense_prefix=prefix)
            print(
                f"{method:12} target {sparsity}  prefix {prefix:<6}  "
                f"achieved {scores.sparsity:.4f}  perplexity {scores.perplexity:.2f} (dense "
                f"{scores.dense_perplexity:.2f})  KL {scores.kl:.4f} +- {scores.kl_stderr:.4f}",
                flush=True,
            )
