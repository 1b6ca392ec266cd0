"""What calibrating SmolLM2-135M costs, files included, against the same work without it.

python benchmarks/overhead.py forward | training | peers | allocate
"""

import argparse
import copy
import importlib.util
import tempfile

import numpy as np
import torch
from common import interleave, load_model, ratio, windows

import sparsecal

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["forward", "training", "peers", "allocate"])
parser.add_argument("--batches", type=int, default=8)
parser.add_argument("--rounds", type=int, default=6)
options = parser.parse_args()
model, batches = load_model(), windows(options.batches)
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-6)


@torch.no_grad()
def forward():
    for batch in batches:
        model(**batch)


def train():
    for batch in batches:
        model(**batch, labels=batch["input_ids"]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()


def calibrate(**how):
    with tempfile.TemporaryDirectory() as folder:
        sparsecal.calibrate(model, batches, output=folder, **how)


def with_calibrator(loop):
    with tempfile.TemporaryDirectory() as folder, sparsecal.Calibrator(model, output=folder):
        loop()


def with_hooks(median):
    def hook(_, args):
        magnitudes = args[0].abs().flatten()
        median(magnitudes, len(magnitudes) // 2), magnitudes.max()

    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    handles = [module.register_forward_pre_hook(hook) for module in linears]
    forward()
    for handle in handles:
        handle.remove()


def with_nncf():
    import nncf
    from nncf.experimental.torch.sparsify_activations import TargetScope, sparsify_activations

    targets = {TargetScope(patterns=[".*linear.*"]): 0.5}
    sparsify_activations(copy.deepcopy(model), nncf.Dataset(batches), targets)


contenders = {
    "forward": {
        "plain": forward,
        "calibrate": calibrate,
        "Calibrator": lambda: with_calibrator(forward),
    },
    "training": {"plain": train, "Calibrator": lambda: with_calibrator(train)},
    "allocate": {"plain": forward, "sensitivity": lambda: calibrate(allocate="sensitivity")},
    "peers": {
        "plain": forward,
        "topk hooks (MNN)": lambda: with_hooks(torch.topk),
        "kthvalue hooks": lambda: with_hooks(torch.kthvalue),
        "np.partition hooks": lambda: with_hooks(lambda x, k: np.partition(x.numpy(), k)),
    }
    | ({"NNCF": with_nncf} if importlib.util.find_spec("nncf") else {}),
}[options.kind]

sparsecal.calibrate(model, batches[:1])  # loads the compiled kernels
if options.kind == "training":
    train()  # allocates the optimiser's state
times = interleave(contenders, options.rounds)
print(f"plain: {min(times['plain']) / len(batches):.2f} s a batch")
for name in list(contenders)[1:]:
    print(f"{name}: {ratio(times[name], times['plain'])}")
