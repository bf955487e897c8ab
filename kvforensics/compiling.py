"""Compiling loops with Numba. Importing this takes a moment, so only the work on long captures does."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Loop = TypeVar("Loop", bound=Callable[..., Any])


def compiled(allocates: bool = False, **options: Any) -> Callable[[Loop], Loop]:
    """Compile at the first call, and cache the result. Unless a loop `allocates`, it counts no references to arrays."""

    def compile_lazily(loop: Loop) -> Loop:
        try:
            return cast(Loop, numba.njit(cache=True, _nrt=allocates, **options)(loop))
        except RuntimeError:  # there is no folder to cache it in
            return cast(Loop, numba.njit(_nrt=allocates, **options)(loop))

    return compile_lazily
