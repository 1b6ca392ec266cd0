"""Fixtures for all tests, and settings that must be in place before torch is imported."""

import itertools
import os
from functools import partial
from pathlib import Path

# One thread is enough for the tiny models, and each core already has a pytest worker.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The subprocesses that tests start must be able to import support.py too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)
# tests/gpu/test_stand_in.py sets this variable, to run the GPU tests on a simulated GPU.
if os.environ.pop("SPARSECAL_STAND_IN_GPU", None):
    import stand_in_gpu  # noqa: F401

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)


@pytest.fixture(params=["cpu"] + ([ACCELERATOR.type] if ACCELERATOR else []))
def device(request):
    """Run a test on the CPU, and again on the accelerator if there is one."""
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Save a tiny Llama with its tokenizer, and return the folder."""
    from support import save_checkpoint, tiny

    return save_checkpoint(tiny("llama", vocab_size=300), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def cli(capsys):
    """Return a function that runs a command in this process, and gives (status, stdout, stderr)."""
    from sparsecal._cli import run_cli

    def call(*arguments):
        capsys.readouterr()
        status = run_cli([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def steady_clock(monkeypatch):
    """Give `ship` a clock on which all models are equally fast, so that the lowest KL wins."""
    from sparsecal._shipping import benchmark

    time_candidates = partial(benchmark.time_candidates, clock=itertools.count().__next__)
    monkeypatch.setattr(benchmark, "time_candidates", time_candidates)
