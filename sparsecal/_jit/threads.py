"""Runs numba kernels on several threads: on torch's own pool, in a program that has torch.

    @helper
    def _double_span(begin, end, x, out):
        for i in range(begin, end):
            out[i] = 2 * x[i]

    @kernel
    def double(x, out):
        parallel_for(_double_span, len(x), (x, out))

`parallel_for(task, count, arguments)` can be called from compiled code only. It cuts
`range(count)` into at most one span for each thread, and returns once
`task(begin, end, *arguments)` has run for each. A count of 1 stays on the calling thread. For
scratch space per thread, let `count` be the number of parts and index the scratch by part.
A task must not raise: its error becomes a bare RuntimeError.

numba's `parallel=True` is not used, because its OpenMP layer aborts after a fork, its workqueue
layer aborts when two threads call it, and a second pool competes with torch's spinning workers.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import psutil
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sparsecal._machine import cpu_quota

_INDEX = ir.IntType(64)
# `ParallelFunc` and `torch_parallel_for` of torch's stable C interface, torch/csrc/stable/c/shim.h
SPAN = ir.FunctionType(ir.VoidType(), [_INDEX, _INDEX, cgutils.voidptr_t])
_LAUNCH = ir.FunctionType(
    ir.IntType(32), [_INDEX, _INDEX, _INDEX, SPAN.as_pointer(), cgutils.voidptr_t]
)


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


_CSpan = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_cores = cpu_quota() or min(psutil.cpu_count(logical=False) or 1, _allowed_cores())
_own_pool = ThreadPoolExecutor(thread_name_prefix="sparsecal-kernel", max_workers=1024)


@ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, _CSpan, ctypes.c_void_p)
def _launch_without_torch(begin: int, end: int, grain: int, span: Any, frame: int) -> int:
    """Python only starts the spans, which run without the GIL. The first stays on this thread."""
    parts = max(1, min((end - begin) // max(grain, 1), _cores))
    edges = [begin + (end - begin) * part // parts for part in range(parts + 1)]
    others = [_own_pool.submit(span, *edges[at : at + 2], frame) for at in range(1, parts)]
    span(edges[0], edges[1], frame)
    for other in others:
        other.result()
    return 0


_launcher = ctypes.cast(_launch_without_torch, ctypes.c_void_p)
_forked = ctypes.c_bool(False)
_torch: Any = None

# Kernels refer to both by name, not by address, and so can be cached on disk.
binding.add_symbol("sparsecal_launcher", ctypes.addressof(_launcher))
binding.add_symbol("sparsecal_forked", ctypes.addressof(_forked))


def share_threads_with(torch: Any) -> None:
    """Run all kernels on torch's pool from now on."""
    global _torch
    # Given a bare name, Windows answers with the DLL that torch has loaded, wherever pip or conda
    # put it. Elsewhere, a search from the extension module covers the libraries that it links to.
    library = ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)
    _torch, _launcher.value = torch, ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value


def use_threads(count: int | None) -> None:
    """For a program without torch. None leaves one for each core."""
    global _cores
    _cores = count or _cores


def thread_count() -> int:
    """As many as torch is told to use, or else the cores, but no more than a CPU quota allows."""
    threads = _torch.get_num_threads() if _torch else _cores
    return min(threads, cpu_quota() or threads)


if sys.platform != "win32":
    # A child inherits the pool but not its threads, and would wait for them forever.
    os.register_at_fork(after_in_child=lambda: setattr(_forked, "value", True))


def _define_span(context: Any, module: ir.Module, task: Any, frame_type: ir.Type) -> ir.Function:
    """The C callback: it unpacks a frame of (arguments, failed) and calls the compiled task."""
    span = ir.Function(module, SPAN, module.get_unique_name("span"))
    span.linkage = "internal"
    builder = ir.IRBuilder(span.append_basic_block())
    begin, end, pointer = span.args
    frame = builder.bitcast(pointer, frame_type.as_pointer())
    arguments = cgutils.unpack_tuple(builder, builder.load(cgutils.gep(builder, frame, 0, 0)))
    status, _ = context.call_internal_no_propagate(
        builder, task.fndesc, task.signature, [begin, end, *arguments]
    )
    with cgutils.if_unlikely(builder, status.is_error):
        builder.store(cgutils.true_byte, cgutils.gep(builder, frame, 0, 1))
    builder.ret_void()
    return span


def _borrowed(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: Any) -> ir.Value:
    """An array without its reference count, which the threads would contend for at every slice."""
    if not isinstance(kind, types.Array):
        return value
    array = context.make_array(kind)(context, builder, value)
    array.meminfo = array.meminfo.type(None)
    return array._getvalue()


def _raise_if(context: Any, builder: ir.IRBuilder, failed: ir.Value) -> None:
    with cgutils.if_unlikely(builder, cgutils.is_true(builder, failed)):
        context.call_conv.return_user_exc(builder, RuntimeError, ("a kernel's task failed",))


def launching(typing: Any, task: Any, arguments: Any) -> tuple[Any, Callable[..., Any]]:
    """The type of a task's arguments, and a block in which to write the code that runs it.

    The block gets a `SPAN` and the frame to call it with. After it, a task that failed raises.
    """
    arguments = types.Tuple([types.unliteral(argument) for argument in arguments])
    call = task.get_call_type(typing, (types.int64, types.int64, *arguments), {})

    @contextmanager
    def launch(context: Any, builder: ir.IRBuilder, given: ir.Value) -> Iterator[Any]:
        compiled = task.dispatcher.overloads[call.args]
        context.add_linking_libs([compiled.library])
        cast = [
            _borrowed(context, builder, context.cast(builder, value, have, want), want)
            for value, have, want in zip(
                cgutils.unpack_tuple(builder, given), arguments, call.args[2:], strict=True
            )
        ]
        packed = cgutils.make_anonymous_struct(builder, cast)
        contents = cgutils.make_anonymous_struct(builder, [packed, cgutils.false_byte])
        frame = cgutils.alloca_once_value(builder, contents)
        span = _define_span(context, builder.module, compiled, contents.type)
        yield span, builder.bitcast(frame, cgutils.voidptr_t)
        _raise_if(context, builder, builder.load(cgutils.gep(builder, frame, 0, 1)))

    return arguments, launch


@intrinsic
def parallel_for(typing: Any, task: Any, count: Any, arguments: Any) -> Any:
    """Run `task(begin, end, *arguments)` over spans that cover `range(count)`."""
    arguments, launch = launching(typing, task, arguments)

    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        (_, stop, given), module = values, builder.module

        def variable(name: str, kind: ir.Type) -> ir.Value:
            return module.globals.get(name) or ir.GlobalVariable(module, kind, name)

        start = builder.load(variable("sparsecal_launcher", _LAUNCH.as_pointer()))
        forked = variable("sparsecal_forked", cgutils.int8_t)
        # A launcher keeps to the calling thread when the grain covers the whole range.
        grain = builder.select(cgutils.is_true(builder, builder.load(forked)), stop, _INDEX(1))
        with launch(context, builder, given) as (span, frame):
            _raise_if(context, builder, builder.call(start, [_INDEX(0), stop, grain, span, frame]))
        return context.get_dummy_value()

    return types.none(task, types.int64, arguments), generate
