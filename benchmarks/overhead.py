"""What calibrating SmolLM2-135M costs, files included, against the same work without it.

python benchmarks/overhead.py forward | short | driven | training | peers | allocate
"""

import argparse
import copy
import importlib.util
import statistics
import tempfile
import time

import numpy as np
import torch
from common import interleave, load_model, ratio, seconds, windows

import sparsecal
from sparsecal._calibration import stream

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["forward", "short", "driven", "training", "peers", "allocate"])
parser.add_argument("--batches", type=int, default=16)
parser.add_argument("--rounds", type=int, default=2)
parser.add_argument("--channels", action="store_true", help="keep the statistics of channels")
parser.add_argument("--dropout", type=float, default=0.0, help="in attention, while training")
options = parser.parse_args()
model, batches = load_model(), windows(options.batches)
for block in model.train(options.dropout > 0).model.layers:
    block.self_attn.attention_dropout = options.dropout
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-6)


@torch.no_grad()
def forward(model, batch):
    model(**batch)


def train(model, batch):
    model(**batch, labels=batch["input_ids"]).loss.backward()
    optimiser.step()
    optimiser.zero_grad()


def batch_by_batch(step):
    """Alternates at every batch, since a shared machine's speed drifts within seconds.

    The files are updated as often as usual, but on this thread, so that none of their cost falls
    on the plain side. Attaching and the last write are timed too.
    """
    interval, stream.UPDATE_SECONDS = stream.UPDATE_SECONDS, 3600
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    step(twin, batches[0])
    plain, watched, fixed = [], [], 0.0
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            calibrator = sparsecal.Calibrator(model, output=folder, channels=options.channels)
            fixed += time.perf_counter() - start
            for number, batch in enumerate(batches):
                for is_watched in (number % 2, 1 - number % 2):
                    if is_watched:
                        took = seconds(lambda: step(model, batch))  # noqa: B023
                        is_due = (sum(watched) + took) // interval > sum(watched) // interval
                        watched.append(took + (seconds(calibrator._stream.update) if is_due else 0))
                    else:
                        plain.append(seconds(lambda: step(twin, batch)))  # noqa: B023
            fixed += seconds(calibrator.close)
    ratios = np.divide(watched, plain)
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"plain: {statistics.mean(plain):.2f} s a batch")
    print(f"calibrating: {(sum(watched) + fixed) / sum(plain):.3f}x +- {error:.3f}")
    print(f"  attaching and closing: {fixed / options.rounds:.2f} s a run")


def sweep():
    for batch in batches:
        forward(model, batch)


def calibrate(**how):
    with tempfile.TemporaryDirectory() as folder:
        sparsecal.calibrate(model, batches, output=folder, **how)


def watch():
    with tempfile.TemporaryDirectory() as folder, sparsecal.Calibrator(model, output=folder):
        sweep()


def with_hooks(median):
    def hook(_, args):
        magnitudes = args[0].abs().flatten()
        median(magnitudes, len(magnitudes) // 2), magnitudes.max()

    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    handles = [module.register_forward_pre_hook(hook) for module in linears]
    sweep()
    for handle in handles:
        handle.remove()


def with_nncf():
    import nncf
    from nncf.experimental.torch.sparsify_activations import TargetScope, sparsify_activations

    targets = {TargetScope(patterns=[".*linear.*"]): 0.5}
    sparsify_activations(copy.deepcopy(model), nncf.Dataset(batches), targets)


def sweep_by_sweep(contenders):
    times = interleave({"plain": sweep} | contenders, options.rounds)
    print(f"plain: {statistics.median(times['plain']) / len(batches):.2f} s a batch")
    for name in contenders:
        print(f"{name}: {ratio(times[name], times['plain'])}")


PEERS = {
    "topk hooks (MNN)": lambda: with_hooks(torch.topk),
    "kthvalue hooks": lambda: with_hooks(torch.kthvalue),
    "np.partition hooks": lambda: with_hooks(lambda x, k: np.partition(x.numpy(), k)),
} | ({"NNCF": with_nncf} if importlib.util.find_spec("nncf") else {})

with sparsecal.Calibrator(
    model, channels=True
):  # loads the compiled kernels, and what torch imports late
    for batch in (batches * 2)[:2]:
        forward(model, batch)
if options.kind == "peers":
    sweep_by_sweep(PEERS)
elif options.kind == "short":
    sweep_by_sweep({"a new Calibrator each round": watch})
elif options.kind == "driven":
    sweep_by_sweep({"calibrate": calibrate})
elif options.kind == "allocate":
    sweep_by_sweep({"sensitivity": lambda: calibrate(allocate="sensitivity")})
else:
    batch_by_batch(forward if options.kind == "forward" else train)
