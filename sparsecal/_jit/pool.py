"""A thread pool for compiled code, whose threads stay awake for a whole token.

    pool = new_pool(threads)
    parallel_region(pool, _step, 1, (pool, x))

This calls `_step(0, 1, pool, x)` on the calling thread, while the other threads spin and wait for
tasks. Inside `_step`, this spreads one task over them, in the way that `parallel_for` does:

    run_on_pool(pool, _double_span, len(x), (x,))

Decoding one token takes hundreds of short tasks, and `parallel_for` is too slow for those. Once any
second thread of the program has used torch, as in every server, OpenMP puts its threads to sleep
between two loops. Waking them then takes a third of a small model's time. This pool also never
waits for a thread that is late to start, because another thread takes that thread's chunks.
"""

import ctypes
import platform
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from sparsecal._jit.compiling import helper
from sparsecal._jit.simd import element_pointer
from sparsecal._jit.threads import CALLBACK, parallel_for, prepare_task
from sparsecal._jit.vectors import I32, Vectors

# A pool is an int64 array with these fields:
#   THREADS     the number of threads, including the calling thread
#   _IS_OVER    1 once the parallel region has ended
#   _UNCLAIMED  the number of the current task's chunks that no thread has taken yet
#   _FINISHED   the number of its chunks that are done
#   _CALLBACK   the address of the task's `CALLBACK`
#   _FRAME      the address of the task's arguments
#   _COUNT      the length of the task's range
#   _CHUNKS     the number of chunks that the range is cut into
THREADS, _IS_OVER, _UNCLAIMED, _FINISHED, _CALLBACK, _FRAME, _COUNT, _CHUNKS, _FIELDS = range(9)
# A waiting thread spins this often before it offers its core to any other thread that needs one.
_SPINS_PER_YIELD = 32
# A task is cut into up to this many chunks per thread, so that a fast core can take more of them.
CHUNKS_PER_THREAD = 4

if sys.platform == "win32":
    _yield = ctypes.CDLL("kernel32").SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("sparsecal_yield", ctypes.cast(_yield, ctypes.c_void_p).value)


@intrinsic
def _atomic_load(_: Any, pool: Any, field: Any) -> Any:
    """Read a field. Everything that its writer had written earlier is then visible too."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        return builder.load_atomic(element_pointer(context, builder, signature, args), "acquire", 8)

    return types.int64(pool, types.int64), codegen


def _atomic_update(operation: str) -> Any:
    """Return an intrinsic that applies an atomic operation to a field and returns its old value."""

    @intrinsic
    def update(_: Any, pool: Any, field: Any, value: Any) -> Any:
        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            address = element_pointer(context, builder, signature, args)
            return builder.atomic_rmw(operation, address, args[2], "acq_rel")

        return types.int64(pool, types.int64, types.int64), codegen

    return update


_atomic_add, _atomic_store = _atomic_update("add"), _atomic_update("xchg")


def emit_pause(builder: ir.IRBuilder, machine: str) -> None:
    """Emit an instruction that slows a spinning thread, which saves power and memory traffic."""
    if machine in ("x86_64", "amd64"):
        Vectors(builder, 1).call("llvm.x86.sse2.pause", ir.VoidType())
    elif machine in ("arm64", "aarch64"):
        # Most Arm cores ignore the `yield` instruction, but this barrier does stall them.
        Vectors(builder, 1).call("llvm.aarch64.isb", ir.VoidType(), I32(15))


@intrinsic
def _spin(_: Any, spins: Any) -> Any:
    """Pause briefly, and yield the core if `spins` is a multiple of `_SPINS_PER_YIELD`."""

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        emit_pause(builder, platform.machine().lower())
        remainder = builder.urem(args[0], args[0].type(_SPINS_PER_YIELD))
        with builder.if_then(cgutils.is_null(builder, remainder)):
            Vectors(builder, 1).call("sparsecal_yield", I32)

    return types.none(types.int64), codegen


@intrinsic
def _call(_: Any, callback: Any, begin: Any, end: Any, frame: Any) -> Any:
    """Call the `CALLBACK` at an address, which runs its task on `range(begin, end)`."""

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
        function = builder.inttoptr(args[0], CALLBACK.as_pointer())
        builder.call(function, [*args[1:3], builder.inttoptr(args[3], cgutils.voidptr_t)])

    return types.none(*[types.int64] * 4), codegen


@helper
def new_pool(threads: int) -> np.ndarray:
    """Create the shared state of a thread pool. No thread starts before `parallel_region`.

    Args:
        threads: The number of threads. A pool of one runs every task on the calling thread, and
            needs no parallel region.

    Returns:
        The pool, which serves at most one parallel region.
    """
    pool = np.zeros(_FIELDS, np.int64)
    pool[THREADS] = threads
    return pool


@helper(error_model="numpy")
def _run_chunks(pool: np.ndarray) -> None:
    """Claim and run chunks of the current task until none is left."""
    while _atomic_load(pool, _UNCLAIMED) > 0:
        unclaimed = _atomic_add(pool, _UNCLAIMED, -1)
        if unclaimed <= 0:  # Another thread claimed the last chunk first.
            return
        # The task cannot end before this chunk does, so its fields are safe to read.
        count, chunks = pool[_COUNT], pool[_CHUNKS]
        chunk = chunks - unclaimed
        _call(pool[_CALLBACK], count * chunk // chunks, count * (chunk + 1) // chunks, pool[_FRAME])
        _atomic_add(pool, _FINISHED, 1)


@helper
def _thread_main(thread: int, _: int, pool: np.ndarray, callback: int, frame: int) -> None:
    """Run the region's body on thread 0, and run chunks on the other threads until it ends."""
    if thread == 0:
        # The callback records any error in its frame, so the other threads are always released.
        _call(callback, 0, 1, frame)
        _atomic_store(pool, _IS_OVER, 1)
    spins = 0
    while not _atomic_load(pool, _IS_OVER):
        _run_chunks(pool)
        spins += 1
        _spin(spins)


@helper
def _start_region(pool: np.ndarray, _: int, callback: int, frame: int) -> None:
    """Start the pool's threads, and return when the region's body has ended."""
    parallel_for(_thread_main, pool[THREADS], (pool, callback, frame))


@helper
def _run_task(pool: np.ndarray, count: int, callback: int, frame: int) -> None:
    """Publish a task to the pool, help to run its chunks, and wait until all of them are done."""
    chunks, spins = min(CHUNKS_PER_THREAD * pool[THREADS], count), 0
    if chunks == 1 or pool[THREADS] == 1:
        _call(callback, 0, count, frame)
        return
    pool[_CALLBACK], pool[_FRAME], pool[_COUNT], pool[_CHUNKS] = callback, frame, count, chunks
    _atomic_store(pool, _FINISHED, 0)
    _atomic_store(pool, _UNCLAIMED, chunks)
    _run_chunks(pool)
    while _atomic_load(pool, _FINISHED) < chunks:
        spins += 1
        _spin(spins)


def _task_intrinsic(runner: Any) -> Callable[..., None]:
    """Return an intrinsic with the parameters `(pool, task, count, arguments)`.

    The intrinsic wraps the task and its arguments as `parallel_for` does, and then calls
    `runner(pool, count, the callback's address, the frame's address)`.
    """

    @intrinsic
    def run(typing: Any, pool: Any, task: Any, count: Any, arguments: Any) -> Any:
        runner_types = pool, *[types.int64] * 3
        call = typing.resolve_value_type(runner).get_call_type(typing, runner_types, {})
        arguments, wrap_task = prepare_task(typing, task, arguments)

        def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> None:
            compiled = runner.overloads[call.args]
            context.add_linking_libs([compiled.library])
            with wrap_task(context, builder, args[3]) as pointers:
                addresses = (builder.ptrtoint(pointer, args[2].type) for pointer in pointers)
                runner_args = [args[0], args[2], *addresses]
                context.call_internal(builder, compiled.fndesc, compiled.signature, runner_args)

        return types.none(pool, task, types.int64, arguments), codegen

    return run


parallel_region, run_on_pool = _task_intrinsic(_start_region), _task_intrinsic(_run_task)
