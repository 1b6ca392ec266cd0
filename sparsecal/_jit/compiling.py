"""The one way in which this package compiles a function with numba.

    @helper(fastmath={"reassoc"})
    def total(x): ...

    @kernel
    def mean(x): ...

Python calls a kernel, and only compiled code calls a helper. A kernel releases the GIL, and is
cached on disk, with its helpers, wherever numba finds a folder that it can write.

Ctrl-C raises KeyboardInterrupt in whatever Python code the main thread runs next. numba runs
Python code of its own in two places, and there it would lose the interrupt or turn it into a
SystemError. Both are closed here:

- Handing an array back to Python. So a kernel that Python calls returns numbers or nothing, and
  writes arrays through its arguments. It then always runs to its end, and leaves nothing half done.
- Compiling. So that happens on another thread, while the main thread only waits.
"""

import gc
import hashlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.core import types
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.extending import intrinsic

# Kernels call helpers across files, but numba's cache looks only at a kernel's own file.
_FILES = ("_jit/*.py", "_engine/*.py", "_calibration/bins.py")
_SOURCES = hashlib.sha256(
    b"".join(
        p.read_bytes() for each in _FILES for p in sorted(Path(__file__).parents[1].glob(each))
    )
).digest()


class _LabelledFiles:
    """A cache's files, in which each piece of machine code says what it was compiled from.

    numba writes its index first, and uses the names of old files again. After a full disk or a
    killed process, a new index would lead to an earlier release's code.
    """

    def __init__(self, files: Any) -> None:
        files._source_stamp = files._source_stamp, _SOURCES, numba.__version__
        self._files, self._label, self.flush = files, files._source_stamp, files.flush

    def save(self, key: Any, code: Any) -> None:
        self._files.save(key, ((self._label, key), code))

    def load(self, key: Any) -> Any:
        found = self._files.load(key)
        return found[1] if found and found[0] == (self._label, key) else None


class _Cache(FunctionCache):
    _cache_file: Any

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _LabelledFiles(self._cache_file)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk costs only the next start its time
            super().save_overload(signature, compiled)


@cache
def _explain_the_wait() -> None:
    logging.getLogger("sparsecal").warning(
        "sparsecal is compiling its kernels for this CPU. That takes some seconds, and they "
        "are kept for later runs."
    )


class _KernelCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        _explain_the_wait()
        # Compiling makes millions of objects, and each collection would also walk all of torch's.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


class _Unfinished(JITCodeLibrary):
    """Code that is only ever linked into other code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):
    """Leaves optimising and machine code to the kernel, which halves the time to compile.

    numba would do both for each function, and again inside each of its callers.
    """

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        state = self.state
        state.library = _Unfinished(state.targetctx.codegen(), function.__qualname__)
        state.flags.no_compile = state.flags.no_cpython_wrapper = True
        compiled = super().compile_extra(function)
        # numba files it under a built-in function. This one is unique, and refuses any argument.
        key = object().__dir__
        compiled.target_context.insert_user_function(key, compiled.fndesc, [compiled.library])
        return compiled._replace(entry_point=key)


def _is_plain(kind: Any) -> bool:
    if isinstance(kind, types.BaseAnonymousTuple):
        return all(map(_is_plain, kind))
    return isinstance(kind, (types.Number, types.Boolean, types.NoneType))


def _compile_for_python(dispatcher: Any, *arguments: Any) -> Any:
    """Stands in for the method that numba calls when Python passes a kernel new types."""
    compile_: Callable[[], Any] = partial(
        type(dispatcher)._compile_for_args, dispatcher, *arguments
    )
    if threading.current_thread() is threading.main_thread():
        # The RuntimeError is that of a Python that is exiting, and starts no more threads.
        with ThreadPoolExecutor(1, "sparsecal-compile") as pool, suppress(RuntimeError):
            compile_ = pool.submit(compile_).result
    compiled = compile_()
    for signature in dispatcher.nopython_signatures:
        if not _is_plain(signature.return_type):
            raise TypeError(
                f"{dispatcher.__name__} returns {signature.return_type}, but a kernel that Python "
                "calls may return only numbers: pass it an array to fill"
            )
    return compiled


_jit = partial(numba.njit, nogil=True, no_cfunc_wrapper=True)


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile a function on its first call. The options are those of `numba.njit`."""
    if function is None:
        return partial(kernel, **options)
    dispatcher = _jit(pipeline_class=_KernelCompiler, **options)(function)
    with suppress(RuntimeError):  # numba has found no folder that it can write
        dispatcher._cache = _Cache(function)
    dispatcher._compile_for_args = partial(_compile_for_python, dispatcher)
    return dispatcher


def helper(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """As `kernel`, for a function that Python never calls."""
    if function is None:
        return partial(helper, **options)
    return _jit(pipeline_class=_HelperCompiler, **options)(function)


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """An integer address as a pointer to the elements of `like`, for `numba.carray`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.int64, like), generate
