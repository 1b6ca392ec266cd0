"""Where a model's weights go, and in which precision."""

import copy
from dataclasses import dataclass
from functools import cache
from tempfile import TemporaryDirectory
from typing import Any

import torch

from sparsecal._errors import InputError
from sparsecal._machine import free_memory
from sparsecal._utils import one_line, parse_size, require

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_FAST_WITH = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


@dataclass(frozen=True)
class Placement:
    dtype: str = "auto"
    device: str | None = None
    max_memory: str | None = None

    @property
    def first_device(self) -> torch.device:
        return _device(None if self.device == "auto" else self.device)

    @property
    def max_bytes(self) -> int | None:
        return None if self.max_memory is None else parse_size(self.max_memory, "--max-memory")

    def fits(self, parameters: int, dtype: torch.dtype) -> bool:
        """Whether memory holds that many weights, with half as much again to work in."""
        room = self.max_bytes or free_memory()
        return 1.5 * dtype.itemsize * parameters < room

    def offloading(self) -> dict[str, Any]:
        """The options of `from_pretrained` for --device auto."""
        rooms = require("accelerate.utils", "offload").get_max_memory()
        if self.max_memory:
            rooms = dict.fromkeys(rooms, self.max_bytes)
        if "cpu" in rooms:  # accelerate knows only the host's memory
            rooms["cpu"] = min(rooms["cpu"], free_memory())
        folder = _offload_directory().name
        return {"device_map": "auto", "max_memory": rooms, "offload_folder": folder}


def is_emulated(dtype: torch.dtype) -> bool:
    """Whether this CPU has no instructions for the dtype, which makes torch's products slow."""
    flags = torch.cpu.get_capabilities()
    return dtype in _FAST_WITH and not any(flags.get(flag) for flag in _FAST_WITH[dtype])


def gpu_with_room(size: float) -> torch.device | None:
    """A CUDA GPU that has so many bytes free, if there is one."""
    has_room = torch.cuda.is_available() and torch.cuda.mem_get_info()[0] > size
    return torch.device("cuda") if has_room else None


def copy_on(model: Any, device: torch.device | None) -> Any:
    """A copy of a CPU's model on that device, or else the model itself. No weight is held twice."""
    if device is None or model.device.type != "cpu":
        return model
    shared = {
        id(t): t for module in model.modules() for t in vars(module).values() if torch.is_tensor(t)
    }
    for weight in model.parameters():
        shared[id(weight)] = torch.nn.Parameter(weight.detach().to(device), weight.requires_grad)
    return copy.deepcopy(model, shared).to(device)


def check_placement(placement: Placement) -> None:
    if placement.max_bytes and placement.device != "auto":
        raise InputError("--max-memory needs --device auto")
    if placement.device != "auto":
        _device(placement.device)


def _device(name: str | None) -> torch.device:
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).cpu()
        return torch.device(name)
    except (RuntimeError, AssertionError, ImportError, ValueError) as error:
        raise InputError(f"cannot use --device {name}: {one_line(error)}") from error


@cache
def _offload_directory() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="sparsecal-offload-")  # removed at exit
