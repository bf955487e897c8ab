"""Triton's disk cache is keyed by a kernel's source and arguments, but not by constants from other modules."""

import zlib
from types import ModuleType


def layout_key(*modules: ModuleType) -> int:
    """A checksum of the modules' constants. As a constexpr argument, it keeps another release's binary from loading."""
    constants = [
        (name, value)
        for module in modules
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, int)
    ]
    return zlib.crc32(repr(constants).encode()) >> 1
