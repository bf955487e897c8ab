"""Triton's cache on disk knows a kernel by its source and its arguments, not by constants from other modules."""

import zlib
from types import ModuleType


def layout_key(*modules: ModuleType) -> int:
    """As a kernel's argument, this keeps one that was compiled for another release's layout from being used."""
    constants = [
        (name, value)
        for module in modules
        for name, value in vars(module).items()
        if name.isupper() and isinstance(value, int)
    ]
    return zlib.crc32(repr(constants).encode()) >> 1
