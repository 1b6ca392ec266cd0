"""Builds a CUDA kernel with g++, so that it runs on CPU threads and can be tested with no GPU."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HAS_COMPILER = shutil.which("g++") is not None


def build(source, library, *flags):
    """Compile a C++ source file to a shared library."""
    standard = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["g++", *standard, *flags, "-x", "c++", source, "-o", library], check=True)


def build_kernel(source, library, **macros):
    """Compile a .cu file to a shared library, with emulate.h in place of CUDA."""
    defined = [f"-D{name}={value}" for name, value in macros.items()]
    build(source, library, "-include", Path(__file__).with_name("emulate.h"), *defined)


@cache
def emulated(source, name, **macros):
    """Return a function that is called like a `count_cuda.Kernel`, but with the CPU's addresses."""
    with tempfile.TemporaryDirectory() as folder:
        build_kernel(source, path := Path(folder) / "kernel.so", **macros)
        library = ctypes.CDLL(path)

    def launch(blocks, threads, *arguments):
        packed = (ctypes.c_longlong * 12)(*arguments)
        library.launch(getattr(library, name), blocks, 1, threads, packed)

    return launch
