"""A LoRA adapter is known by its weights: its name and id are the engine's word."""

import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class LoraChecksums:
    def __init__(self, parts: Callable[[Any], tuple[object, list[Tensor]]]) -> None:
        """`parts` gives an adapter's settings, and its tensors in a fixed order."""
        self._parts = parts
        self._contexts: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()

    def context(self, adapter: Any) -> str | None:
        """Taken once, over the copy in host memory; None without one. It need not be secret: it is stored keyed."""
        if adapter is not None and adapter not in self._contexts:
            settings, tensors = self._parts(adapter)
            readable = tensors and all(each.is_cpu for each in tensors)
            sums = [zlib.crc32(host_bytes(each)) for each in tensors] if readable else None
            self._contexts[adapter] = f"adapter {settings} {sums}" if sums else None
        return None if adapter is None else self._contexts[adapter]


def host_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data
