"""Interleaved timing, and the model and text that the benchmarks share."""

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
WINDOW = 256  # tokens, where the models are large
LLAMA_1B = {  # TinyLlama
    "vocab_size": 32000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 4096,
}


def cpu_name():
    return f"{torch.cpu.get_capabilities()['cpu_name']} ({torch.backends.cpu.get_cpu_capability()})"


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def interleave(contenders, rounds):
    """{name: [seconds a round]}. The order flips every round, so that drift favours no one."""
    times = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            times[name].append(seconds(contenders[name]))
    return times


def ratio(times, baseline):
    """The median of the round-by-round ratios, and their range."""
    ratios = [own / base for own, base in zip(times, baseline, strict=True)]
    return f"{statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"


def random_model(family, **sizes):
    config = AutoConfig.for_model(family, pad_token_id=0, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def reloaded(model, device):
    """The model as users get it: `from_pretrained` also swaps in any kernels from the Hub."""
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(folder, device_map=str(device))


def load_model(name=MODEL):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def load_original(name):
    """In 16 bits, with its files mapped. Run it under `upcasting`."""
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()


def windows(count, path=CALIBRATION_TEXT, name=MODEL, length=512):
    """Evenly spaced windows, one a batch."""
    tokenizer, source = AutoTokenizer.from_pretrained(name), Source((Path(path),))
    rows = draw_windows(source, tokenizer, count=count, length=length, sampling="even").ids
    return [{"input_ids": row[None], "use_cache": False} for row in torch.from_numpy(rows)]


def run_in(work, name, text, samples=8):
    """The folder of a run that is allocated at 0.25. It is made if it is not there."""
    if not (folder := work / "run").exists():
        with upcasting(model := load_original(name)):
            batches = windows(samples, text, name, WINDOW)
            sparsecal.calibrate(model, batches, 0.25, allocate="sensitivity", output=folder)
    return folder


def plan_for(run, setting, dense_prefix="prompt"):
    """The plan and the weights of a setting such as "int4@0.25"."""
    weights, _, sparsity = setting.partition("@")
    plan = sparsecal.load(run).with_sparsity(float(sparsity)).plan(dense_prefix=dense_prefix)
    return plan, None if weights == "16" else weights


def cap_memory(gigabytes=30):
    """Fail with a MemoryError. Each mapping of a checkpoint counts, though it takes no memory."""
    resource.setrlimit(resource.RLIMIT_DATA, (gigabytes << 30, gigabytes << 30))


def decode(model, prompt, tokens):
    """Greedy `generate()`: tokens a second after the first, seconds to the first, and the ids."""
    watch, length = Stopwatch(), {"max_new_tokens": tokens, "eos_token_id": None}
    ids = model.generate(prompt, streamer=watch, do_sample=False, pad_token_id=0, **length)
    return watch.tokens_per_second, watch.seconds_to_first_token, ids
