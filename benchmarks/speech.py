"""Compares uniform and allocated thresholds on a speech model.

python benchmarks/speech.py --sparsity 0.45

Such a model's encoder sees far more tokens than its decoder. The speech is the bundled texts, read
out by espeak-ng, which must be installed.
"""

import argparse
import re
import subprocess

import numpy as np
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import sparsecal
from sparsecal._data import CALIBRATION_TEXT, SCORING_TEXT

# These are two sample rates in hertz, and a size in bytes.
ESPEAK_RATE, WHISPER_RATE, WAV_HEADER = 22050, 16000, 44

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai/whisper-tiny")
parser.add_argument("--sparsity", type=float, default=0.45)
parser.add_argument("--clips", type=int, default=8)
options = parser.parse_args()
processor = WhisperProcessor.from_pretrained(options.model, language="en", task="transcribe")
model = WhisperForConditionalGeneration.from_pretrained(options.model, dtype=torch.float32)


def spoken(sentence):
    """Return a batch with the sentence's synthesized audio, and with its text as the labels."""
    wav = subprocess.run(["espeak-ng", "--stdout", sentence], capture_output=True, check=True)
    sound = np.frombuffer(wav.stdout[WAV_HEADER:], "<i2") / 2**15
    times = np.arange(0, len(sound), ESPEAK_RATE / WHISPER_RATE)
    sound = np.interp(times, np.arange(len(sound)), sound)
    features = processor(sound, sampling_rate=WHISPER_RATE, return_tensors="pt").input_features
    # The model puts the start token in front by itself.
    labels = processor.tokenizer(" " + sentence, return_tensors="pt").input_ids[:, 1:]
    return {"input_features": features, "labels": labels, "use_cache": False}


def clips(path):
    """Return batches for evenly spaced sentences of a text."""
    text = " ".join(path.read_text(encoding="utf-8").split())
    sentences = re.findall(r"(?<=\. )[A-Z][a-zA-Z ,']{70,130}\.", text)
    stride = len(sentences) // options.clips
    return [spoken(sentence) for sentence in sentences[::stride][: options.clips]]


calibration, scoring = clips(CALIBRATION_TEXT), clips(SCORING_TEXT)
for method in ({"refine": True}, {"allocate": "sensitivity"}):
    result = sparsecal.calibrate(model, calibration, options.sparsity, **method)
    scores = sparsecal.evaluate(model, result, scoring)
    print(
        f"{method}: achieved {scores.sparsity:.3f}  KL {scores.kl:.3f} +- {scores.kl_stderr:.3f}  "
        f"perplexity {scores.perplexity:.2f} (dense {scores.dense_perplexity:.2f})",
        flush=True,
    )
