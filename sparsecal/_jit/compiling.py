"""The two decorators through which this package compiles functions with numba.

    @helper(fastmath={"reassoc"})
    def total(x): ...

    @kernel
    def mean(x): ...

Python calls a kernel, and only compiled code calls a helper. A kernel releases the GIL. It is
cached on disk together with its helpers, if numba finds a folder that it can write to.

Ctrl-C raises KeyboardInterrupt in whatever Python code the main thread runs next. numba runs
Python code of its own in two places, where it would lose the interrupt or turn it into a
SystemError. This module avoids both:

- Returning an array to Python. A kernel may therefore return only numbers or None, and must write
  arrays through its arguments. Such a kernel always runs to its end, and leaves nothing half done.
- Compiling. It therefore happens on another thread, while the main thread only waits.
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

# Kernels call helpers in other files, but numba's cache notices changes only in a kernel's own
# file. The cache key therefore includes a hash of every file whose helpers another file calls.
_PACKAGE = Path(__file__).parents[1]
_HELPER_GLOBS = ("_jit/*.py", "_engine/*.py", "_calibration/bins.py")
_HELPER_FILES = [path for pattern in _HELPER_GLOBS for path in sorted(_PACKAGE.glob(pattern))]
_SOURCE_HASH = hashlib.sha256(b"".join(map(Path.read_bytes, _HELPER_FILES))).digest()


class _StampedCacheFiles:
    """Wraps numba's cache files, and stamps each piece of machine code with its source's version.

    numba writes its index before the code, and reuses the names of old files. Without the stamp, a
    full disk or a killed process could leave a new index that points to an earlier release's code.
    """

    def __init__(self, files: Any) -> None:
        files._source_stamp = files._source_stamp, _SOURCE_HASH, numba.__version__
        self._files, self._stamp, self.flush = files, files._source_stamp, files.flush

    def save(self, key: Any, code: Any) -> None:
        self._files.save(key, ((self._stamp, key), code))

    def load(self, key: Any) -> Any:
        entry = self._files.load(key)
        return entry[1] if entry and entry[0] == (self._stamp, key) else None


class _KernelCache(FunctionCache):
    """numba's disk cache for one kernel, made safe against stale code and a full disk."""

    _cache_file: Any

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _StampedCacheFiles(self._cache_file)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        # If the disk is full, the only harm is that the next process compiles again.
        with suppress(OSError):
            super().save_overload(signature, compiled)


@cache
def _announce_compilation() -> None:
    """Tell the user why the program pauses, once per process."""
    logging.getLogger("sparsecal").warning(
        "sparsecal is compiling kernels that it has not used on this CPU before. This takes a few "
        "seconds for calibration and half a minute for decoding. Each is compiled only once."
    )


class _KernelCompiler(Compiler):
    """numba's compiler, with a notice to the user and with garbage collection paused."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        _announce_compilation()
        # Compiling creates millions of objects, and every garbage collection that they trigger
        # would also walk all of torch's objects.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


class _LinkOnlyLibrary(JITCodeLibrary):
    """LLVM code that is only ever linked into other code, and so needs no machine code itself."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):
    """A compiler that leaves optimization and code generation to the calling kernel.

    numba would do both for each helper, and again inside each of the helper's callers. Skipping
    them halves the time to compile.
    """

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        state = self.state
        state.library = _LinkOnlyLibrary(state.targetctx.codegen(), function.__qualname__)
        state.flags.no_compile = state.flags.no_cpython_wrapper = True
        compiled = super().compile_extra(function)
        # numba registers compiled code under its entry point, which must be a built-in function.
        # This method of a new object is unique, and raises if Python calls it with any argument.
        key = object().__dir__
        compiled.target_context.insert_user_function(key, compiled.fndesc, [compiled.library])
        return compiled._replace(entry_point=key)


def _holds_only_numbers(numba_type: Any) -> bool:
    if isinstance(numba_type, types.BaseAnonymousTuple):
        return all(map(_holds_only_numbers, numba_type))
    return isinstance(numba_type, (types.Number, types.Boolean, types.NoneType))


def _compile_for_args(dispatcher: Any, *args: Any) -> Any:
    """Compile a kernel off the main thread, and check its return type.

    This replaces the method that numba calls when Python passes a kernel arguments of new types.
    """
    get_compiled: Callable[[], Any] = partial(type(dispatcher)._compile_for_args, dispatcher, *args)
    if threading.current_thread() is threading.main_thread():
        # An interpreter that is exiting raises RuntimeError instead of starting a thread. The
        # kernel is then compiled on this thread.
        with ThreadPoolExecutor(1, "sparsecal-compile") as pool, suppress(RuntimeError):
            get_compiled = pool.submit(get_compiled).result
    compiled = get_compiled()
    for signature in dispatcher.nopython_signatures:
        if not _holds_only_numbers(signature.return_type):
            raise TypeError(
                f"{dispatcher.__name__} returns {signature.return_type}, but a kernel that Python "
                "calls may return only numbers: pass it an array to fill"
            )
    return compiled


_jit = partial(numba.njit, nogil=True, no_cfunc_wrapper=True)


def kernel(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Decorate a function that Python calls, so that it is compiled on its first call.

    Args:
        function: A function that returns only numbers or None.
        **options: Options for `numba.njit`.

    Returns:
        numba's dispatcher for the function, or a decorator if only options were given.
    """
    if function is None:
        return partial(kernel, **options)
    dispatcher = _jit(pipeline_class=_KernelCompiler, **options)(function)
    # numba raises RuntimeError if it finds no writable folder. The kernel then has no disk cache.
    with suppress(RuntimeError):
        dispatcher._cache = _KernelCache(function)
    dispatcher._compile_for_args = partial(_compile_for_args, dispatcher)
    return dispatcher


def helper(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Decorate a function that only kernels and other helpers call.

    Args:
        function: The function to compile into its callers. It may return arrays.
        **options: Options for `numba.njit`.

    Returns:
        numba's dispatcher for the function, or a decorator if only options were given.
    """
    if function is None:
        return partial(helper, **options)
    return _jit(pipeline_class=_HelperCompiler, **options)(function)


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """Cast an integer address to a typed pointer, in compiled code.

    Args:
        address: The address of the first element.
        like: Any array of the elements' dtype. Only its type is used.

    Returns:
        A pointer that `numba.carray` can wrap as an array.
    """

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(like.dtype)(types.int64, like), codegen
