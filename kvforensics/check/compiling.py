"""Numba, as the compiled loops use it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, event, types
from numba.extending import intrinsic

from kvforensics.events.runs import Array

Loop = TypeVar("Loop", bound=Callable[..., Any])

_LINE_BYTES = 64
_LINES_AHEAD = 8
_RUNS_AHEAD = 4
_compiling = event.TimingListener()
event.register("numba:compiler_lock", _compiling)


def compiling_seconds() -> float:
    """So far, with loading what was compiled before."""
    return float(_compiling.duration) if _compiling.done else 0.0


def compiled(**options: Any) -> Callable[[Loop], Loop]:
    def compile_lazily(loop: Loop) -> Loop:
        try:
            return cast(Loop, numba.njit(cache=True, **options)(loop))
        except RuntimeError:  # there is no folder to cache it in
            return cast(Loop, numba.njit(**options)(loop))

    return compile_lazily


def _prefetch_call(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = cgutils.voidptr_t
        number = cgutils.int32_t
        prefetch = builder.module.declare_intrinsic(
            "llvm.prefetch", [pointer], ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        )
        # For reading, into every level of the data cache.
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), number(0), number(3), number(1)])

    return types.void(types.intp), generate


_prefetch = intrinsic(_prefetch_call)


@compiled(inline="always")
def span(runs: Array, index: int, column: Array) -> range:
    """A run's slots. Meanwhile the processor fetches a later run's part of the column, as pages lie far apart.

    They are unsigned, so that the compiler need not allow for negative indices and can use vector instructions.
    """
    if index + _RUNS_AHEAD < len(runs):
        start = runs[index + _RUNS_AHEAD, 0] * column.itemsize
        stop = runs[index + _RUNS_AHEAD, 1] * column.itemsize
        for offset in range(start, min(stop, start + _LINES_AHEAD * _LINE_BYTES), _LINE_BYTES):
            _prefetch(np.intp(column.ctypes.data) + offset)
    return range(np.uint64(runs[index, 0]), np.uint64(runs[index, 1]))
