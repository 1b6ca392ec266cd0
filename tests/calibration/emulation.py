"""Builds a .cu file for CPU threads, with g++."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

HAS_COMPILER = shutil.which("g++") is not None


def build(source, library, *flags):
    standard = ["-std=c++20", "-O1", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["g++", *standard, *flags, "-x", "c++", source, "-o", library], check=True)


def build_kernel(source, library, **macros):
    defined = [f"-D{name}={value}" for name, value in macros.items()]
    build(source, library, "-include", Path(__file__).with_name("emulate.h"), *defined)


@cache
def emulated(source, name, **macros):
    """A function that is called like an `nvrtc.Kernel`, with addresses in the CPU's memory."""
    with tempfile.TemporaryDirectory() as folder:
        build_kernel(source, path := Path(folder) / "kernel.so", **macros)
        library = ctypes.CDLL(path)

    def launch(grid, threads, *arguments):
        library.launch(getattr(library, name), *grid, threads, (ctypes.c_longlong * 12)(*arguments))

    return launch
