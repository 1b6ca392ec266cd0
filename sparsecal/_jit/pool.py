"""Keeps the threads together for a whole token, and deals short tasks out to them.

    team = new_team(threads)
    lead(team, _step, 1, (team, x))            # `_step(0, 1, team, x)` runs on this thread, and
    deal(team, _double_span, len(x), (x,))     # inside it, this is a `parallel_for`

A token has hundreds of tasks. Between two of its own loops, OpenMP puts its threads to sleep once
any second thread of the program has used torch, as in every server. Waking them then takes a third
of a small model's time. Here a thread that is late is not waited for: another does its share.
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
from sparsecal._jit.simd import element
from sparsecal._jit.threads import SPAN, launching, parallel_for
from sparsecal._jit.vectors import I32, Vectors

# A team is an array of these fields. `_LEFT` counts the task's shares that no thread has taken.
SIZE, _IS_OVER, _LEFT, _DONE, _SPAN, _FRAME, _COUNT, _SHARES, _FIELDS = range(9)
_SPINS = 32  # of a waiting thread, before it offers its core to any other that needs one
# A task is cut into up to this many shares for each thread. A fast core then takes more of them.
CHUNKS_PER_THREAD = 4

if sys.platform == "win32":
    _yield = ctypes.CDLL("kernel32").SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("sparsecal_yield", ctypes.cast(_yield, ctypes.c_void_p).value)


@intrinsic
def _read(_: Any, pool: Any, field: Any) -> Any:
    """A field, after which all is seen that its writer had written before it."""

    def generate(context: Any, builder: ir.IRBuilder, *call: Any) -> Any:
        return builder.load_atomic(element(context, builder, *call), "acquire", 8)

    return types.int64(pool, types.int64), generate


def _atomic(operation: str) -> Any:
    @intrinsic
    def change(_: Any, pool: Any, field: Any, value: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
            place = element(context, builder, signature, values)
            return builder.atomic_rmw(operation, place, values[2], "acq_rel")

        return types.int64(pool, types.int64, types.int64), generate

    return change


_add, _set = _atomic("add"), _atomic("xchg")  # each returns the field's earlier value


def emit_pause(builder: ir.IRBuilder, machine: str) -> None:
    """Slow a spinning thread down, which spares power and the memory that it watches."""
    if machine in ("x86_64", "amd64"):
        Vectors(builder, 1).call("llvm.x86.sse2.pause", ir.VoidType())
    elif machine in ("arm64", "aarch64"):  # most Arm cores ignore `yield`, and this barrier stalls
        Vectors(builder, 1).call("llvm.aarch64.isb", ir.VoidType(), I32(15))


@intrinsic
def _wait(_: Any, spins: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        emit_pause(builder, platform.machine().lower())
        rest = builder.urem(values[0], values[0].type(_SPINS))
        with builder.if_then(cgutils.is_null(builder, rest)):
            Vectors(builder, 1).call("sparsecal_yield", I32)
        return context.get_dummy_value()

    return types.none(types.int64), generate


@intrinsic
def _run_span(_: Any, span: Any, begin: Any, end: Any, frame: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], SPAN.as_pointer())
        builder.call(function, [*values[1:3], builder.inttoptr(values[3], cgutils.voidptr_t)])
        return context.get_dummy_value()

    return types.none(*[types.int64] * 4), generate


@helper
def new_pool(threads: int) -> np.ndarray:
    pool = np.zeros(_FIELDS, np.int64)
    pool[SIZE] = threads
    return pool


@helper(error_model="numpy")
def _take_shares(pool: np.ndarray) -> None:
    while _read(pool, _LEFT) > 0:
        left = _add(pool, _LEFT, -1)
        if left <= 0:  # another thread was quicker
            return
        # The task cannot end before this share has, so its fields stay as they are.
        count, shares = pool[_COUNT], pool[_SHARES]
        share = shares - left
        _run_span(pool[_SPAN], count * share // shares, count * (share + 1) // shares, pool[_FRAME])
        _add(pool, _DONE, 1)


@helper
def _be_member(begin: int, _: int, pool: np.ndarray, span: int, frame: int) -> None:
    if begin == 0:
        _run_span(span, 0, 1, frame)  # it keeps any error in its frame
        _set(pool, _IS_OVER, 1)
    spins = 0
    while not _read(pool, _IS_OVER):
        _take_shares(pool)
        spins += 1
        _wait(spins)


@helper
def _lead(pool: np.ndarray, _: int, span: int, frame: int) -> None:
    parallel_for(_be_member, pool[SIZE], (pool, span, frame))


@helper
def _deal(pool: np.ndarray, count: int, span: int, frame: int) -> None:
    shares, spins = min(CHUNKS_PER_THREAD * pool[SIZE], count), 0
    if shares == 1 or pool[SIZE] == 1:
        _run_span(span, 0, count, frame)
        return
    pool[_SPAN], pool[_FRAME], pool[_COUNT], pool[_SHARES] = span, frame, count, shares
    _set(pool, _DONE, 0)
    _set(pool, _LEFT, shares)
    _take_shares(pool)
    while _read(pool, _DONE) < shares:
        spins += 1
        _wait(spins)


def _through(start: Any) -> Callable[..., None]:
    """A `parallel_for` that takes a team first, and hands its task to `start`."""

    @intrinsic
    def run(typing: Any, pool: Any, task: Any, count: Any, arguments: Any) -> Any:
        given = pool, *[types.int64] * 3
        call = typing.resolve_value_type(start).get_call_type(typing, given, {})
        arguments, launch = launching(typing, task, arguments)

        def generate(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
            compiled = start.overloads[call.args]
            context.add_linking_libs([compiled.library])
            with launch(context, builder, values[3]) as pointers:
                addresses = (builder.ptrtoint(each, values[2].type) for each in pointers)
                own = [values[0], values[2], *addresses]
                context.call_internal(builder, compiled.fndesc, compiled.signature, own)
            return context.get_dummy_value()

        return types.none(pool, task, types.int64, arguments), generate

    return run


parallel_region, run_on_pool = _through(_lead), _through(_deal)
