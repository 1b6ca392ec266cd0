"""Helpers that the benchmarks have in common: interleaved timing, models and text."""

import resource
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import sparsecal
from sparsecal._data import CALIBRATION_TEXT, Source, draw_windows
from sparsecal._hf.quantization.upcast import upcasting
from sparsecal._shipping.generation import Stopwatch

MODEL = "HuggingFaceTB/SmolLM2-135M"
# Benchmarks that run large models use windows of this many tokens.
WINDOW = 256
# These are the sizes of TinyLlama.
LLAMA_1B = {
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
}


def cpu_name():
    """Return the CPU's name and the instruction set that torch uses on it."""
    return f"{torch.cpu.get_capabilities()['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"


def seconds(function):
    """Call a function, and return how long it took."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def round_order(names, round_index):
    """Return the names, reversed in every other round, so that drift in speed favours none."""
    return list(reversed(names)) if round_index % 2 else list(names)


def interleave(contenders, rounds):
    """Time each function of {name: function} once per round, and return {name: [seconds]}."""
    times = {name: [] for name in contenders}
    for round_index in range(rounds):
        for name in round_order(contenders, round_index):
            times[name].append(seconds(contenders[name]))
    return times


def ratio(times, baseline):
    """Format the median and the range of the round-by-round ratios of two lists."""
    ratios = [value / base for value, base in zip(times, baseline, strict=True)]
    return f"{statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"


def random_model(family, **sizes):
    """Build a bf16 model of one of transformers' model types, with random weights."""
    config = AutoConfig.for_model(family, pad_token_id=0, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def reloaded(model, device):
    """Save and load a model, since `from_pretrained` swaps in the Hub kernels that users get."""
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(folder, device_map=str(device))


def load_model(name=MODEL):
    """Load a checkpoint in fp32."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def load_original(name):
    """Load a checkpoint in bf16, with its files memory-mapped. Run the model under `upcasting`."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()


def windows(count, path=CALIBRATION_TEXT, name=MODEL, length=512):
    """Return evenly spaced windows of a text, as batches of one window each."""
    tokenizer, source = AutoTokenizer.from_pretrained(name), Source((Path(path),))
    rows = draw_windows(source, tokenizer, count=count, length=length, sampling="even").ids
    return [{"input_ids": row[None], "use_cache": False} for row in torch.from_numpy(rows)]


def calibrated_run(work, name, text, samples=8):
    """Return the folder of a run allocated at sparsity 0.25, calibrating it if it is missing."""
    if not (folder := work / "run").exists():
        with upcasting(model := load_original(name)):
            batches = windows(samples, text, name, WINDOW)
            sparsecal.calibrate(model, batches, 0.25, allocate="sensitivity", output=folder)
    return folder


def plan_for(run, setting, dense_prefix="prompt"):
    """Return the plan and the quantization scheme for a setting such as "int4@0.25"."""
    weights, _, sparsity = setting.partition("@")
    plan = sparsecal.load(run).with_sparsity(float(sparsity)).plan(dense_prefix=dense_prefix)
    return plan, None if weights == "16" else weights


def cap_memory(gigabytes=30):
    """Limit this process's memory, so that it raises MemoryError before the machine runs out.

    Every memory mapping of a checkpoint counts toward the limit, although it takes no memory.
    """
    resource.setrlimit(resource.RLIMIT_DATA, (gigabytes << 30, gigabytes << 30))


def decode(model, prompt, tokens):
    """Generate greedily, and return (decoded tokens per second, seconds to first token, ids)."""
    watch, length = Stopwatch(), {"max_new_tokens": tokens, "eos_token_id": None}
    ids = model.generate(prompt, streamer=watch, do_sample=False, pad_token_id=0, **length)
    return watch.tokens_per_second, watch.seconds_to_first_token, ids
