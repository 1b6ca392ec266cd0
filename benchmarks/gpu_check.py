"""Runs the GPU's tests and both GPU benchmarks, and prints one table. This is `make gpu-check`.

It downloads nothing. Four blocks at the shapes of a 7B Llama need about 12 GB. Each part has a time
limit, so that the whole check ends within ten minutes. With --toy, the script runs on the CPU,
which only tests the script itself.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

from sparsecal._cli.console import print_table

ROOT = Path(__file__).parent.parent
TESTS = (
    "tests/calibration/test_devices.py",
    "tests/hf/test_gpu_step.py",
    "tests/hf/test_residual_rows.py::test_on_another_device_it_runs_and_warns_once",
    "tests/gpu/test_public_calls.py",
    "tests/calibration/test_count.py",
)


def run(arguments, seconds):
    """Run Python with a time limit, and return whether it succeeded and the lines it printed."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    command, pipe = [sys.executable, *arguments], subprocess.PIPE
    print("running", *arguments, file=sys.stderr)
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=pipe, text=True) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            output = f"{process.communicate()[0]}\nstopped after {seconds} s"
    if process.returncode:
        print(output, file=sys.stderr)
    return process.returncode == 0, output.splitlines() or ["no output"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", default="4")
    parser.add_argument("--toy", action="store_true")
    flags = parser.parse_args()
    if not flags.toy and not torch.cuda.is_available():
        sys.exit("this check needs a CUDA GPU, and a build of torch that can use it")
    sizes, tests = ["--blocks", flags.blocks], TESTS
    if flags.toy:
        sizes, tests = [*sizes, "--toy"], TESTS[:1]
    all_passed, lines = run(["-m", "pytest", "-q", *tests], 240)
    rows = [("what", "measured", "target"), ("tests", lines[-1].strip("= "), "none fails")]
    calibration = ["benchmarks/gpu.py", "--seconds", "0.01" if flags.toy else "1"]
    for script, seconds in ((calibration, 120), (["benchmarks/decode_gpu.py"], 220)):
        succeeded, lines = run([*script, *sizes], seconds)
        rows += [line.split("\t") for line in lines if line.count("\t") == 2]
        if not succeeded:
            all_passed = False
            rows.append((script[0], "failed: see above", "runs to its end"))
    print_table(rows, left=3)
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
