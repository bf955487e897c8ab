"""Compiling loops with Numba. Importing this takes a moment, so only the work on long captures does."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Loop = TypeVar("Loop", bound=Callable[..., Any])

# Numba's cache notices a change only to a loop's own file. Loops take code and constants from these as well.
_SHARED_SOURCES = ("compiling.py", "check/kernels.py", "check/page_summaries.py", "check/slot_columns.py")
_SOURCES_CRC = zlib.crc32(b"".join((Path(__file__).parent / name).read_bytes() for name in _SHARED_SOURCES))


def compiled(allocates: bool = False, **options: Any) -> Callable[[Loop], Loop]:
    """Compile at the first call, and cache the result. Unless a loop `allocates`, it counts no references to arrays."""

    def compile_lazily(loop: Loop) -> Loop:
        loop.__qualname__ += f"_{_SOURCES_CRC:08x}"  # names its file in the cache
        try:
            return cast(Loop, numba.njit(cache=True, _nrt=allocates, **options)(loop))
        except RuntimeError:  # there is no folder to cache it in
            return cast(Loop, numba.njit(_nrt=allocates, **options)(loop))

    return compile_lazily


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], function_type)
        builder.call(function, [address, int32(0), int32(2), int32(1)])  # for reading, into L2, as data

    return types.void(array, types.int64), generate


# In a compiled loop, start loading the item at a flat index. An index outside the array does no harm.
prefetch: Callable[[Any, int], None] = _prefetch
