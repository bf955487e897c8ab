"""Which weights decide a request's KV."""

from typing import Any

from torch import Tensor

from kvforensics.probe.lora import LoraChecksums


class Weights:
    def __init__(self, runner: Any) -> None:
        self._runner, self._adapters = runner, LoraChecksums(_parts)
        self.updates = 0

    def context(self, request: Any) -> str | None:
        """None if the request names an adapter whose weights are not at hand."""
        base = f"update {self.updates} " * bool(self.updates)
        if not request.lora_id:
            return base
        adapter = self._adapters.context(self._runner.lora_manager.loras.get(request.lora_id))
        return adapter and base + adapter


def _parts(adapter: Any) -> tuple[float, list[Tensor]]:
    groups = [layer.weights for layer in adapter.layers] + [adapter.embedding_layers, adapter.added_tokens_embeddings]
    return adapter.scaling, [group[name] for group in groups for name in sorted(group)]
