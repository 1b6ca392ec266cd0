"""Compares thresholds with masking rules that need no calibration, at sparsity 0.5.

python benchmarks/rules.py wiki.valid.raw wiki.test.raw
"""

import argparse

from common import MODEL, load_model, windows

import sparsecal
from sparsecal import rules


def by_column_norms(layer, x):
    """Keep the half of masking token's inputs with the largest |x| times weight column norm."""
    scores = x.abs() * layer.weight.norm(dim=0)
    return scores > scores.median(-1, keepdim=True).values


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("calibration_text")
parser.add_argument("scoring_text")
parser.add_argument("--model", default=MODEL)
parser.add_argument("--windows", type=int, default=8)
options = parser.parse_args()

model = load_model(options.model)
calibration, scoring = (
    windows(options.windows, path, options.model)
    for path in (options.calibration_text, options.scoring_text)
)
contenders = {
    "refined thresholds": sparsecal.calibrate(model, calibration, refine=True),
    "allocated thresholds": sparsecal.calibrate(model, calibration, allocate="sensitivity"),
    "top-k": rules.top_k(0.5),
    "2:4": rules.n_of_m(2, 4),
    "8:16": rules.n_of_m(8, 16),
    "by column norms": by_column_norms,
}
for name, masking in contenders.items():
    scores = sparsecal.evaluate(model, masking, scoring)
    print(
        f"{name:22}sparsity {scores.sparsity:.3f}  perplexity {scores.perplexity:.1f} "
        f"(dense {scores.dense_perplexity:.1f})  KL {scores.kl:.3f} +- {scores.kl_stderr:.3f}",
        flush=True,
    )
