"""Quality against speed on a real model: our widths and sparsities, beside llama.cpp's formats.

python benchmarks/decode_frontier.py WORK MODEL wiki.valid.raw wiki.test.raw --settings int4+@0.2

The first text calibrates both sides: our run, and llama.cpp's importance matrix. On the other, the
first half of each window is the prompt, and the second half is masked and scored.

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
from common import WINDOW, cap_memory, cpu_name, decode, load_original, plan_for, run_in, windows
from peer import convert, importance, instructions, llama_cpp

import sparsecal
from sparsecal._engine.engine import Engine
from sparsecal._hf.acceleration.to_decoder import DecoderConverter
from sparsecal._hf.quantization.upcast import upcasting
from sparsecal._hf.serialization.sparse_model import own_masks

HALF, TOKENS, PROMPTS = WINDOW // 2, 25, (16, 128)


def stored(path, make):
    if not path.exists():
        torch.save(make(), path)
    return torch.load(path, mmap=True, weights_only=False)


def kl(dense, logits_of, texts):
    """The mean, and each window's."""
    found = []
    for ids, expected in zip(texts, dense, strict=True):
        p, q = (torch.as_tensor(x).float().log_softmax(-1) for x in (expected, logits_of(ids)))
        found.append((p.exp() * (p - q)).sum(-1).mean().item())
    return {"kl": float(np.mean(found)), "windows": found}


def engine_speed(engine, prompt, tokens):
    """As the peer's `speed`."""
    start, cache = time.perf_counter(), engine.new_cache()
    token = int(engine.prefill(prompt, cache).argmax())
    first = time.perf_counter()
    for _ in range(tokens - 1):
        token = int(engine.step(token, cache).argmax())
    return (tokens - 1) / (time.perf_counter() - first), first - start


class Contenders:
    """Each is named by a kind of llama.cpp's, or by a setting such as "int4@0.25"."""

    def __init__(self, flags, imatrix):
        self.flags, self.imatrix, self.processes = flags, imatrix, ExitStack()
        self.peer, self.loaded = cache(self._peer), cache(self._loaded)

    def path(self, name):
        flags = self.flags
        if "@" not in name:
            return convert(flags.model, flags.work, name, self.imatrix)
        plan, weights = plan_for(run_in(flags.work, flags.model, flags.text, flags.samples), name)
        if not (folder := flags.work / weights).exists():
            sparsecal.export_hf(load_original(flags.model), plan, folder, weights)
        return folder

    def _peer(self, kind):
        return self.processes.enter_context(llama_cpp(self.path(kind)))

    def _loaded(self, folder):
        return sparsecal.load_model(folder)

    def model(self, setting, dense_prefix="prompt"):
        model = self.loaded(self.path(setting))
        plan, _ = plan_for(self.flags.work / "run", setting, dense_prefix)
        sparsecal.sparsify(model, plan, kernels=True)
        return model

    def logits(self, name, ids):
        if "@" in name:
            return self.model(name, HALF)(ids, use_cache=False, logits_to_keep=HALF).logits[0]
        return self.peer(name).logits(ids[0].tolist(), HALF)

    def racer(self, name):
        """It takes a prompt and a count of tokens. Ours is the engine, as `serve` runs it."""
        if "@" not in name:
            return self.peer(name).speed
        model = self.model(name)
        return partial(
            engine_speed, Engine(DecoderConverter(model, own_masks(model), "prompt").decoder)
        )

    def gigabytes(self, name):
        path = self.path(name)
        return sum(each.stat().st_size for each in [*path.glob("*")] or [path]) / 1e9


def race(racers, texts, rounds):
    """{name: {figure: [its speed in each round]}}. The first round only warms up."""
    speeds = defaultdict(lambda: defaultdict(list))
    for turn in range(rounds + 1):
        ids = texts[turn % len(texts)][0].tolist()
        for length in PROMPTS if turn else PROMPTS[:1]:
            for name in list(racers)[:: -1 if turn % 2 else 1]:
                time.sleep(0.05)  # the last one's threads spin for a while
                is_short = length == PROMPTS[0]
                decoding, wait = racers[name](ids[:length], TOKENS if is_short else 2)
                speeds[name][f"prompt of {length}"] += [length / wait] * bool(turn)
                speeds[name]["decoding"] += [decoding] * (turn and is_short)
    return speeds


def print_table(figures, peer):
    print(f"{cpu_name()}, {torch.get_num_threads()} threads. The peer has {instructions()}")
    kinds = list(figures[peer]["speeds"])
    print(
        "", "KL", "GB", *(f"{kind}: tokens a second, against {peer}" for kind in kinds), sep=" | "
    )
    for name, own in figures.items():
        pairs = ((own["speeds"][kind], figures[peer]["speeds"][kind]) for kind in kinds)
        cells = (f"{median(a):.1f}, {np.median(np.divide(a, b)):.2f}x" for a, b in pairs)
        print(name, f"{own['kl']:.4f}", f"{own['gigabytes']:.3f}", *cells, sep=" | ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("model")
    parser.add_argument("text", help="to calibrate on")
    parser.add_argument("scored_text")
    parser.add_argument("--settings", nargs="*", default=[], metavar="WEIGHTS@SPARSITY")
    parser.add_argument("--peers", nargs="+", default=["Q4_K_M"])
    parser.add_argument("--samples", type=int, default=8, help="windows to calibrate on")
    parser.add_argument("--windows", type=int, default=8, help="to score")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    cap_memory()
    flags.work.mkdir(parents=True, exist_ok=True)

    original, cut = load_original(flags.model), partial(windows, name=flags.model, length=WINDOW)
    texts = [each["input_ids"] for each in cut(flags.windows, flags.scored_text)]
    with upcasting(original):
        samples = cut(flags.samples, flags.text)
        imatrix = stored(flags.work / "imatrix.pt", lambda: importance(original, samples))
        dense = stored(
            flags.work / f"dense-{flags.windows}.pt",
            lambda: [
                original(ids, use_cache=False, logits_to_keep=HALF).logits[0] for ids in texts
            ],
        )
    contenders, figures = Contenders(flags, imatrix), {}
    with contenders.processes:
        for name in flags.peers + flags.settings:
            scores = partial(kl, dense, partial(contenders.logits, name), texts)
            figures[name] = stored(flags.work / f"{name}-{flags.windows}.pt", scores)
            figures[name]["gigabytes"] = contenders.gigabytes(name)
            print(name, np.round(figures[name]["windows"], 3), figures[name]["kl"], flush=True)
        if not flags.rounds:
            return
        racers = {name: contenders.racer(name) for name in figures}
        last, model = flags.settings[-1], contenders.model(flags.settings[-1])
        figures[name := f"{last} in transformers"] = dict(figures[last])
        racers[name] = lambda ids, tokens: decode(model, torch.tensor([ids]), tokens)[:2]
        for name, speeds in race(racers, texts, flags.rounds).items():
            figures[name]["speeds"] = speeds
    (flags.work / "figures.json").write_text(json.dumps({"model": flags.model, "of": figures}))
    print_table(figures, flags.peers[0])


if __name__ == "__main__":
    main()
