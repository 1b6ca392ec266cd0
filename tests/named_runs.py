"""Small runs with layers of any name, for the tests of show, the plots and the report."""

import warnings

import torch
from torch import nn

import sparsecal
from sparsecal._run.layers import Layer
from sparsecal._run.record import Record, Settings
from sparsecal._run.run import Run

PROJECTIONS = ("attn.q", "attn.k", "attn.v", "attn.o", "mlp.gate", "mlp.up", "mlp.down")
AWKWARD = (
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    r"$\nosuchcommand{$",
    "=1+1",
    "_hidden",
    "\x1b[2J\n\x00",
    "\u5c42",
)
LAYOUTS = {
    "two": ["fc1", "fc2"],
    "blocks": [f"model.layers.{b}.{kind}" for b in range(72) for kind in PROJECTIONS],
    "chain": [f"net.{index}" for index in range(500)],
    "patternless": [f"part_{index * 7919 % 10007:x}" for index in range(500)],
    "experts": [f"layers.{b}.experts.{e}.{w}" for b in range(3) for e in range(8) for w in "ud"],
    "two stacks": [
        f"{s}.block.{b}.layer.{i}.w" for s in ("enc", "dec") for b in range(6) for i in "01"
    ],
    "awkward": AWKWARD,
}


class Named(nn.Module):
    """One linear layer for each name. It is called with {name: input}."""

    def __init__(self, names):
        super().__init__()
        for index, name in enumerate(names):
            *path, last = name.split(".")
            parent = self
            for part in path:
                if part not in parent._modules:
                    parent.add_module(part, nn.Module())
                parent = parent._modules[part]
            parent.add_module(last, nn.Linear(8, 1 + index % 3))

    def forward(self, inputs):
        return [self.get_submodule(name)(x) for name, x in inputs.items()]


def random_inputs(names, seed=0, rows=256):
    generator = torch.Generator().manual_seed(seed)
    scales = {name: 2 ** (index % 7 + index / len(names)) for index, name in enumerate(names)}
    return {name: torch.randn(rows, 8, generator=generator) * s for name, s in scales.items()}


def run_on(*steps, sparsity=0.5, names=None, output=None):
    """The result of one forward pass, and one update of the history, for each {name: input}."""
    model = Named(names or steps[0])
    with warnings.catch_warnings(action="ignore", category=sparsecal.SparsecalWarning):
        with sparsecal.Calibrator(model, sparsity, output) as calibrator:
            for inputs in steps:
                model(inputs)
                calibrator.flush()
        return calibrator.result()


def random_run(names, output=None):
    return run_on(random_inputs(names, 0), random_inputs(names, 1), output=output)


def without_counts(thresholds, maxima):
    """A result like those read from MNN's files."""
    records = [
        Record(Layer(name, "linear", 0, 0), stated_threshold=value, stated_max=maxima.get(name))
        for name, value in thresholds.items()
    ]
    return sparsecal.Result(Run(tuple(records), Settings(None)))
