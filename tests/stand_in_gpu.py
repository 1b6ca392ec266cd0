"""A fake GPU for a CPU-only build of torch on Linux. Import this module before torch.

The first import compiles stand_in_gpu.cpp with g++. `model.cuda()` then gives ordinary tensors on
"cuda:0", which fail where those of a real GPU would: `.numpy()` raises, an operator that mixes them
with CPU tensors raises, and the process crashes if host code reads their addresses.

Operators really run on the CPU, and streams do nothing. CUDA C, Triton and CUDA graphs cannot run.
"""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

# The device has this many bytes of memory, unless a test sets less with `set_total_memory`.
ROOM = 1 << 36


def _load_library():
    """Build and load the device's allocator and operators, which must exist before torch loads."""
    assert "torch" not in sys.modules, "import stand_in_gpu first"
    torch_folder = Path(importlib.util.find_spec("torch").origin).parent
    source = Path(__file__).with_suffix(".cpp")
    key = hashlib.sha256(source.read_bytes() + (torch_folder / "version.py").read_bytes())
    built = Path(__file__).with_name("__pycache__") / f"stand_in_gpu_{key.hexdigest()[:12]}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=built.parent) as folder:
            flags = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{torch_folder}/include"]
            linking = [f"-L{torch_folder}/lib", "-ltorch_cpu", "-lc10"]
            linking += [f"-Wl,-rpath,{torch_folder}/lib", "-o", f"{folder}/built"]
            subprocess.run(["g++", *flags, source, *linking], check=True)
            Path(folder, "built").replace(built)
    library = ctypes.CDLL(str(built))
    library.stand_in_used.restype = ctypes.c_int64
    return library


_library, _total_memory = _load_library(), ROOM
# Otherwise transformers would fetch CUDA kernels from the Hub.
os.environ["USE_HUB_KERNELS"] = "NO"
# This hides NVIDIA's bindings, which torch's wheels for ROCm and for Windows lack too.
sys.modules["cuda.bindings"] = None

# transformers is imported before torch.cuda is patched, or it would query a real GPU as it loads.
import torch  # noqa: E402
import transformers.modeling_utils  # noqa: E402, F401


def set_total_memory(size):
    """Set the device's total memory, in bytes. An allocation beyond it raises OutOfMemoryError."""
    global _total_memory
    _total_memory = int(size)
    _library.stand_in_room(ctypes.c_int64(_total_memory))


# Each of these functions of torch.cuda is replaced by one that returns a constant.
_RETURN_VALUES = {
    **dict.fromkeys(["_lazy_init", "set_device", "synchronize", "empty_cache"]),
    **dict.fromkeys(["manual_seed_all", "manual_seed", "set_rng_state"]),
    **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
    **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
    **dict.fromkeys(["memory_reserved", "memory_allocated"], 0),
    "device_count": 1,
    "is_current_stream_capturing": False,
    "get_device_name": "a stand-in",
    "get_device_capability": (9, 0),
    "get_rng_state": torch.zeros(1, dtype=torch.uint8),
}
for _name, _value in _RETURN_VALUES.items():
    setattr(torch.cuda, _name, lambda *_, _value=_value, **__: _value)
torch._C._cuda_getDevice = lambda: 0
torch.cuda.mem_get_info = lambda *_: (_total_memory - _library.stand_in_used(), _total_memory)
torch.accelerator.get_memory_info = torch.cuda.mem_get_info
torch.accelerator.memory_reserved = torch.accelerator.memory_allocated = lambda *_: 0
torch.accelerator.empty_cache = lambda: None
torch.cuda.get_device_properties = lambda *_: SimpleNamespace(
    name="a stand-in",
    major=9,
    minor=0,
    total_memory=_total_memory,
    multi_processor_count=1,
    shared_memory_per_block_optin=49152,
    memory_clock_rate=10**6,
    memory_bus_width=1024,
)


def _clone(storage, clone_on_cpu=torch.UntypedStorage.clone):
    """Clone a storage through a tensor, since a CPU-only build cannot create a CUDA storage."""
    if storage.device.type != "cuda":
        return clone_on_cpu(storage)
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage).clone().untyped_storage()


torch.UntypedStorage.clone = _clone
# Unlike CUDA's histc, the CPU's accepts no integers, so the input is converted first.
_operators = torch.library.Library("aten", "IMPL")
_operators.impl("histc", lambda x, *limits: x.cpu().double().histc(*limits).to(x), "CUDA")
