"""Tests the code around the CUDA kernel: compiling, launching, the self-test and the fallbacks."""

import ctypes
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from emulation import HAS_COMPILER, build, build_kernel

from sparsecal import SparsecalWarning
from sparsecal._calibration import count_device
from sparsecal._calibration.bins import LAYOUTS, new_table
from sparsecal._calibration.count_cuda import SOURCE, CudaCount, compile_cubin, macros

CPU = torch.device("cpu")
needs_nvrtc = pytest.mark.skipif(
    not (find_spec("cuda") and find_spec("cuda.bindings")), reason="needs cuda-bindings"
)


@needs_nvrtc
@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("dtype", LAYOUTS, ids=str)
def test_it_compiles(architecture, dtype):
    cubin = compile_cubin(SOURCE.read_text(), architecture, **macros(dtype))
    assert cubin.startswith(b"\x7fELF") and b".text.count" in cubin


@needs_nvrtc
def test_a_compiler_error_says_what_is_wrong():
    with pytest.raises(RuntimeError, match=r"INVALID_OPTION.*arch"):
        compile_cubin(SOURCE.read_text(), "sm_1", **macros(torch.float32))
    with pytest.raises(RuntimeError, match=r'COMPILATION.*"BITS" is undefined'):
        compile_cubin(SOURCE.read_text(), "sm_80")


def launch_on_the_fake_driver(folder):
    """Launch the emulated kernel through the real cuda-bindings and the driver of driver.cpp.

    This needs a process of its own, since a process can load only one libcuda.so.1.
    """
    build(Path(__file__).with_name("driver.cpp"), folder / "cuda.so", "-Wl,-soname,libcuda.so.1")
    fake_driver = ctypes.CDLL(folder / "cuda.so")
    last_launch = (ctypes.c_longlong * 4).in_dll(fake_driver, "last_launch")
    from cuda.bindings import driver

    gpu = SimpleNamespace(multi_processor_count=2, shared_memory_per_block_optin=64 << 10)
    streams = [0, 0x7F00_0000_1234]
    torch.cuda.get_device_properties = lambda _: gpu
    torch.cuda.get_device_capability = lambda _: (7, 5)
    torch._C._cuda_getCurrentRawStream = streams.__getitem__

    def context():
        return int(driver.cuCtxGetCurrent()[1])

    for dtype, shared_bins in (
        (torch.float32, 8192),
        (torch.bfloat16, 6144),
        (torch.float16, 16384),
    ):
        build_kernel(SOURCE, path := folder / f"{dtype}.so", **macros(dtype))
        emulated = ctypes.CDLL(path)
        for name, function in (("launch", emulated.launch), ("kernel", emulated.count)):
            slot = ctypes.c_void_p.in_dll(fake_driver, f"emulated_{name}")
            slot.value = ctypes.cast(function, ctypes.c_void_p).value

        driver.cuCtxSetCurrent(driver.CUcontext(100))  # This makes device 0 current on this thread.
        for device, stream in ((0, int(driver.CU_STREAM_LEGACY)), (1, streams[1])):
            count = count_device.checked(CudaCount(device, dtype), CPU, dtype)
            assert list(last_launch) == [100 + device, stream, 2, 4 * shared_bins]
            assert context() == 100

        x, tables = torch.randn(9, 40).to(dtype).T, [new_table(1, dtype, CPU) for _ in range(2)]
        group = -(torch.arange(40) % 2).int()
        with ThreadPoolExecutor(1) as new_thread:  # A new thread has no context.
            new_thread.submit(count, x, group, tables[0]).result()
            assert new_thread.submit(context).result() == 0
        count_device.count_torch(x, group, tables[1])
        assert torch.equal(*tables)
    with pytest.raises(RuntimeError, match="cuDeviceGet gave CUDA_ERROR_INVALID_DEVICE"):
        CudaCount(2, torch.float32)
    return "passed"


@needs_nvrtc
@pytest.mark.skipif(
    not HAS_COMPILER or sys.platform != "linux" or torch.version.cuda is not None,
    reason="needs g++, Linux, and a torch that does not load the real driver",
)
def test_launches_reach_the_driver_in_the_right_context_and_stream(tmp_path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        assert process.submit(launch_on_the_fake_driver, tmp_path).result() == "passed"


@pytest.fixture
def choose(monkeypatch):
    """Return a function from a device's type to the result and the warnings of `choose_count`.

    The device need not exist, since the self-test runs on the CPU.
    """
    checked = count_device.checked
    monkeypatch.setattr(count_device, "checked", lambda count, _, dtype: checked(count, CPU, dtype))
    monkeypatch.setattr(torch, "Stream", MagicMock())
    monkeypatch.setattr(torch.version, "hip", None)
    count_device._warn_once.cache_clear()

    def call(device_type):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", SparsecalWarning)
            uncached = count_device.choose_count.__wrapped__
            (count,) = {uncached(torch.device(device_type, 0), dtype) for dtype in LAYOUTS}
        return count, [str(warning.message) for warning in caught]

    return call


def test_a_kernel_that_passes_its_check_is_used_and_draws_no_random_number(choose, monkeypatch):
    def right(*arguments):
        count_device.count_torch(*arguments)

    monkeypatch.setattr("sparsecal._calibration.count_cuda.CudaCount", lambda *_: right)
    state = torch.get_rng_state()
    assert choose("cuda") == (right, [])
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda x, group: (x, None),
        lambda x, group: (x.nan_to_num(), group),
        lambda x, group: (x[:, :-1], group),
        lambda x, group: (x, None if group is None else group.clamp(max=0)),
    ],
    ids=["padding", "non-finite", "tail", "experts"],
)
def test_a_wrong_kernel_is_replaced_with_one_warning(choose, monkeypatch, corrupt):
    def wrong(x, group, table):
        count_device.count_torch(*corrupt(x, group), table)

    monkeypatch.setattr("sparsecal._calibration.count_cuda.CudaCount", lambda *_: wrong)
    count, (warning,) = choose("cuda")
    assert count is count_device.count_torch and "wrong" in warning


def test_missing_bindings_are_named_once(choose, monkeypatch):
    gpu = SimpleNamespace(multi_processor_count=2, shared_memory_per_block_optin=64 << 10)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    count, (warning,) = choose("cuda")
    assert count is count_device.count_torch and "cuda.bindings" in warning


def test_rocm_and_xpu_use_the_torch_path_and_mps_the_cpu_with_no_warning(choose, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert choose("cuda") == choose("xpu") == (count_device.count_torch, [])
    assert choose("mps") == (None, [])


@pytest.mark.parametrize("lacking", ["Stream", "histc"])
def test_a_device_that_lacks_an_operation_counts_on_the_cpu(choose, monkeypatch, lacking):
    monkeypatch.setattr(torch, lacking, MagicMock(side_effect=NotImplementedError(lacking)))
    count, (warning,) = choose("xpu")
    assert count is None and lacking in warning
