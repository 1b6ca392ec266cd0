"""Runs test_public_calls.py on the stand-in GPU, in a process that loads it before torch."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(
    torch.version.cuda or torch.version.hip or sys.platform != "linux",
    reason="the stand-in needs a CPU-only torch on Linux",
)
def test_every_public_call_on_the_stand_in_gpu():
    tests = Path(__file__).with_name("test_public_calls.py")
    process = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", tests],
        env=os.environ | {"SPARSECAL_STAND_IN_GPU": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout[-8000:] + process.stderr[-2000:]
    assert re.match(r"\d+ passed(, \d+ warnings?)? in", process.stdout.splitlines()[-1])
