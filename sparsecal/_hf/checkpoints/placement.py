"""Decides which device a model's weights go to, and in which dtype."""

import copy
from dataclasses import dataclass
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any

import torch

from sparsecal._errors import InputError
from sparsecal._machine import free_memory
from sparsecal._utils import one_line, parse_size, require

# The names that users give for dtypes.
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# A CPU has instructions for a 16-bit dtype if it has one of these capabilities, on x86 or on ARM.
_CPU_CAPABILITIES = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


@dataclass(frozen=True)
class Placement:
    """The user's choice of where and how to load a model.

    Attributes:
        dtype: A key of `DTYPES`, or "auto".
        device: A torch device. None takes the accelerator if there is one. "auto" spreads the
            model over all devices, and offloads to disk what does not fit.
        max_memory: With "auto", the most memory to use on each device, such as "8GB".
    """

    dtype: str = "auto"
    device: str | None = None
    max_memory: str | None = None

    @property
    def first_device(self) -> torch.device:
        """Return the device that gets the whole model, or with "auto" its first layers."""
        return _usable_device(None if self.device == "auto" else self.device)

    @property
    def max_bytes(self) -> int | None:
        return None if self.max_memory is None else parse_size(self.max_memory, "--max-memory")

    def fits(self, parameters: int, dtype: torch.dtype) -> bool:
        """Say whether memory holds that many parameters, with half as much again to work in."""
        return 1.5 * dtype.itemsize * parameters < (self.max_bytes or free_memory())

    def offloading(self) -> dict[str, Any]:
        """Return the options of `from_pretrained` for `--device auto`."""
        limits = require("accelerate.utils", "offload").get_max_memory()
        if self.max_memory:
            limits = dict.fromkeys(limits, self.max_bytes)
        if "cpu" in limits:
            # accelerate sees the whole host's memory, and not a container's limit.
            limits["cpu"] = min(limits["cpu"], free_memory())
        folder = _offload_directory().name
        return {"device_map": "auto", "max_memory": limits, "offload_folder": folder}


def is_emulated(dtype: torch.dtype) -> bool:
    """Say whether this CPU has no instructions for a dtype, which makes torch's matmuls slow."""
    available = torch.cpu.get_capabilities()
    return dtype in _CPU_CAPABILITIES and not any(map(available.get, _CPU_CAPABILITIES[dtype]))


def gpu_with_room(size: float) -> torch.device | None:
    """Return the current CUDA GPU if it has enough free memory.

    Args:
        size: The number of bytes that are needed.

    Returns:
        The device, or None if there is no GPU or too little of its memory is free.
    """
    has_room = torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > size
    return torch.device("cuda") if has_room else None


def copy_to_device(model: Any, device: torch.device | None) -> Any:
    """Copy a model from the CPU to a device, without a second copy of any weight on the CPU.

    Args:
        model: A transformers model, which stays where it is.
        device: The device of the copy, or None.

    Returns:
        The copy. If `device` is None or the model is not on the CPU, it is the model itself.
    """
    if device is None or model.device.type != "cpu":
        return model
    # `deepcopy` takes what is in its memo as already copied. The memo gets the parameters, and the
    # tensors that are plain attributes, as quantized weights are.
    attributes = (value for module in model.modules() for value in vars(module).values())
    memo = {id(value): value for value in attributes if torch.is_tensor(value)}
    for weight in model.parameters():
        memo[id(weight)] = torch.nn.Parameter(weight.detach().to(device), weight.requires_grad)
    return copy.deepcopy(model, memo).to(device)


def check_placement(placement: Placement) -> None:
    """Check the user's choice before any slow work starts.

    Args:
        placement: The choice.

    Raises:
        InputError: If the device cannot be used, or `max_memory` is invalid or does not apply.
    """
    if placement.max_bytes and placement.device != "auto":
        raise InputError("--max-memory needs --device auto")
    if placement.device != "auto":
        _usable_device(placement.device)


def _usable_device(name: str | None) -> torch.device:
    """Return the named device once it has held a tensor. None names the accelerator, or the CPU."""
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).cpu()
        return torch.device(name)
    except (RuntimeError, AssertionError, ImportError, ValueError) as error:
        raise InputError(f"cannot use --device {name}: {one_line(error)}") from error


@cache
def _offload_directory() -> TemporaryDirectory[str]:
    """Return the folder for offloaded weights. The cache keeps it until the process exits."""
    return TemporaryDirectory(prefix="sparsecal-offload-")
