"""Times prefill on bf16 weights with the kernels on, against the dense model in fp32.

python benchmarks/prompt_16_bits.py RUN
"""

import argparse
from functools import partial

import torch
from common import cpu_name, interleave, load_model, ratio

import sparsecal


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--prompt", type=int, default=400, help="the prompt's length in tokens")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    result = sparsecal.load(flags.run)
    models = {
        "sparse": sparsecal.load_model(result.plan(dense_prefix="prompt"), dtype="bf16"),
        "dense": load_model(result.model),
    }
    ids = torch.randint(models["dense"].config.vocab_size, (1, flags.prompt))
    prefills = {name: partial(model, ids, logits_to_keep=1) for name, model in models.items()}
    interleave(prefills, 1)
    times = interleave(prefills, flags.rounds)
    print(f"{cpu_name()}: prefill takes {ratio(times['sparse'], times['dense'])} as long")


if __name__ == "__main__":
    main()
