"""Every public function has an example in its docstring, and the example runs.

An example starts in an empty folder, with `sparsecal`, `torch` and `json` imported, a tiny Llama as
`model`, three `batches` of [2, 24] token ids, and their `result` at sparsity 0.5.
"""

import doctest
import inspect
import json

import matplotlib
import pytest
import torch
from support import tiny, tokens

import sparsecal
from sparsecal._sparsify import Sparsified

matplotlib.use("agg")


def public_members():
    """Return each public function, method and class by its name, except the exceptions."""
    names = [*sparsecal.__all__, "CalibrationCallback", "LightningCallback"]
    members = {name: getattr(sparsecal, name) for name in names}
    for module in (sparsecal.plots, sparsecal.rules):
        members |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for owner in (sparsecal.Calibrator, sparsecal.Plan, sparsecal.Result, Sparsified):
        names = (name for name in vars(owner) if name[0] != "_")
        members |= {f"{owner.__name__}.{name}": getattr(owner, name) for name in names}
    return {name: member for name, member in members.items() if needs_example(member)}


def needs_example(member):
    if inspect.isclass(member):
        return not issubclass(member, Exception)
    return inspect.isroutine(member)


MEMBERS = public_members()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MEMBERS)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, batches = tiny("llama", eos_token_id=None), tokens()
    scope = {"sparsecal": sparsecal, "torch": torch, "json": json, "model": model}
    scope |= {"batches": batches, "result": sparsecal.calibrate(model, batches)}
    example = doctest.DocTestParser().get_doctest(MEMBERS[name].__doc__ or "", scope, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted and not failed
