"""A stand-in GPU for a CPU-only torch on Linux. Import it before torch. It needs g++, once.

`model.cuda()` then gives plain tensors on "cuda:0". As on a GPU, `.numpy()` raises, so does an
operator that mixes them with a CPU's, and the host crashes if it reads their addresses. Operators
run on the CPU, and streams do nothing. It runs no CUDA C, no Triton and no graph.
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

ROOM = 1 << 36  # bytes of memory, until a test sets less


def _load_library():
    """Build the device's allocator and operators, which must be there as torch loads."""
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


_library, _room = _load_library(), ROOM
os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers would fetch CUDA kernels from the Hub
sys.modules["cuda.bindings"] = None  # as with torch's wheels for ROCm or Windows

import torch  # noqa: E402
import transformers.modeling_utils  # noqa: E402, F401 (it asks for a real GPU while it loads)


def set_room(size):
    global _room
    _library.stand_in_room(ctypes.c_int64(_room := int(size)))


_ANSWERS = {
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
for _name, _answer in _ANSWERS.items():
    setattr(torch.cuda, _name, lambda *_, _answer=_answer, **__: _answer)
torch._C._cuda_getDevice = lambda: 0
torch.cuda.mem_get_info = lambda *_: (_room - _library.stand_in_used(), _room)
torch.accelerator.get_memory_info = torch.cuda.mem_get_info
torch.accelerator.memory_reserved = torch.accelerator.memory_allocated = lambda *_: 0
torch.accelerator.empty_cache = lambda: None
torch.cuda.get_device_properties = lambda *_: SimpleNamespace(
    name="a stand-in",
    major=9,
    minor=0,
    total_memory=_room,
    multi_processor_count=1,
    shared_memory_per_block_optin=49152,
    memory_clock_rate=10**6,
    memory_bus_width=1024,
)


def _clone(storage, on_host=torch.UntypedStorage.clone):
    """A CPU-only build cannot make a storage by its device's name."""
    if storage.device.type != "cuda":
        return on_host(storage)
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage).clone().untyped_storage()


torch.UntypedStorage.clone = _clone
_operators = torch.library.Library("aten", "IMPL")  # The CPU's histc takes no integers.
_operators.impl("histc", lambda x, *limits: x.cpu().double().histc(*limits).to(x), "CUDA")
