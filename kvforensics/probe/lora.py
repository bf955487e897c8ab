"""Identifies a LoRA adapter by its weights, since an engine can reuse a name or an id for other weights."""

import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class LoraChecksums:
    def __init__(self, contents_of: Callable[[Any], tuple[object, list[Tensor]]]) -> None:
        """`contents_of` gives an adapter's settings, and its tensors in a fixed order."""
        self._contents_of = contents_of
        self._contexts: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()

    def context(self, adapter: Any) -> str | None:
        """The `context` of requests that use the adapter, or None if its weights are not in host memory.

        A CRC is enough to keep the weights private, as the collector stores only a keyed hash of a context.
        """
        if adapter is None:
            return None
        if adapter not in self._contexts:
            settings, tensors = self._contents_of(adapter)
            if tensors and all(tensor.is_cpu for tensor in tensors):
                self._contexts[adapter] = f"adapter {settings} {[zlib.crc32(host_bytes(part)) for part in tensors]}"
            else:
                self._contexts[adapter] = None
        return self._contexts[adapter]


def host_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().contiguous().flatten().view(torch.uint8).numpy().data
