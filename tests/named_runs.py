"""Builds small runs with layers of any name, for the tests of `show`, the plots and the report."""

import warnings

import torch
from torch import nn

import sparsecal
from sparsecal._run.layers import Layer
from sparsecal._run.record import Record, Settings
from sparsecal._run.run import Run

PROJECTIONS = ("attn.q", "attn.k", "attn.v", "attn.o", "mlp.gate", "mlp.up", "mlp.down")
# HTML, TeX, a spreadsheet, a legend, a terminal or a font would each mishandle one of these names.
AWKWARD = (
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    r"$\nosuchcommand{$",
    "=1+1",
    "_hidden",
    "\x1b[2J\n\x00",
    "\u5c42",
)
# Each entry has the layer names of a model with another structure.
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

# The tests feed these runs odd inputs on purpose, which causes these warnings.
_EXPECTED_WARNINGS = (
    r"\d+ layers? unobserved",
    "no layer saw any input",
    "non-finite inputs",
    "the activations have drifted",
    "the max value would overflow fp16",
    "the threshold would underflow fp16",
)


class Named(nn.Module):
    """A model with one linear layer of 8 inputs for each name. Call it with {name: input}."""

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
    """Return {name: input [rows, 8]}. Each layer's input has a different scale."""
    generator = torch.Generator().manual_seed(seed)
    scales = {name: 2 ** (index % 7 + index / len(names)) for index, name in enumerate(names)}
    return {name: torch.randn(rows, 8, generator=generator) * scales[name] for name in scales}


def run_on(*steps, sparsity=0.5, names=None, output=None):
    """Calibrate a `Named` model, and return the result.

    Args:
        *steps: Each is {name: input}, and gives one forward call and one update of the history.
        sparsity: The target.
        names: The model's layers. By default, those of the first step.
        output: The run's folder, if it should have one.
    """
    model = Named(names or steps[0])
    with warnings.catch_warnings():
        for message in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message, sparsecal.SparsecalWarning)
        with sparsecal.Calibrator(model, sparsity, output) as calibrator:
            for inputs in steps:
                model(inputs)
                calibrator.flush()
        return calibrator.result()


def random_run(names, output=None):
    """Return the result of two steps of random inputs to layers with these names."""
    return run_on(random_inputs(names, 0), random_inputs(names, 1), output=output)


def without_counts(thresholds, maxima):
    """Return a result with thresholds and max values but no histograms, as MNN's files give."""
    records = [
        Record(Layer(name, "linear", 0, 0), stated_threshold=value, stated_max=maxima.get(name))
        for name, value in thresholds.items()
    ]
    return sparsecal.Result(Run(tuple(records), Settings(None)))
