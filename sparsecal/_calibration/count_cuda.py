"""The count on an NVIDIA GPU: one launch of count_cuda.cu."""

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

# The window of bins that is counted in shared memory: (its size, the magnitude at which it ends).
# Values outside it are counted just as exactly, only slower.
_WINDOWS = {
    torch.bfloat16: (6144, 2.0**16),  # 48 octaves
    torch.float32: (8192, 2.0**8),  # 32 octaves
    torch.float16: (22528, 2.0**7),  # all from 0
}
_THREADS = 1024
_BLOCK_VALUES = 16384  # a block with fewer spends more on its window than on counting
_TWO_BLOCKS_VALUES = 1 << 23  # from here on, a second block on each processor pays


def macros(dtype: torch.dtype) -> dict[str, int]:
    """What count_cuda.cu needs to be defined."""
    layout = LAYOUTS[dtype]
    return {"BITS": 8 * dtype.itemsize, "SHIFT": layout.shift, "INFINITY_BITS": layout.infinity}


class CudaCount:
    """The count for one device and dtype. Making it compiles the kernel."""

    def __init__(self, device: int, dtype: torch.dtype) -> None:
        layout, card = LAYOUTS[dtype], torch.cuda.get_device_properties(device)
        size, top = _WINDOWS[dtype]
        top_bits = int(torch.tensor(top, dtype=dtype, device="cpu").view(layout.integer))
        size = min(size, card.shared_memory_per_block_optin // 4)  # type: ignore[attr-defined]
        self._window = (top_bits >> layout.shift) - size, size
        self._processors = card.multi_processor_count
        self._launch = Kernel(SOURCE.read_text("utf-8"), "count", device, 4 * size, **macros(dtype))

    def __call__(self, x: Tensor, group: Tensor | None, table: Tensor) -> None:
        # A copy made here may be freed at once: only later work on this stream can reuse it.
        x, size, width = x.contiguous(), x.numel(), x.shape[-1]
        if group is not None:
            group = group.to(x.device, torch.int64).contiguous()
        most = self._processors * (1 if size < _TWO_BLOCKS_VALUES else 2)
        grid = min(most, 1 + size // _BLOCK_VALUES), 1
        addresses = x.data_ptr(), 0 if group is None else group.data_ptr(), table.data_ptr()
        self._launch(
            grid, _THREADS, *addresses, size // width, width, table.shape[0], *self._window
        )


# Compiles and launches CUDA C with cuda-bindings and NVRTC.
# torch's CUDA wheels for Linux install both, so users need no CUDA toolkit.

# torch's default stream has the handle 0, which an environment variable of cuda-bindings can turn
# into another stream. This handle, CU_STREAM_LEGACY, always means the one that torch means.
_DEFAULT_STREAM = 1


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a function of cuda-bindings, each of which returns (status, [result])."""
    answer = function(*arguments)
    if answer[0]:
        raise RuntimeError(f"{function.__name__} gave {answer[0].name}")
    return answer[-1]


def ignore_captures() -> None:
    """Let this thread allocate memory and wait for events while another captures a graph.

    By default CUDA refuses such calls in every thread, and ends the capture with an error.
    """
    with suppress(ImportError):  # torch's wheels for Windows do not bring cuda-bindings
        from cuda.bindings import driver

        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _call(driver.cuThreadExchangeStreamCaptureMode, relaxed)


def compile_cubin(source: str, architecture: str, **macros: int) -> bytes:
    """Machine code for an architecture such as "sm_90". This needs no GPU and no driver."""
    return _compile(source, (f"-arch={architecture}", *(f"-D{k}={v}" for k, v in macros.items())))


@cache  # several devices of one kind share the work
def _compile(source: str, options: tuple[str, ...]) -> bytes:
    from cuda.bindings import nvrtc

    program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = bytes(_call(nvrtc.nvrtcGetProgramLogSize, program))  # filled in place
            _call(nvrtc.nvrtcGetProgramLog, program, log)
            reason = log.rstrip(b"\0").decode(errors="replace").strip()
            raise RuntimeError(f"NVRTC gave {status.name}: {reason}")
        cubin = bytes(_call(nvrtc.nvrtcGetCUBINSize, program))
        _call(nvrtc.nvrtcGetCUBIN, program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """One function on one device. Every parameter is 8 bytes wide: an address or a `long long`.

    Any thread may launch it, whichever device is current there. It runs on torch's current stream
    for its own device, and the host does not wait for it.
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

    def __call__(self, grid: tuple[int, int], threads: int, *arguments: int) -> None:
        # What torch.compile's own launches use: it is far cheaper than making a Stream object.
        stream = torch._C._cuda_getCurrentRawStream(self._device) or _DEFAULT_STREAM
        parameters = arguments, (ctypes.c_longlong,) * len(arguments)
        shape = *grid, 1, threads, 1, 1, self._shared_bytes
        launch = self._driver.cuLaunchKernel
        self._call_in_context(launch, self._function, *shape, stream, parameters, 0)

    def _call_in_context(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The driver acts on the thread's current context, which may be none or another GPU's."""
        previous = _call(self._driver.cuCtxGetCurrent)
        if int(previous) == int(self._context):
            return _call(function, *arguments)
        try:
            _call(self._driver.cuCtxSetCurrent, self._context)
            return _call(function, *arguments)
        finally:
            self._driver.cuCtxSetCurrent(previous)
