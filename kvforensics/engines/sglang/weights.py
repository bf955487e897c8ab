"""Which weights decide a request's KV. An adapter is known by its content: its name and id are the engine's word."""

import weakref
import zlib
from typing import Any

import torch


class Weights:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._adapters: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
        self.updates = 0

    def context(self, request: Any) -> str | None:
        """None if the request names an adapter whose weights are not at hand."""
        base = f"update {self.updates} " * bool(self.updates)
        if not request.lora_id:
            return base
        adapter = self._runner.lora_manager.loras.get(request.lora_id)
        if adapter is None:
            return None
        if adapter not in self._adapters:
            self._adapters[adapter] = _checksum(adapter)
        checksum = self._adapters[adapter]
        return checksum and base + checksum


def _checksum(adapter: Any) -> str | None:
    """Once for each adapter, over its copy in host memory. It need not be secret: contexts are stored keyed."""
    groups = [layer.weights for layer in adapter.layers] + [adapter.embedding_layers, adapter.added_tokens_embeddings]
    tensors = [group[name] for group in groups for name in sorted(group)]
    if not tensors or not all(each.is_cpu for each in tensors):
        return None
    sums = [zlib.crc32(each.detach().contiguous().view(torch.uint8).numpy()) for each in tensors]
    return f"adapter {adapter.scaling} {sums}"
