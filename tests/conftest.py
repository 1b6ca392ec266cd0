import os
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models, and one pytest worker a core
# The programs that tests start import support.py too.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
)
if os.environ.pop("SPARSECAL_STAND_IN_GPU", None):  # tests/gpu/test_stand_in.py sets it
    import stand_in_gpu  # noqa: F401

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)


@pytest.fixture(params=["cpu"] + ([ACCELERATOR.type] if ACCELERATOR else []))
def device(request):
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
    """A tiny Llama with its tokenizer, as a folder."""
    from support import save_checkpoint, tiny

    return save_checkpoint(tiny("llama", vocab_size=300), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns (status, stdout, stderr)."""
    from sparsecal._cli import run_command

    def call(*arguments):
        capsys.readouterr()
        status = run_command([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call
