"""Views of the tensors that a CUDA graph makes as it runs.

Graphs share one memory pool, in which each capture reuses what the last one has freed. References that kept those
tensors alive would make the pool grow with each batch size, by about a gigabyte for DeepSeek V4's tables.
"""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor


def borrowed(value: Any) -> Any:
    """A copy whose tensors own no memory. Read them right after the graph's replay, before another graph runs."""
    if isinstance(value, Tensor):
        storage = value.untyped_storage()
        unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), value.device, storage.nbytes())
        return value.new_empty(0).set_(unowned, value.storage_offset(), value.shape, value.stride())
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(borrowed, value))
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__"):
        duplicate = copy.copy(value)
        vars(duplicate).update({name: borrowed(field) for name, field in vars(value).items()})
        return duplicate
    return value
