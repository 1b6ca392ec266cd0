"""Measures LoRA fine-tuning with adaptive thresholds (`hold=True`), fixed masks and no masks.

python benchmarks/finetune.py quality RUN --train TEXT --test TEXT
python benchmarks/finetune.py time RUN --train TEXT

`quality` gives the perplexity after training, and how far each layer's sparsity is from its target.
`time` compares a training step under adaptive thresholds with one under fixed masks.
"""

import argparse
import copy
import statistics
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
from common import interleave, load_model, ratio
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import sparsecal
from sparsecal._data import CALIBRATION_TEXT, SCORING_TEXT, Source, draw_windows

# This has the value of `hold` for each choice of --masks. None means training without masks.
MASKS = {"held": True, "no": None, "fixed": False}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("what", choices=["quality", "time"])
parser.add_argument("run", help="a run's folder")
parser.add_argument("--train", type=Path, default=CALIBRATION_TEXT)
parser.add_argument("--test", type=Path, default=SCORING_TEXT)
parser.add_argument("--steps", type=int, default=250, help="for quality")
parser.add_argument("--masks", nargs="+", choices=MASKS, default=list(MASKS), help="for quality")
parser.add_argument("--rounds", type=int, default=20, help="for time")
parser.add_argument("--seq-len", type=int, default=128)
parser.add_argument("--test-windows", type=int, default=32)
parser.add_argument("--rate", type=float, default=5e-4)
options = parser.parse_args()
# Applying thresholds to weights that training has changed is the point of this benchmark.
warnings.filterwarnings("ignore", ".*other weights")

result = sparsecal.load(options.run)
base, tokenizer = load_model(result.model), AutoTokenizer.from_pretrained(result.model)


def windows(path, count, sampling):
    """Return windows of a text, as token ids [count, sequence length]."""
    source, length = Source((path,)), options.seq_len
    rows = draw_windows(source, tokenizer, count=count, length=length, sampling=sampling).ids
    return torch.from_numpy(rows)


def lora_model(steps):
    """Return a copy of the model with a new adapter, and a function that trains on one window."""
    torch.manual_seed(0)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(copy.deepcopy(base), config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], options.rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)

    def step(ids):
        model(ids[None], labels=ids[None], use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    return model, step


def measure_quality():
    rows = windows(options.train, options.steps, "random")
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out = windows(options.test, options.test_windows, "even").split(4)
    targets = {rule.layer.name: rule.sparsity for rule in result.plan().rules}

    def report(label, model, plan):
        scores = sparsecal.evaluate(model, plan, held_out)
        misses = sorted(abs(scores.layer_sparsity[name] - s) for name, s in targets.items())
        print(
            f"{label}: perplexity {scores.perplexity:.2f} masked, "
            f"{scores.dense_perplexity:.2f} unmasked; sparsity {scores.sparsity:.3f}; "
            f"a layer is off its target by {statistics.mean(misses):.3f} on average, "
            f"{misses[-1]:.3f} at most, "
            f"over 0.03 in {sum(miss > 0.03 for miss in misses)} of {len(misses)}",
            flush=True,
        )

    report("untrained", base, result)
    for label in options.masks:
        hold = MASKS[label]
        model, step = lora_model(len(rows))
        masking = nullcontext() if hold is None else sparsecal.sparsify(model, result, hold=hold)
        with masking as masks:
            for ids in rows:
                step(ids)
        plan = masks.plan() if hold else result
        report(f"trained with {label} masks", model.merge_and_unload(), plan)


def measure_time():
    rows, contenders = windows(options.train, options.rounds + 2, "random"), {}
    for hold in (False, True):
        model, step = lora_model(len(rows))
        sparsecal.sparsify(model, result, hold=hold)
        remaining = iter(rows)
        contenders[hold] = lambda step=step, remaining=remaining: step(next(remaining))
    interleave(contenders, 2)  # This warms up.
    times = interleave(contenders, len(rows) - 2)
    print(f"fixed masks: {statistics.median(times[False]):.2f} s a step")
    print(f"held masks: {ratio(times[True], times[False])}")


if options.what == "quality":
    measure_quality()
else:
    measure_time()
