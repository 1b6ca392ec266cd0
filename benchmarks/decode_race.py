"""`generate()` on the CPU against llama.cpp's dense decoding.

python benchmarks/decode_race.py WORK int4+4@0.28 int4@0        # TinyLlama's shapes, random weights
python benchmarks/decode_race.py WORK int4+4@0.28 --prompt 400  # the time to the first token
python benchmarks/decode_race.py WORK int4+4@0.28 --experts     # Qwen3-MoE's shapes
python benchmarks/decode_race.py WORK 16@0.5 --peers F16 --run RUN    # a run's model and thresholds
python benchmarks/decode_race.py WORK int4+4@0.28 int8@0.28 --memory  # of loading and decoding

WORK is a folder for the converted models, which later calls use again. See peer.py for its needs.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch
import transformers
from common import LLAMA_1B, MODEL, cpu_name, decode, load_lean_llama, plan_for, random_model, ratio
from peer import convert, llama_cpp

import sparsecal
from sparsecal._data import SCORING_TEXT
from sparsecal._shipping.race import decoded_sparsity

# Four blocks of Qwen3-30B-A3B. The vocabulary is cut too, so that the head keeps its share.
EXPERTS = {
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 12800,
}


def random_run(work, experts):
    checkpoint, folder = work / "model", work / "run"
    if not checkpoint.exists():
        model = (
            random_model("qwen3_moe", **EXPERTS) if experts else random_model("llama", **LLAMA_1B)
        )
        model.save_pretrained(checkpoint)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(checkpoint)
    if not folder.exists():
        load = transformers.AutoModelForCausalLM.from_pretrained if experts else load_lean_llama
        model = load(checkpoint)
        # As long as the sequences that are timed: attention's output shrinks as they grow.
        ids = torch.randint(model.config.vocab_size, (32 if experts else 4, 40))
        sparsecal.calibrate(model, [ids], sparsity=0.28, refine=True, output=folder)
    return folder


def race(run, peers, prompt, flags):
    plans = {setting: plan_for(run, setting) for setting in flags.settings}
    models = {name: sparsecal.load_model(*plan, device="cpu") for name, plan in plans.items()}
    contenders = {
        name: lambda ids, tokens, peer=peer: peer.speed(ids[0].tolist(), tokens)
        for name, peer in peers.items()
    }
    contenders |= {name: lambda *a, m=model: decode(m, *a)[:2] for name, model in models.items()}
    for contender in contenders.values():
        contender(prompt[:, :12], 3)

    speeds, waits = defaultdict(list), defaultdict(list)
    for turn in range(flags.rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            time.sleep(0.05)  # the other's threads spin for a while
            speed, wait = contenders[name](prompt, flags.tokens)
            speeds[name].append(speed)
            waits[name].append(wait)
    print(f"{cpu_name()}, {torch.get_num_threads()} threads, {prompt.numel()} tokens of prompt")
    for name in contenders:
        print(f"{name}: {median(speeds[name]):.1f} a second, first in {median(waits[name]):.3f} s")
        if name in models:
            for peer in peers:
                decoding, first = ratio(speeds[name], speeds[peer]), ratio(waits[peer], waits[name])
                print(f"  against {peer}: decoding {decoding}, the first token {first}")
            assert sparsecal.decoding(models[name]).path == "fused step"
            ids = decode(models[name], prompt[:, :24], flags.tokens)[2]
            achieved = decoded_sparsity(models[name], plans[name][0], ids, prompt[:, :24].numel())
            print(f"  sparsity while decoding: {achieved:.3f}", flush=True)


def peak_memory(run, setting):
    code = (
        "import sys, torch, sparsecal; model = sparsecal.load_model(*sys.argv[1:]);"
        "model.generate(torch.arange(3, 35)[None], max_new_tokens=32, pad_token_id=0)"
    )
    start, command = time.perf_counter(), [sys.executable, "-c", code, run, setting.split("@")[0]]
    _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
    assert status == 0
    seconds = time.perf_counter() - start
    print(f"{setting}: peak {usage.ru_maxrss * 1024 / 1e9:.2f} GB, in {seconds:.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("settings", nargs="+", metavar="WEIGHTS@SPARSITY")
    parser.add_argument("--peers", nargs="+", default=["Q4_0"])
    parser.add_argument(
        "--pure", action="store_true", help="the peers' heads as narrow as the rest"
    )
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--run")
    parser.add_argument("--prompt", type=int, default=24, help="tokens")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--memory", action="store_true")
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    run = flags.run or random_run(flags.work.resolve(), flags.experts)
    if flags.memory:
        for setting in flags.settings:
            peak_memory(run, setting)
        return
    name = sparsecal.load(run).model
    if flags.run:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        ids = tokenizer(SCORING_TEXT.read_text("utf-8"), return_tensors="pt").input_ids
    else:
        ids = torch.randint(EXPERTS["vocab_size"], (1, flags.prompt))
    with ExitStack() as processes:
        paths = {kind: convert(name, flags.work, kind, flags.pure) for kind in flags.peers}
        context = flags.prompt + flags.tokens + 200
        peers = {
            kind: processes.enter_context(llama_cpp(at, context)) for kind, at in paths.items()
        }
        race(run, peers, ids[:, : flags.prompt], flags)


if __name__ == "__main__":
    main()
