"""Quality against speed on a real model: our widths and sparsities, beside llama.cpp's formats.

python benchmarks/decode_frontier.py WORK MODEL wiki.valid.raw wiki.test.raw --plot frontier.png

The first text calibrates both sides: our run, and llama.cpp's importance matrix. On the other, the
first half of each window is the prompt, and the second half is decoded and scored.

WORK keeps the run, the converted models, the dense model's outputs and the scores so far, so that
a second call goes on from the first. Use one for each model and text. See peer.py for its needs.
"""

import argparse
import json
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from common import cap_memory, cpu_name, decode, load_lean_llama, plan_for, run_in, windows
from frontier_plot import plot
from peer import convert, importance, llama_cpp

import sparsecal
from sparsecal._hf.calls import causal_output

CACHE_NAME = causal_output()[1]
PEERS = ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "IQ4_NL", "Q4_0"]
SETTINGS = [f"int4+4@{each}" for each in (0.12, 0.19, 0.27, 0.29, 0.38)] + ["int4@0.24"]
HALF, PROMPT, TOKENS = 256, 8, 17


def stored(path, make):
    if not path.exists():
        torch.save(make(), path)
    return torch.load(path, mmap=True, weights_only=False)


def decoded_logits(model, ids):
    """As `generate` would get them, if it chose these tokens."""
    cache = model(ids[:, :HALF], logits_to_keep=1)[CACHE_NAME]
    steps = (model(token, **{CACHE_NAME: cache}) for token in ids[:, HALF:].split(1, 1))
    return torch.cat([output.logits[0] for output in steps])


def kl(dense, logits_of, texts):
    found = []
    for ids, expected in zip(texts, dense, strict=True):
        p, q = (torch.as_tensor(x).float().log_softmax(-1) for x in (expected, logits_of(ids)))
        found.append((p.exp() * (p - q)).sum(-1).mean().item())
    return float(np.mean(found))


class Contenders:
    """Each is named by a kind of llama.cpp's, or by a setting such as "int4@0.25"."""

    def __init__(self, flags, imatrix):
        self.flags, self.imatrix, self.processes = flags, imatrix, ExitStack()
        self.peer, self.rounded = cache(self._peer), cache(self._rounded)

    def path(self, kind):
        return convert(self.flags.model, self.flags.work, kind, imatrix=self.imatrix)

    def _peer(self, kind):
        return self.processes.enter_context(llama_cpp(self.path(kind)))

    def _rounded(self, weights):
        return sparsecal.load_model(self.flags.work / "run", weights, device="cpu")

    def model(self, setting):
        plan, weights = plan_for(
            run_in(self.flags.work, self.flags.model, self.flags.text), setting
        )
        sparsecal.sparsify(self.rounded(weights), plan, kernels=True)
        return self.rounded(weights)

    def logits(self, name, ids):
        if "@" in name:
            return decoded_logits(self.model(name), ids)
        with llama_cpp(self.path(name)) as peer:
            return peer.logits(ids[0].tolist(), HALF)

    def speed(self, name, prompt):
        if "@" in name:
            return decode(self.model(name), prompt, TOKENS)[0]
        return self.peer(name).speed(prompt[0].tolist(), TOKENS)[0]

    def gigabytes(self, name):
        if "@" in name:
            return sum(each.nbytes for each in self.model(name).state_dict().values()) / 1e9
        return self.path(name).stat().st_size / 1e9


def race(contenders, names, texts, rounds):
    """{name: [tokens a second in each round]}. The first round only warms up."""
    speeds = defaultdict(list)
    with contenders.processes:
        for turn in range(rounds + 1):
            for name in names[:: -1 if turn % 2 else 1]:
                time.sleep(0.05)  # the last one's threads spin for a while
                speeds[name].append(contenders.speed(name, texts[turn % len(texts)][:, :PROMPT]))
    return {name: each[1:] for name, each in speeds.items()}


def print_table(figures, peers):
    print(f"{cpu_name()}, {torch.get_num_threads()} threads")
    print("", "KL", "GB", "tokens a second", *(f"against {peer}" for peer in peers), sep=" | ")
    for name, own in figures.items():
        ratios = (np.median(np.divide(own["speeds"], figures[peer]["speeds"])) for peer in peers)
        cells = f"{own['kl']:.4f}", f"{own['gigabytes']:.2f}", f"{median(own['speeds']):.1f}"
        print(name, *cells, *(f"{each:.2f}" for each in ratios), sep=" | ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("model")
    parser.add_argument("text", help="to calibrate on")
    parser.add_argument("scored_text")
    parser.add_argument("--settings", nargs="*", default=SETTINGS, metavar="WEIGHTS@SPARSITY")
    parser.add_argument("--peers", nargs="*", default=PEERS)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plot", type=Path)
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    cap_memory()
    flags.work.mkdir(parents=True, exist_ok=True)

    original = partial(load_lean_llama, flags.model)
    texts = [each["input_ids"] for each in windows(flags.windows, flags.scored_text, flags.model)]
    imatrix = stored(
        flags.work / "imatrix.pt",
        lambda: importance(original(), windows(8, flags.text, flags.model)),
    )
    dense = stored(
        flags.work / f"dense-{flags.windows}.pt",
        lambda: original()(torch.cat(texts), use_cache=False, logits_to_keep=HALF).logits,
    )
    contenders, names, figures = Contenders(flags, imatrix), flags.peers + flags.settings, {}
    for name in names:
        figures[name] = stored(
            flags.work / f"{name}-{flags.windows}.pt",
            lambda name=name: {
                "kl": kl(dense, partial(contenders.logits, name), texts),
                "gigabytes": contenders.gigabytes(name),
            },
        )
        print(name, figures[name], flush=True)
    if flags.rounds:
        for name, speeds in race(contenders, names, texts, flags.rounds).items():
            figures[name]["speeds"] = speeds
        (flags.work / "figures.json").write_text(json.dumps(figures))
        print_table(figures, flags.peers)
    if flags.plot:
        plot(figures, flags.model.rpartition("/")[2], flags.plot)


if __name__ == "__main__":
    main()
