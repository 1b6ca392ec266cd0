"""Measures quality on two models with exact zeros: a tiny ReLU² model that it trains, and t5-small.

python benchmarks/exact_zeros.py relu2 wiki.valid.raw wiki.test.raw
python benchmarks/exact_zeros.py t5 wiki.valid.raw wiki.test.raw

The first text trains and calibrates, and the second is scored. The tiny model reads bytes.
t5-small translates passages into German, and is scored on its own translations.
"""

import argparse
from pathlib import Path

import torch
import transformers

import sparsecal

TARGETS = 0.0, 0.15, 0.3, 0.5
TRAINING_STEPS, LENGTH = 600, 128


def byte_windows(path, count):
    """Return random windows of a file's bytes, as token ids [count, LENGTH]."""
    text = torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.uint8)
    return text.unfold(0, LENGTH, 1)[torch.randint(len(text) - LENGTH, (count,))].long()


def trained_relu2(text, scored_text):
    """Train a tiny Arcee model, and return it with batches to calibrate on and to score."""
    sizes = {"hidden_size": 128, "intermediate_size": 768, "num_hidden_layers": 3}
    tokens = {"vocab_size": 256, "bos_token_id": None, "eos_token_id": None}
    config = transformers.ArceeConfig(num_attention_heads=4, **sizes, **tokens)
    model = transformers.ArceeForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, TRAINING_STEPS)
    for ids in byte_windows(text, 8 * TRAINING_STEPS).split(8):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model.eval(), byte_windows(text, 64).split(4), byte_windows(scored_text, 64).split(16)


def t5(text, scored_text):
    """Return t5-small, with batches of its own translations to calibrate on and to score."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")

    def batches(path):
        lines = [line for line in Path(path).read_text("utf-8").splitlines() if len(line) > 400]
        prompts = [f"translate English to German: {line}" for line in lines[:: len(lines) // 24]]
        ids = tokenizer(prompts[:24], truncation=True, max_length=40, return_tensors="pt").input_ids
        labels = model.generate(ids, min_new_tokens=32, max_new_tokens=32)[:, 1:].contiguous()
        return [
            {"input_ids": x, "labels": y}
            for x, y in zip(ids.split(3), labels.split(3), strict=True)
        ]

    return model, batches(text), batches(scored_text)


def main():
    parser, models = (
        argparse.ArgumentParser(description=__doc__),
        {"relu2": trained_relu2, "t5": t5},
    )
    parser.add_argument("model", choices=models)
    parser.add_argument("text", help="the text to train and calibrate on")
    parser.add_argument("scored_text")
    parser.add_argument("--weights", help="a quantization scheme")
    flags = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model, batches, held_out = models[flags.model](flags.text, flags.scored_text)
    result = sparsecal.calibrate(model, batches, 0.3, allocate="sensitivity")
    zeros = result.to_frame()["zeros"]
    print(f"Sparse layers have {zeros[zeros > 0.01].min():.2f} to {zeros.max():.2f} exact zeros.")
    frame = sparsecal.sweep(model, result, held_out, TARGETS, weights=flags.weights)
    print(frame[["target", "allocate", "overall_sparsity", "kl", "bits_read"]].round(4).to_string())


if __name__ == "__main__":
    main()
