"""What second rows buy: the KL and the bits read of each setting, with a dense prompt.

python benchmarks/second_rows.py WORK MODEL wiki.valid.raw wiki.test.raw python-manual
python benchmarks/second_rows.py WORK MODEL wiki.valid.raw wiki.valid.raw --multiples 7 11 16

The first text calibrates, and the others are scored. `python-manual` is the text behind Python's
`help`. WORK keeps the run, and may be that of decode_frontier.py.
"""

import argparse
from functools import cache
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import transformers
from common import cap_memory, load_original, plan_for, run_in, windows

import sparsecal
from sparsecal._hf.quantization.quantize_model import quantized_copy
from sparsecal._hf.quantization.upcast import upcasting
from sparsecal._masking import mask

SETTINGS = ["int4@0.25", "int4+@0.28", "int4+4@0.28"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("model")
    parser.add_argument("text", help="to calibrate on")
    parser.add_argument("scored_texts", nargs="+")
    parser.add_argument("--settings", nargs="+", default=SETTINGS)
    parser.add_argument("--multiples", nargs="+", type=float, default=[mask.RESIDUAL_MULTIPLE])
    parser.add_argument("--head-multiples", nargs="+", type=float, default=[mask.HEAD_MULTIPLE])
    parser.add_argument("--windows", type=int, default=6)
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    cap_memory()
    run = run_in(flags.work, flags.model, flags.text)
    (manual := flags.work / "python-manual.txt").write_text("\n\n".join(topics.values()), "utf-8")

    # Both map the checkpoint's file, so there is one copy of its weights.
    original, reference = load_original(flags.model), load_original(flags.model)
    reference.forward = cache(reference.forward)  # every setting meets the same batches
    rounded = cache(
        lambda weights: quantized_copy(original, weights, plan=sparsecal.load(run).plan())
    )
    print("text | setting | multiple | head's multiple | sparsity | bits read | KL")
    for text in flags.scored_texts:
        # Without the first and the last window, which calibration takes from its text too.
        path = manual if text == "python-manual" else text
        batches = windows(flags.windows + 2, path, flags.model)[1:-1]
        for setting in flags.settings:
            plan, weights = plan_for(run, setting)
            for multiples in product(flags.multiples, flags.head_multiples):
                mask.RESIDUAL_MULTIPLE, mask.HEAD_MULTIPLE = multiples
                with upcasting(reference):
                    found = sparsecal.evaluate(rounded(weights), plan, batches, reference=reference)
                cells = f"{found.sparsity:.3f}", f"{found.bits_read:.2f}"
                kl = f"{found.kl:.4f} +- {found.kl_stderr:.4f}"
                print(Path(text).name, setting, *multiples, *cells, kl, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
