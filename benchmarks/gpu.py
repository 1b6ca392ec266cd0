"""What calibrating costs on a CUDA GPU, at the shapes of a 7B Llama. Downloads nothing.

python benchmarks/gpu.py [--blocks 8]

Each line has what was measured, the figure and any target, with tabs between them.
With --toy it runs on the CPU at tiny sizes, which tests this script and times nothing of interest.
"""

import argparse
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from statistics import median

import torch
from common import interleave, ratio, reloaded, seconds
from transformers import AutoModelForCausalLM, LlamaConfig

import sparsecal
from sparsecal._calibration.bins import LAYOUTS, new_table
from sparsecal._calibration.count_device import choose_count, count_torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--blocks", type=int, default=32, help="fewer fit a smaller GPU")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--seconds", type=float, default=4, help="of plain passes in each round")
parser.add_argument("--toy", action="store_true")
options = parser.parse_args()

DEVICE = torch.device("cpu") if options.toy else torch.device("cuda", 0)
HIDDEN, INNER, TOKENS = (64, 96, 16) if options.toy else (4096, 11008, 2048)
REPEATS = 20  # counts in one timing


def wait():
    if not options.toy:
        torch.cuda.synchronize()


def repeated(function):
    """Many calls as one CUDA graph, so that the GPU is timed and not Python."""

    def calls():
        for _ in range(REPEATS):
            function()

    calls()
    if options.toy:
        return calls
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        calls()
    return lambda: (graph.replay(), wait())


def time_count(rows, width, dtype):
    x = torch.randn(rows, width, device=DEVICE, dtype=dtype)
    counts = {"sparsecal": count_torch if options.toy else choose_count(DEVICE, dtype)}
    counts["its torch path"] = count_torch
    tables = {name: new_table(1, dtype, DEVICE) for name in counts}
    work = {name: partial(count, x, None, tables[name]) for name, count in counts.items()}
    times = interleave({name: repeated(f) for name, f in ({"sum": x.sum} | work).items()}, 15)
    assert torch.equal(*tables.values()), "the two counts differ"
    for name in counts:
        against = (
            f"{median(times[name]) / REPEATS * 1e6:.1f} us, {ratio(times[name], times['sum'])}"
        )
        print(f"counting {rows} x {width} of {dtype}, {name}\t{against} a sum's time\t")


@contextmanager
def hooks(model, measure):
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    handles = [each.register_forward_pre_hook(lambda _, args: measure(args[0])) for each in linears]
    yield
    for handle in handles:
        handle.remove()


def by_topk(x):
    """MNN's method."""
    magnitudes = x.abs().flatten()
    magnitudes.topk(len(magnitudes) // 2, sorted=False).values.min(), magnitudes.max()


def by_histc(x):
    """A histogram over a fixed range, as in TEAL."""
    x.abs().float().histc(10_000, 0, 10)


@contextmanager
def calibrating(model):
    with tempfile.TemporaryDirectory() as folder, sparsecal.Calibrator(model, output=folder):
        yield


def time_calibration(model, batch, tokens):
    """Times the passes with the files streaming. Attaching and closing are reported apart."""
    ids = torch.randint(model.config.vocab_size, (batch, tokens), device=DEVICE)

    def run(passes):
        for _ in range(passes):
            model(ids, use_cache=False)
        wait()

    contenders = {
        "plain": nullcontext,
        "sparsecal": partial(calibrating, model),
        "topk hooks": partial(hooks, model, by_topk),
        "histc hooks": partial(hooks, model, by_histc),
    }
    for attached in contenders.values():  # compiles, and fills the allocator's cache
        with attached():
            run(3)
    passes = max(2, round(options.seconds / seconds(partial(run, 1))))
    times, fixed = {name: [] for name in contenders}, []
    for number in range(options.rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            with contenders[name]():
                times[name].append(seconds(partial(run, passes)))
            if name == "sparsecal":
                fixed.append(time.perf_counter() - start - times[name][-1])
    plain = times.pop("plain")
    print(f"a plain pass of {batch} x {tokens} tokens\t{median(plain) / passes * 1e3:.0f} ms\t")
    for name, own in times.items():
        print(f"  with {name}\t{ratio(own, plain)}\t{'at most 1.08x' * (name == 'sparsecal')}")
    print(f"  attaching and closing sparsecal\t{median(fixed):.2f} s a run\t")


@torch.no_grad()
def main():
    if not options.toy and not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    print(f"device\t{'the CPU, at toy sizes' if options.toy else torch.cuda.get_device_name()}\t")
    torch.manual_seed(0)
    for dtype in LAYOUTS:
        time_count(TOKENS // 4, HIDDEN, dtype)
        time_count(TOKENS, INNER, dtype)
    blocks = 2 if options.toy else options.blocks
    config = LlamaConfig(hidden_size=HIDDEN, intermediate_size=INNER, num_hidden_layers=blocks)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = reloaded(model, DEVICE)
    for batch, tokens in ((1, TOKENS // 4), (1, TOKENS), (8, TOKENS)):
        time_calibration(model, batch, tokens)


if __name__ == "__main__":
    main()
