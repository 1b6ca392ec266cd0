"""Times calibration on a CUDA GPU, at the shapes of a 7B Llama. It downloads nothing.

python benchmarks/gpu.py [--blocks 8]

Each line of output has what was measured, the figure and any target, separated by tabs.
With --toy, the script runs on the CPU at tiny sizes, which only tests the script itself.
"""

import argparse
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median

import torch
from common import interleave, ratio, reloaded, round_order, seconds
from transformers import AutoModelForCausalLM, LlamaConfig

import sparsecal
from sparsecal._calibration.bins import LAYOUTS, new_table
from sparsecal._calibration.count_device import choose_count, count_torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--blocks", type=int, default=32, help="use fewer for a smaller GPU")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--seconds", type=float, default=4, help="the time of one plain round")
parser.add_argument("--toy", action="store_true")
options = parser.parse_args()

DEVICE = torch.device("cpu") if options.toy else torch.device("cuda", 0)
HIDDEN, INNER, TOKENS = (64, 96, 16) if options.toy else (4096, 11008, 2048)
# One timing covers this many calls of a histogram kernel.
REPEATS = 20


def synchronize():
    if not options.toy:
        torch.cuda.synchronize()


def repeated(function):
    """Return a function that makes many calls as one CUDA graph, so that Python is not timed."""

    def calls():
        for _ in range(REPEATS):
            function()

    calls()
    if options.toy:
        return calls
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        calls()

    def replay():
        graph.replay()
        synchronize()

    return replay


def time_histogram(rows, columns, dtype):
    """Time the histogram kernel and its torch fallback on one tensor, against `Tensor.sum`."""
    x = torch.randn(rows, columns, device=DEVICE, dtype=dtype)
    kernels = {"sparsecal": count_torch if options.toy else choose_count(DEVICE, dtype)}
    kernels["its torch path"] = count_torch
    tables = {name: new_table(1, dtype, DEVICE) for name in kernels}
    work = {name: partial(count, x, None, tables[name]) for name, count in kernels.items()}
    times = interleave({name: repeated(f) for name, f in ({"sum": x.sum} | work).items()}, 15)
    assert torch.equal(*tables.values()), "the two histograms differ"
    for name in kernels:
        against = (
            f"{median(times[name]) / REPEATS * 1e6:.1f} us, {ratio(times[name], times['sum'])}"
        )
        print(f"counting {rows} x {columns} of {dtype}, {name}\t{against} a sum's time\t")


@contextmanager
def hooks(model, measure):
    """Call `measure` on the input of every linear layer, while the context is open."""
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    handles = [m.register_forward_pre_hook(lambda _, args: measure(args[0])) for m in linears]
    yield
    for handle in handles:
        handle.remove()


def by_topk(x):
    """Find the median magnitude with `topk`, as MNN does."""
    magnitudes = x.abs().flatten()
    magnitudes.topk(len(magnitudes) // 2, sorted=False).values.min(), magnitudes.max()


def by_histc(x):
    """Make a histogram over a fixed range, as TEAL does."""
    x.abs().float().histc(10_000, 0, 10)


@contextmanager
def calibrating(model):
    with tempfile.TemporaryDirectory() as folder, sparsecal.Calibrator(model, output=folder):
        yield


def time_calibration(model, batch, tokens):
    """Time forward calls while the run's files are written, and attaching and closing apart."""
    ids = torch.randint(model.config.vocab_size, (batch, tokens), device=DEVICE)

    def run(calls):
        for _ in range(calls):
            model(ids, use_cache=False)
        synchronize()

    contenders = {
        "plain": nullcontext,
        "sparsecal": partial(calibrating, model),
        "topk hooks": partial(hooks, model, by_topk),
        "histc hooks": partial(hooks, model, by_histc),
    }
    # This compiles the kernels, and fills the allocator's cache.
    for attached in contenders.values():
        with attached():
            run(3)
    calls = max(2, round(options.seconds / seconds(partial(run, 1))))
    times, setup_times = {name: [] for name in contenders}, []
    for round_index in range(options.rounds):
        for name in round_order(contenders, round_index):
            start = time.perf_counter()
            with contenders[name]():
                times[name].append(seconds(partial(run, calls)))
            if name == "sparsecal":
                setup_times.append(time.perf_counter() - start - times[name][-1])
    plain = times.pop("plain")
    print(
        f"a plain forward call of {batch} x {tokens} tokens\t{median(plain) / calls * 1e3:.0f} ms\t"
    )
    for name in times:
        target = "at most 1.08x" if name == "sparsecal" else ""
        print(f"  with {name}\t{ratio(times[name], plain)}\t{target}")
    print(f"  attaching and closing sparsecal\t{median(setup_times):.2f} s a run\t")


@torch.no_grad()
def main():
    if not options.toy and not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    print(f"device\t{'the CPU, at toy sizes' if options.toy else torch.cuda.get_device_name()}\t")
    torch.manual_seed(0)
    for dtype in LAYOUTS:
        time_histogram(TOKENS // 4, HIDDEN, dtype)
        time_histogram(TOKENS, INNER, dtype)
    blocks = 2 if options.toy else options.blocks
    config = LlamaConfig(hidden_size=HIDDEN, intermediate_size=INNER, num_hidden_layers=blocks)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = reloaded(model, DEVICE)
    for batch, tokens in ((1, TOKENS // 4), (1, TOKENS), (8, TOKENS)):
        time_calibration(model, batch, tokens)


if __name__ == "__main__":
    main()
