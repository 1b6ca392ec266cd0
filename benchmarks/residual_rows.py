"""Measures what residual rows gain: the KL and the bits read per weight, with a dense prompt.

python benchmarks/residual_rows.py WORK MODEL wiki.valid.raw wiki.test.raw python-manual
python benchmarks/residual_rows.py WORK MODEL wiki.valid.raw wiki.valid.raw --multiples 7 11 16

A setting is a quantization scheme and a sparsity. The first text calibrates, and the others are
scored. `python-manual` is the text behind Python's `help`. The folder WORK keeps the run, and may
be the one that decode_frontier.py uses. --multiples and --head-multiples try other values for the
constants RESIDUAL_MULTIPLE and HEAD_MULTIPLE of sparsecal/_schemes.py.
"""

import argparse
from functools import cache
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import transformers
from common import calibrated_run, cap_memory, load_original, plan_for, windows

import sparsecal
from sparsecal._hf.quantization.quantize_model import quantized_copy
from sparsecal._hf.quantization.upcast import upcasting
from sparsecal._masking import mask

SETTINGS = ["int4@0.25", "int4+@0.28", "int4+4@0.28"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("model")
    parser.add_argument("text", help="the text to calibrate on")
    parser.add_argument("scored_texts", nargs="+")
    parser.add_argument("--settings", nargs="+", default=SETTINGS)
    parser.add_argument("--multiples", nargs="+", type=float, default=[mask.RESIDUAL_MULTIPLE])
    parser.add_argument("--head-multiples", nargs="+", type=float, default=[mask.HEAD_MULTIPLE])
    parser.add_argument("--windows", type=int, default=6)
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cap_memory()
    run = calibrated_run(flags.work, flags.model, flags.text)
    manual = flags.work / "python-manual.txt"
    manual.write_text("\n\n".join(topics.values()), "utf-8")

    # Both models map the checkpoint's file, so memory holds only one copy of the weights.
    original, reference = load_original(flags.model), load_original(flags.model)
    # Every setting is scored on the same batches, so the reference runs only once on each.
    reference.forward = cache(reference.forward)

    @cache
    def quantized(weights):
        return quantized_copy(original, weights, plan=sparsecal.load(run).plan())

    print("text | setting | multiple | head's multiple | sparsity | bits read | KL")
    for text in flags.scored_texts:
        path = manual if text == "python-manual" else text
        # The first and the last window are left out, since calibration takes those from its text.
        batches = windows(flags.windows + 2, path, flags.model)[1:-1]
        for setting in flags.settings:
            plan, weights = plan_for(run, setting)
            for multiples in product(flags.multiples, flags.head_multiples):
                mask.RESIDUAL_MULTIPLE, mask.HEAD_MULTIPLE = multiples
                with upcasting(reference):
                    model = quantized(weights)
                    scores = sparsecal.evaluate(model, plan, batches, reference=reference)
                cells = f"{scores.sparsity:.3f}", f"{scores.bits_read:.2f}"
                kl = f"{scores.kl:.4f} +- {scores.kl_stderr:.4f}"
                print(Path(text).name, setting, *multiples, *cells, kl, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
