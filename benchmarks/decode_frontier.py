"""Measures quality and speed on a real model, for our schemes and for llama.cpp's formats.

python benchmarks/decode_frontier.py WORK MODEL wiki.valid.raw wiki.test.raw --settings int4+@0.2

A setting is a quantization scheme and a sparsity. The first text calibrates both our run and
llama.cpp's importance matrix. The second text is scored: the first half of each of its windows is
the prompt, and the second half is masked and compared with the dense model.

With --long-prompt, the last setting is also timed on a prompt of that many tokens. llama.cpp is
timed with and without flash attention, and gets the better of the two in each column.

The folder WORK keeps the run, the converted models, the dense model's outputs and the scores so
far, so that a second call continues from the first. Use a separate folder for each model and text.
peer.py says what must be installed.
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
from common import (
    WINDOW,
    calibrated_run,
    cap_memory,
    cpu_name,
    decode,
    load_original,
    plan_for,
    round_order,
    windows,
)
from peer import convert, importance, instructions, llama_cpp

import sparsecal
from sparsecal._engine.engine import Engine
from sparsecal._hf.acceleration.to_decoder import DecoderConverter
from sparsecal._hf.quantization.upcast import upcasting
from sparsecal._hf.serialization.sparse_model import child_masks
from sparsecal._model.scopes import as_if_decoded

HALF = WINDOW // 2
# Prefill is timed at both prompt lengths. Decoding is timed after the shorter, for `TOKENS` tokens.
TOKENS, PROMPTS = 25, (16, 128)
# This ends the name of a llama.cpp format that is timed without flash attention.
NO_FLASH = " -fa off"


def cached(path, compute):
    """Return the value that is saved at a path, first computing and saving it if it is missing."""
    if not path.exists():
        torch.save(compute(), path)
    return torch.load(path, mmap=True, weights_only=False)


def kl(dense, logits_of, texts):
    """Return the mean KL divergence from the dense logits, and that of each window."""
    kls = []
    for ids, expected in zip(texts, dense, strict=True):
        p, q = (torch.as_tensor(x).float().log_softmax(-1) for x in (expected, logits_of(ids)))
        kls.append((p.exp() * (p - q)).sum(-1).mean().item())
    return {"kl": float(np.mean(kls)), "windows": kls}


def engine_speed(engine, prompt, tokens):
    """Decode greedily, and return (decoded tokens per second, seconds to first token)."""
    start, cache = time.perf_counter(), engine.new_cache()
    token = int(engine.prefill(prompt, cache).argmax())
    first = time.perf_counter()
    for _ in range(tokens - 1):
        token = int(engine.step(token, cache).argmax())
    return (tokens - 1) / (time.perf_counter() - first), first - start


class Contenders:
    """Builds and runs the models that are compared.

    A contender's name is a format of llama.cpp, such as "Q4_K_M", or one of our settings, such as
    "int4@0.25".
    """

    def __init__(self, flags, imatrix):
        self.flags, self.imatrix, self.processes = flags, imatrix, ExitStack()
        self.peer, self.loaded = cache(self._peer), cache(self._loaded)

    def path(self, name):
        """Return a contender's GGUF file or exported folder, creating it if it is missing."""
        flags = self.flags
        if "@" not in name:
            return convert(flags.model, flags.work, name, self.imatrix)
        run = calibrated_run(flags.work, flags.model, flags.text, flags.samples)
        plan, weights = plan_for(run, name)
        if not (folder := flags.work / weights).exists():
            sparsecal.export_hf(load_original(flags.model), plan, folder, weights)
        return folder

    def _peer(self, name):
        path, context = self.path(name.removesuffix(NO_FLASH)), self.flags.long_prompt + 2 * WINDOW
        return self.processes.enter_context(llama_cpp(path, context, not name.endswith(NO_FLASH)))

    def _loaded(self, folder):
        return sparsecal.load_model(folder)

    def model(self, setting):
        """Return our model for a setting, with that setting's masks and the kernels on."""
        model = self.loaded(self.path(setting))
        plan, _ = plan_for(self.flags.work / "run", setting)
        sparsecal.sparsify(model, plan, kernels=True)
        return model

    def logits(self, name, ids):
        """Return a contender's logits for the second half of a window."""
        if "@" in name:
            model = self.model(name)
            with as_if_decoded(torch.arange(WINDOW)[None] >= HALF):
                return model(ids, use_cache=False, logits_to_keep=HALF).logits[0]
        return self.peer(name).logits(ids[0].tolist(), HALF)

    def timer(self, name):
        """Return a function like `engine_speed`, which takes a prompt and a number of tokens.

        For our settings, the function times the bare engine, as `sparsecal serve` runs it.
        """
        if "@" not in name:
            return self.peer(name).speed
        model = self.model(name)
        decoder = DecoderConverter(model, child_masks(model), "prompt").decoder
        return partial(engine_speed, Engine(decoder))

    def gigabytes(self, name):
        path = self.path(name)
        files = path.iterdir() if path.is_dir() else [path]
        return sum(file.stat().st_size for file in files) / 1e9


def measure_speeds(timers, texts, rounds):
    """Return {name: {phase: [tokens per second in each round]}}, after one round to warm up."""
    speeds = defaultdict(lambda: defaultdict(list))
    for round_index in range(rounds + 1):
        ids = texts[round_index % len(texts)][0].tolist()
        is_warm_up = round_index == 0
        for length in PROMPTS[:1] if is_warm_up else PROMPTS:
            for name in round_order(timers, round_index):
                # The previous contender's threads keep spinning for a while.
                time.sleep(0.05)
                is_short = length == PROMPTS[0]
                decoding, wait = timers[name](ids[:length], TOKENS if is_short else 2)
                if is_warm_up:
                    continue
                speeds[name][f"prompt of {length}"].append(length / wait)
                if is_short:
                    speeds[name]["decoding"].append(decoding)
    return speeds


def measure_long_prompt(timers, ids, rounds):
    """Return what `measure_speeds` does, for one long prompt and for the decoding after it."""
    speeds = defaultdict(lambda: defaultdict(list))
    for round_index in range(rounds):
        for name in round_order(timers, round_index):
            decoding, wait = timers[name](ids, TOKENS)
            speeds[name][f"prompt of {len(ids)}"].append(len(ids) / wait)
            speeds[name][f"decoding after {len(ids)}"].append(decoding)
    return speeds


def print_table(figures, peer):
    print(f"{cpu_name()}, {torch.get_num_threads()} threads. llama.cpp has {instructions()}")
    phases = list(figures[peer]["speeds"])
    headings = (f"{phase}: tokens a second, against {peer}" for phase in phases)
    print("", "KL (lowest, median and highest window)", "GB", *headings, sep=" | ")
    for name, figure in figures.items():
        ours, theirs = figure["speeds"], figures[peer]["speeds"]
        pairs = ((ours[phase], theirs[phase]) for phase in phases if phase in ours)
        cells = (f"{median(a):.1f}, {np.median(np.divide(a, b)):.2f}x" for a, b in pairs)
        spread = np.quantile(figure["windows"], [0, 0.5, 1]).round(3)
        print(name, f"{figure['kl']:.4f} {spread}", f"{figure['gigabytes']:.3f}", *cells, sep=" | ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("model")
    parser.add_argument("text", help="the text to calibrate on")
    parser.add_argument("scored_text")
    parser.add_argument("--settings", nargs="*", default=[], metavar="WEIGHTS@SPARSITY")
    parser.add_argument("--peers", nargs="+", default=["Q4_K_M"])
    parser.add_argument("--samples", type=int, default=8, help="how many windows to calibrate on")
    parser.add_argument("--windows", type=int, default=12, help="how many windows to score")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--long-prompt", type=int, default=0, metavar="TOKENS")
    parser.add_argument("--long-rounds", type=int, default=3)
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    cap_memory()
    flags.work.mkdir(parents=True, exist_ok=True)

    original, draw = load_original(flags.model), partial(windows, name=flags.model, length=WINDOW)
    texts = [batch["input_ids"] for batch in draw(flags.windows, flags.scored_text)]
    with upcasting(original):
        samples = draw(flags.samples, flags.text)
        imatrix = cached(flags.work / "imatrix.pt", lambda: importance(original, samples))
        dense = cached(
            flags.work / f"dense-{flags.windows}.pt",
            lambda: [
                original(ids, use_cache=False, logits_to_keep=HALF).logits[0] for ids in texts
            ],
        )
    contenders, figures = Contenders(flags, imatrix), {}
    with contenders.processes:
        for name in flags.peers + flags.settings:
            scores = partial(kl, dense, partial(contenders.logits, name), texts)
            figures[name] = cached(flags.work / f"{name}-{flags.windows}.pt", scores)
            figures[name]["gigabytes"] = contenders.gigabytes(name)
            print(name, np.round(figures[name]["windows"], 3), figures[name]["kl"], flush=True)
        if not flags.rounds:
            return
        timers = {name: contenders.timer(name) for name in figures}
        timers |= {name + NO_FLASH: contenders.timer(name + NO_FLASH) for name in flags.peers}
        long_timers = {name: timers[name] for name in timers if "@" not in name}
        long_timers[flags.settings[-1]] = timers[flags.settings[-1]]
        last, model = flags.settings[-1], contenders.model(flags.settings[-1])
        # The last setting is also timed through transformers' `generate`.
        name = f"{last} in transformers"
        figures[name] = dict(figures[last])
        timers[name] = lambda ids, tokens: decode(model, torch.tensor([ids]), tokens)[:2]
        speeds = measure_speeds(timers, texts, flags.rounds)
        if flags.long_prompt:
            ids = windows(1, flags.scored_text, flags.model, flags.long_prompt)[0]["input_ids"]
            measured = measure_long_prompt(long_timers, ids[0].tolist(), flags.long_rounds)
            for name, phases in measured.items():
                speeds[name] |= phases
    for name, figure in figures.items():
        other = speeds.get(name + NO_FLASH, speeds[name])
        figure["speeds"] = {
            phase: max(rounds, other[phase], key=median) for phase, rounds in speeds[name].items()
        }
    (flags.work / "figures.json").write_text(json.dumps({"model": flags.model, "of": figures}))
    print_table(figures, flags.peers[0])


if __name__ == "__main__":
    main()
