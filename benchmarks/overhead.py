"""Times calibration of SmolLM2-135M, with its files, against the same work without calibration.

python benchmarks/overhead.py forward | short | driven | training | peers | allocate

`forward` times forward calls under a Calibrator, and `training` times training steps.
`short` makes a new Calibrator for each sweep over the batches.
`driven` times `sparsecal.calibrate`, and `allocate` times it with allocation by sensitivity.
`peers` times other tools' ways to find the same thresholds.
"""

import argparse
import copy
import importlib.util
import statistics
import tempfile
import time
from functools import partial

import numpy as np
import torch
from common import interleave, load_model, ratio, round_order, seconds, windows

import sparsecal
from sparsecal._calibration import stream

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["forward", "short", "driven", "training", "peers", "allocate"])
parser.add_argument("--batches", type=int, default=16)
parser.add_argument("--rounds", type=int, default=2)
parser.add_argument("--channels", action="store_true", help="keep the statistics of channels")
parser.add_argument("--dropout", type=float, default=0.0, help="the dropout rate in attention")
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
    """Time `step(model, batch)` with and without a Calibrator, alternating at every batch.

    A shared machine's speed drifts within seconds, so longer rounds would be too noisy. The run's
    files are updated as often as usual, but on this thread, so that none of their cost falls on the
    plain model. Attaching the Calibrator and its last write are timed too.
    """
    interval, stream.UPDATE_SECONDS = stream.UPDATE_SECONDS, 3600
    # The plain model has the same weight tensors as the calibrated one.
    plain_model = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    step(plain_model, batches[0])
    plain, calibrated, setup_time = [], [], 0.0
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            calibrator = sparsecal.Calibrator(model, output=folder, channels=options.channels)
            setup_time += time.perf_counter() - start
            for index, batch in enumerate(batches):
                for contender in round_order([plain_model, model], index):
                    took = seconds(partial(step, contender, batch))
                    if contender is plain_model:
                        plain.append(took)
                        continue
                    if (sum(calibrated) + took) // interval > sum(calibrated) // interval:
                        took += seconds(calibrator._stream.update)
                    calibrated.append(took)
            setup_time += seconds(calibrator.close)
    ratios = np.divide(calibrated, plain)
    error = statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"plain: {statistics.mean(plain):.2f} s a batch")
    print(f"calibrating: {(sum(calibrated) + setup_time) / sum(plain):.3f}x +- {error:.3f}")
    print(f"  attaching and closing: {setup_time / options.rounds:.2f} s a run")


def sweep():
    """Run the model once on every batch."""
    for batch in batches:
        forward(model, batch)


def calibrate(**method):
    with tempfile.TemporaryDirectory() as folder:
        sparsecal.calibrate(model, batches, output=folder, **method)


def with_calibrator():
    with tempfile.TemporaryDirectory() as folder, sparsecal.Calibrator(model, output=folder):
        sweep()


def with_hooks(median):
    """Sweep with a hook on every linear layer that calls `median(magnitudes, k)`."""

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
    """Time whole sweeps of each contender, against plain sweeps."""
    times = interleave({"plain": sweep} | contenders, options.rounds)
    print(f"plain: {statistics.median(times['plain']) / len(batches):.2f} s a batch")
    for name in contenders:
        print(f"{name}: {ratio(times[name], times['plain'])}")


PEERS = {
    "topk hooks (MNN)": lambda: with_hooks(torch.topk),
    "kthvalue hooks": lambda: with_hooks(torch.kthvalue),
    "np.partition hooks": lambda: with_hooks(lambda x, k: np.partition(x.numpy(), k)),
}
if importlib.util.find_spec("nncf"):
    PEERS["NNCF"] = with_nncf

# This loads the compiled kernels, and the modules that torch imports on first use.
with sparsecal.Calibrator(model, channels=True):
    for batch in (batches * 2)[:2]:
        forward(model, batch)
if options.kind == "peers":
    sweep_by_sweep(PEERS)
elif options.kind == "short":
    sweep_by_sweep({"a new Calibrator each round": with_calibrator})
elif options.kind == "driven":
    sweep_by_sweep({"calibrate": calibrate})
elif options.kind == "allocate":
    sweep_by_sweep({"sensitivity": lambda: calibrate(allocate="sensitivity")})
else:
    batch_by_batch(forward if options.kind == "forward" else train)
