"""Runs numba kernels on several threads, using torch's thread pool if the program has torch.

    @helper
    def _double_span(begin, end, x, out):
        for i in range(begin, end):
            out[i] = 2 * x[i]

    @kernel
    def double(x, out):
        parallel_for(_double_span, len(x), (x, out))

numba's `parallel=True` is not used, for three reasons. Its OpenMP layer aborts after a fork, its
workqueue layer aborts when two threads call it, and a second pool would compete with torch's
spinning workers.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import psutil
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sparsecal._jit.vectors import I32, I64
from sparsecal._machine import cpu_quota

# These are the types of `ParallelFunc` and `torch_parallel_for` in torch's stable C interface
# (torch/csrc/stable/c/shim.h): `callback(begin, end, frame)`, and
# `launcher(begin, end, grain, callback, frame)`. The frame holds the task's arguments.
CALLBACK = ir.FunctionType(ir.VoidType(), [I64, I64, cgutils.voidptr_t])
_LAUNCHER = ir.FunctionType(I32, [I64, I64, I64, CALLBACK.as_pointer(), cgutils.voidptr_t])
_CCallback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


# A program without torch runs its kernels on this many threads, from this executor. The executor
# starts threads only on demand, so its high limit costs nothing.
_threads = cpu_quota() or min(psutil.cpu_count(logical=False) or 1, _allowed_cores())
_executor = ThreadPoolExecutor(thread_name_prefix="sparsecal-kernel", max_workers=1024)


@ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, _CCallback, ctypes.c_void_p)
def _launch_without_torch(begin: int, end: int, grain: int, callback: Any, frame: int) -> int:
    """Do the work of `torch_parallel_for` with Python's threads.

    Python only starts the spans, which then run without the GIL. The first runs on this thread.
    """
    spans = max(1, min((end - begin) // max(grain, 1), _threads))
    edges = [begin + (end - begin) * index // spans for index in range(spans + 1)]
    futures = [_executor.submit(callback, *span, frame) for span in pairwise(edges[1:])]
    callback(edges[0], edges[1], frame)
    for future in futures:
        future.result()
    return 0


_launcher = ctypes.cast(_launch_without_torch, ctypes.c_void_p)
_forked = ctypes.c_bool(False)
_torch: Any = None

# Kernels refer to these two variables by name. With an address, they could not be cached on disk.
binding.add_symbol("sparsecal_launcher", ctypes.addressof(_launcher))
binding.add_symbol("sparsecal_forked", ctypes.addressof(_forked))


def share_threads_with(torch: Any) -> None:
    """Run all later kernels on torch's thread pool.

    Args:
        torch: The torch module. The caller passes it in, since this package must load without it.
    """
    global _torch
    # Given a bare name, Windows returns the DLL that torch has loaded, wherever pip or conda put
    # it. Elsewhere, a symbol lookup in the extension module covers the libraries that it links to.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    _torch, _launcher.value = torch, ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value


def use_threads(count: int | None) -> None:
    """Set the number of threads for a program that has no torch.

    Args:
        count: The number of threads. None keeps the current number, by default one per core.
    """
    global _threads
    _threads = count or _threads


def thread_count() -> int:
    """Return the number of threads that a kernel should use.

    Returns:
        torch's setting, or that of `use_threads` without torch, capped at any CPU quota.
    """
    threads = _torch.get_num_threads() if _torch else _threads
    return min(threads, cpu_quota() or threads)


if sys.platform != "win32":
    # A forked child inherits the pool but not its threads, and would wait for them forever.
    os.register_at_fork(after_in_child=lambda: setattr(_forked, "value", True))


def _define_callback(context: Any, module: ir.Module, task: Any, frame_type: Any) -> ir.Function:
    """Define a `CALLBACK` that calls a compiled task, given a frame of (arguments, has failed)."""
    callback = ir.Function(module, CALLBACK, module.get_unique_name("callback"))
    callback.linkage = "internal"
    builder = ir.IRBuilder(callback.append_basic_block())
    begin, end, pointer = callback.args
    frame = builder.bitcast(pointer, frame_type.as_pointer())
    arguments = cgutils.unpack_tuple(builder, builder.load(cgutils.gep(builder, frame, 0, 0)))
    status, _ = context.call_internal_no_propagate(
        builder, task.fndesc, task.signature, [begin, end, *arguments]
    )
    with cgutils.if_unlikely(builder, status.is_error):
        builder.store(cgutils.true_byte, cgutils.gep(builder, frame, 0, 1))
    builder.ret_void()
    return callback


def _borrow(context: Any, builder: ir.IRBuilder, value: ir.Value, numba_type: Any) -> ir.Value:
    """Strip an array of its reference count, which the threads would contend for at every slice."""
    if not isinstance(numba_type, types.Array):
        return value
    array = context.make_array(numba_type)(context, builder, value)
    array.meminfo = array.meminfo.type(None)
    return array._getvalue()


def _raise_if(context: Any, builder: ir.IRBuilder, failed: ir.Value) -> None:
    with cgutils.if_unlikely(builder, cgutils.is_true(builder, failed)):
        context.call_conv.return_user_exc(builder, RuntimeError, ("a kernel's task failed",))


def prepare_task(typing: Any, task: Any, arguments: Any) -> tuple[Any, Callable[..., Any]]:
    """Compile a task for the types of its arguments, on behalf of an intrinsic that runs it.

    Args:
        typing: numba's typing context.
        task: The numba type of a helper that takes `(begin, end, *arguments)`.
        arguments: The numba type of the tuple of arguments.

    Returns:
        The tuple's type without literals, and a context manager for the intrinsic's code generator.
        The context manager takes `(context, builder, the tuple's LLVM value)`, and yields a
        `CALLBACK` and the frame to call it with. On exit, it emits code that raises if the task
        has failed.
    """
    arguments = types.Tuple([types.unliteral(argument) for argument in arguments])
    call = task.get_call_type(typing, (types.int64, types.int64, *arguments), {})

    @contextmanager
    def wrap_task(context: Any, builder: ir.IRBuilder, argument_tuple: ir.Value) -> Iterator[Any]:
        compiled = task.dispatcher.overloads[call.args]
        context.add_linking_libs([compiled.library])
        values = cgutils.unpack_tuple(builder, argument_tuple)
        borrowed = [
            _borrow(context, builder, context.cast(builder, value, from_type, to_type), to_type)
            for value, from_type, to_type in zip(values, arguments, call.args[2:], strict=True)
        ]
        packed = cgutils.make_anonymous_struct(builder, borrowed)
        contents = cgutils.make_anonymous_struct(builder, [packed, cgutils.false_byte])
        frame = cgutils.alloca_once_value(builder, contents)
        callback = _define_callback(context, builder.module, compiled, contents.type)
        yield callback, builder.bitcast(frame, cgutils.voidptr_t)
        _raise_if(context, builder, builder.load(cgutils.gep(builder, frame, 0, 1)))

    return arguments, wrap_task


@intrinsic
def parallel_for(typing: Any, task: Any, count: Any, arguments: Any) -> Any:
    """Cut `range(count)` into at most one span per thread, and run a task on each span.

    Only compiled code can call this. It returns when every span is done.

    Args:
        task: A helper that takes `(begin, end, *arguments)`. It should not raise.
        count: The length of the range. A count of 1 stays on the calling thread. For scratch space
            per thread, let `count` be the number of parts, and index the scratch space by part.
        arguments: A tuple of the task's other arguments.

    Raises:
        RuntimeError: If the task raises. The original error is lost.
    """
    arguments, wrap_task = prepare_task(typing, task, arguments)

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        (_, end, argument_tuple), module = args, builder.module

        def global_variable(name: str, llvm_type: ir.Type) -> ir.Value:
            return module.globals.get(name) or ir.GlobalVariable(module, llvm_type, name)

        launch = builder.load(global_variable("sparsecal_launcher", _LAUNCHER.as_pointer()))
        forked = global_variable("sparsecal_forked", cgutils.int8_t)
        # A launcher stays on the calling thread when the grain covers the whole range.
        grain = builder.select(cgutils.is_true(builder, builder.load(forked)), end, I64(1))
        with wrap_task(context, builder, argument_tuple) as (callback, frame):
            _raise_if(context, builder, builder.call(launch, [I64(0), end, grain, callback, frame]))

    return types.none(task, types.int64, arguments), codegen
