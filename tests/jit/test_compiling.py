"""Tests that kernels compile on any machine, notice edits, and let Ctrl-C through."""

import ctypes
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from numba.core import event
from torch import nn

import sparsecal
from sparsecal._calibration.bins import new_table
from sparsecal._jit import compiling, threads
from sparsecal._jit.compiling import kernel

CALLER = """
from jit import kernel
from callee import inner

@kernel
def outer():
    return inner()

print(outer(), len(outer.stats.cache_hits))
"""


@pytest.fixture
def folder(tmp_path):
    """Return a folder in which a kernel calls a helper from another file."""
    (folder := tmp_path / "_jit").mkdir()
    shutil.copy(compiling.__file__, folder / "jit.py")
    (folder / "callee.py").write_text("from jit import helper\n@helper\ndef inner(): return 1\n")
    (folder / "caller.py").write_text(CALLER)
    return folder


def run(folder, **variables):
    """Run the kernel in a new process, and return its result and its number of cache hits."""
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-B", folder / "caller.py"]
    return subprocess.check_output(command, env=environment, text=True).split()


def test_an_edit_to_another_file_makes_the_cache_stale(folder):
    assert [run(folder), run(folder)] == [["1", "0"], ["1", "1"]]
    callee = folder / "callee.py"
    callee.write_text(callee.read_text().replace("return 1", "return 2"))
    assert run(folder) == ["2", "0"]


def test_a_new_index_beside_old_machine_code_is_not_trusted(folder):
    """A full disk leaves the cache in this state, since numba writes the index first."""
    run(folder)
    old = {path: path.read_bytes() for path in folder.rglob("*.nbc")}
    callee = folder / "callee.py"
    callee.write_text(callee.read_text().replace("return 1", "return 2"))
    run(folder)
    for path, code in old.items():
        path.write_bytes(code)
    assert old and [run(folder), run(folder)] == [["2", "0"], ["2", "1"]]


def test_only_a_start_that_compiles_says_why_it_waits(folder):
    command = [sys.executable, "-B", folder / "caller.py"]
    errors = [subprocess.run(command, capture_output=True, text=True).stderr for _ in range(2)]
    assert [text.count("is compiling kernels") for text in errors] == [1, 0]


@pytest.mark.skipif(sys.platform == "win32", reason="the user's cache is not under HOME")
def test_a_kernel_compiles_where_no_cache_can_be_written(folder):
    # A file of this name stops even root from making the cache's folder.
    (blocker := folder / "__pycache__").touch()
    assert run(folder, HOME=str(blocker), XDG_CACHE_HOME=str(blocker)) == ["1", "0"]
    assert not list(folder.rglob("*.nbi"))


def test_windows_is_asked_for_the_dll_by_name_since_conda_keeps_it_elsewhere(monkeypatch):
    asked, library = [], ctypes.CDLL(torch._C.__file__)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: asked.append(name) or library)
    monkeypatch.setattr(sys, "platform", "win32")
    threads.share_threads_with(torch)
    assert asked == ["torch_cpu.dll"]


def test_python_may_not_call_a_kernel_that_returns_an_array():
    @kernel
    def zeros():
        return 1, np.zeros(3)

    with pytest.raises(TypeError, match="only numbers"):
        zeros()


@pytest.mark.skipif(sys.platform == "win32", reason="sends a signal to a thread")
def test_ctrl_c_while_compiling_is_a_keyboard_interrupt():
    class Interrupter(event.Listener):
        def on_start(self, _):
            # As in llvmlite's callbacks, an exception raised in here would be lost.
            ctypes.CFUNCTYPE(None)(press_ctrl_c)()

        def on_end(self, _):
            pass

    def press_ctrl_c():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)

    seven = kernel(lambda: 7)
    seven._cache.disable()
    with pytest.raises(KeyboardInterrupt), event.install_listener("numba:compile", Interrupter()):
        seven()
    assert seven() == 7


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer signal")
@pytest.mark.filterwarnings("ignore::sparsecal.SparsecalWarning")
def test_ctrl_c_at_any_moment_neither_loses_nor_doubles_a_count():
    """Each layer's count must be a whole number of inputs, between those begun and those ended."""
    model = nn.ModuleList(nn.Linear(256, 1) for _ in range(3))
    x, rng = torch.randn(100, 256), random.Random(0)
    begun, ended = [0] * 3, [0] * 3

    def work(calibrator):
        for index, layer in enumerate(model):
            begun[index] += 1
            layer(x)
            ended[index] += 1
        calibrator.flush()

    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with torch.no_grad(), sparsecal.Calibrator(model) as calibrator:
            for _ in range(3):
                work(calibrator)  # This compiles the kernels.
            expected = calibrator.result().thresholds()
            for _ in range(300):
                calibrator.reset()
                begun[:] = ended[:] = [0] * 3
                with suppress(KeyboardInterrupt):
                    # The timer repeats, since Python drops an interrupt that lands in a finalizer.
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-3), 1)
                    while True:
                        work(calibrator)
                signal.setitimer(signal.ITIMER_REAL, 0)
                work(calibrator)
                records = calibrator._stream.observer.snapshot().records
                for record, most, least in zip(records, begun, ended, strict=True):
                    assert record.seen.count / x.numel() in (least, most)
                    assert record.seen.threshold(0.5) == expected[record.layer.name]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_tables_stay_out_of_huge_pages():
    table = new_table(256, torch.float32, torch.device("cpu"))
    table[:, 100] = 1
    lines = iter(Path("/proc/self/smaps").read_text().splitlines())
    for line in lines:
        start, dash, end = line.split()[0].partition("-")
        if dash and int(start, 16) <= table.data_ptr() < int(end, 16):
            flags = next(line for line in lines if line.startswith("VmFlags")).split()
    has_huge_pages = Path("/sys/kernel/mm/transparent_hugepage").exists()
    assert "sh" not in flags and ("nh" in flags or not has_huge_pages)
