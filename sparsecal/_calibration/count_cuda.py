"""Counts an input on an NVIDIA GPU, with one launch of the kernel in count_cuda.cu.

The kernel is compiled with NVRTC and launched with cuda-bindings. torch's CUDA wheels for Linux
install both, so users need no CUDA toolkit.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsecal._calibration.bins import LAYOUTS

SOURCE = Path(__file__).with_suffix(".cu")

# The kernel counts a range of bins in shared memory. This gives the number of those bins, and the
# magnitude at which they end. Values outside the range are counted just as exactly, only slower.
_SHARED_BINS = {
    torch.bfloat16: (6144, 2.0**16),  # These span 48 powers of two.
    torch.float32: (8192, 2.0**8),  # These span 32 powers of two.
    torch.float16: (22528, 2.0**7),  # These reach down to 0.
}
# This is the most threads that a block may have, and matches the kernel's launch bounds.
_THREADS = 1024
# A block with fewer values than this spends more time on its shared bins than on counting.
_MIN_BLOCK_VALUES = 16384
# From this many values on, a second block on each multiprocessor pays off.
_TWO_BLOCKS_VALUES = 1 << 23
# torch's default stream has the handle 0, which an environment variable of cuda-bindings can turn
# into another stream. This handle, CU_STREAM_LEGACY, always means the stream that torch means.
_DEFAULT_STREAM = 1


def macros(dtype: torch.dtype) -> dict[str, int]:
    """Return the macros that count_cuda.cu must be compiled with for this dtype."""
    layout = LAYOUTS[dtype]
    return {"BITS": 8 * dtype.itemsize, "SHIFT": layout.shift, "INFINITY_BITS": layout.infinity}


class CudaCount:
    """The counting function of one GPU and dtype. Making one compiles the kernel."""

    def __init__(self, device: int, dtype: torch.dtype) -> None:
        layout, gpu = LAYOUTS[dtype], torch.cuda.get_device_properties(device)
        size, top = _SHARED_BINS[dtype]
        top_bits = int(torch.tensor(top, dtype=dtype, device="cpu").view(layout.integer))
        size = min(size, gpu.shared_memory_per_block_optin // 4)  # type: ignore[attr-defined]
        self._shared_bins = (top_bits >> layout.shift) - size, size  # The first bin, and how many.
        self._multiprocessors = gpu.multi_processor_count
        self._launch = Kernel(SOURCE.read_text("utf-8"), "count", device, 4 * size, **macros(dtype))

    def __call__(self, x: Tensor, group: Tensor | None, table: Tensor) -> None:
        """Add the magnitudes of x to a table. count_device.py describes the arguments."""
        # A copy made here may be freed at once, since only later work on this stream can reuse it.
        x, size, in_features = x.contiguous(), x.numel(), x.shape[-1]
        if group is not None:
            group = group.to(x.device, torch.int64).contiguous()
        max_blocks = self._multiprocessors * (1 if size < _TWO_BLOCKS_VALUES else 2)
        blocks = min(max_blocks, 1 + size // _MIN_BLOCK_VALUES)
        addresses = x.data_ptr(), 0 if group is None else group.data_ptr(), table.data_ptr()
        sizes = size // in_features, in_features, table.shape[0]
        self._launch(blocks, _THREADS, *addresses, *sizes, *self._shared_bins)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function of cuda-bindings, check the status that it returns, and return its result."""
    returned = function(*arguments)
    if status := returned[0]:
        raise RuntimeError(f"{function.__name__} gave {status.name}")
    return returned[-1]


def ignore_captures() -> None:
    """Let this thread allocate memory and wait for events while another captures a graph.

    By default CUDA refuses such calls in every thread, and ends the capture with an error.
    """
    # torch's wheels for Windows do not install cuda-bindings.
    with suppress(ImportError):
        from cuda.bindings import driver

        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _call(driver.cuThreadExchangeStreamCaptureMode, relaxed)


@cache
def compile_cubin(source: str, architecture: str, **macros: int) -> bytes:
    """Compile CUDA C for an architecture such as "sm_90". This needs no GPU and no driver.

    The result is cached, so several GPUs of one architecture compile only once.
    """
    from cuda.bindings import nvrtc

    options = [f"-arch={architecture}", *(f"-D{name}={value}" for name, value in macros.items())]
    program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), list(map(str.encode, options)))
        if status:
            # NVRTC writes its results into the bytes objects that it is given.
            log = bytes(_call(nvrtc.nvrtcGetProgramLogSize, program))
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            reason = log.rstrip(b"\0").decode(errors="replace").strip()
            raise RuntimeError(f"NVRTC gave {status.name}: {reason}")
        cubin = bytes(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A CUDA kernel that is loaded on one device.

    Each of its parameters must take 8 bytes, as an address or a `long long` does. Any thread may
    launch it, whichever device is current in that thread. It runs on torch's current stream for its
    own device, and the host does not wait for it.
    """

    def __init__(self, source: str, name: str, device: int, shared_bytes: int, **macros: int):
        from cuda.bindings import driver

        major, minor = torch.cuda.get_device_capability(device)
        cubin = compile_cubin(source, f"sm_{major}{minor}", **macros)
        self._driver, self._device, self._shared_bytes = driver, device, shared_bytes
        _call(driver.cuInit, 0)
        # The primary context is the one in which torch keeps its memory and its streams.
        self._context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, device))
        module = self._call_in_context(driver.cuModuleLoadData, cubin)
        self._function = self._call_in_context(driver.cuModuleGetFunction, module, name.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self._call_in_context(driver.cuFuncSetAttribute, self._function, limit, shared_bytes)

    def __call__(self, blocks: int, threads: int, *arguments: int) -> None:
        """Launch the kernel on this many blocks, each with this many threads."""
        # torch.compile's own launches use this too. It is far cheaper than making a Stream object.
        stream = torch._C._cuda_getCurrentRawStream(self._device) or _DEFAULT_STREAM
        parameters = arguments, (ctypes.c_longlong,) * len(arguments)
        shape = blocks, 1, 1, threads, 1, 1, self._shared_bytes
        launch = self._driver.cuLaunchKernel
        self._call_in_context(launch, self._function, *shape, stream, parameters, 0)

    def _call_in_context(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of the driver in this device's context.

        The driver acts on the thread's current context, which may be none or another GPU's.
        """
        previous = _call(self._driver.cuCtxGetCurrent)
        if int(previous) == int(self._context):
            return _call(function, *arguments)
        try:
            _call(self._driver.cuCtxSetCurrent, self._context)
            return _call(function, *arguments)
        finally:
            self._driver.cuCtxSetCurrent(previous)
