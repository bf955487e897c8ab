"""Which weights decide a request's KV. An adapter is known by its content: its name and id are the engine's word."""

import weakref
import zlib
from typing import Any

import torch


class Weights:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._adapters: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.updates = 0

    def context(self, request: Any) -> str | None:
        """None if the request names an adapter that is not loaded."""
        base = f"update {self.updates} " * bool(self.updates)
        if not request.lora_id:
            return base
        adapter = self._runner.lora_manager.loras.get(request.lora_id)
        if adapter is not None and adapter not in self._adapters:
            self._adapters[adapter] = _checksum(adapter)
        return None if adapter is None else base + self._adapters[adapter]


def _checksum(adapter: Any) -> str:
    """Once for each adapter, over its copy in host memory. It need not be secret: contexts are stored keyed."""
    groups = [layer.weights for layer in adapter.layers] + [adapter.embedding_layers, adapter.added_tokens_embeddings]
    sums = [
        zlib.crc32(group[name].detach().contiguous().view(torch.uint8).numpy())
        for group in groups
        for name in sorted(group)
    ]
    return f"adapter {adapter.scaling} {sums}"
