"""Tests that a run's files can be loaded, however the process that wrote them has ended."""

import json
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import child
import pytest
from support import assert_close, assert_same, mlp

from sparsecal import calibrate, load

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")


def launch(*arguments, max_file_size=None):
    """Start Python with these arguments. A limit on the size of its files imitates a full disk."""

    def prepare_child():
        # A shell ignores SIGINT in a background job, and the child would inherit that.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if max_file_size is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))

    command = [sys.executable, *map(str, arguments)]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, preexec_fn=prepare_child)


def wait_for(condition, process):
    """Wait until the condition holds, and fail if the process ends or two minutes pass first."""
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, process.stderr.read()
        time.sleep(0.02)


def assert_every_file_loads(folder):
    for path in Path(folder).glob("*.json"):
        assert json.loads(path.read_text(), parse_constant=pytest.fail)
    if any(Path(folder).glob("[a-z]*")):
        assert load(folder).thresholds()
        load(folder).history()


def three_batches():
    """Return the result that most programs of child.py should leave."""
    return calibrate(mlp(), child.BATCHES[:3])


@pytest.mark.parametrize(
    ("ending", "status"),
    [("normal", 0), ("exception", 1), ("fork", 0), ("workers", 0), ("subprocess", 0)],
)
def test_the_last_values_are_flushed_with_no_close(ending, status, tmp_path):
    process = launch(child.__file__, ending, tmp_path)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == status, errors
    assert_close(load(tmp_path), three_batches())
    assert json.loads((tmp_path / "thresholds.json").read_text()) == load(tmp_path).thresholds()


def test_ctrl_c(tmp_path):
    process = launch(child.__file__, "idle", tmp_path)
    assert process.stdout.readline() == "ready\n"
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=60)[1]
    assert_same(load(tmp_path), three_batches())


def test_an_idle_loop_has_its_files_written_for_it(tmp_path):
    process = launch(child.__file__, "idle", tmp_path)
    path, expected = tmp_path / "thresholds.json", three_batches().thresholds()
    wait_for(lambda: path.exists() and json.loads(path.read_text()) == expected, process)
    process.kill()
    process.communicate()
    assert_every_file_loads(tmp_path)


def test_sigkill_at_random_moments_then_resume(tmp_path):
    process = launch(child.__file__, "many_kills", tmp_path)
    assert process.communicate(timeout=120) and process.returncode == 0
    expected, folders = calibrate(mlp(), child.BATCHES), list(tmp_path.iterdir())
    assert folders
    for folder in folders:
        assert_every_file_loads(folder)
        assert_same(calibrate(mlp(), child.BATCHES, output=folder, resume=True), expected)
        assert load(folder).history()["step"].max() == 30


def command(checkpoint, folder):
    return ["run", "-m", checkpoint, "-n", 1500, "--seq-len", 16, "-o", folder]


def test_sigterm_to_the_command_then_resume(checkpoint, tmp_path, cli):
    process = launch("-m", "sparsecal", *command(checkpoint, tmp_path / "a"))
    wait_for((tmp_path / "a" / "thresholds.json").exists, process)
    process.terminate()
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGTERM
    stopped = load(tmp_path / "a")
    assert json.loads((tmp_path / "a" / "thresholds.json").read_text()) == stopped.thresholds()
    status, _, errors = cli(*command(checkpoint, tmp_path / "a"), "--resume", "--seed", 1)
    assert status == 2 and "seed (0 and 1)" in errors
    assert cli(*command(checkpoint, tmp_path / "a"), "--resume")[0] == 0
    assert load(tmp_path / "a").to_frame().loc["lm_head", "count"] == 1500 * 16 * 32


def test_the_command_fails_when_the_disk_is_full(checkpoint, tmp_path):
    three_batches()  # This fills numba's cache, so that the child has no kernel to write.
    process = launch("-m", "sparsecal", *command(checkpoint, tmp_path), max_file_size=4096)
    errors = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and "Traceback" not in errors
    assert "File too large" in errors.splitlines()[-1] and str(tmp_path) in errors.splitlines()[-1]
    assert not list(tmp_path.iterdir())
