"""Embeddings that a client sent in place of tokens. They are part of its context, whatever the cache's key says."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kvforensics.probe.lora import host_bytes


def of(request: Any) -> list[tuple[int, int]] | None:
    """Each position that has an embedding, with its digest. None if some of the prompt cannot be read."""
    if request.multimodal_inputs is not None:
        return None
    digests: dict[int, int] = {}
    try:
        if request.input_embeds is not None:
            rows = torch.as_tensor(request.input_embeds, dtype=torch.float32)
            digests.update(_digests(range(len(rows)), rows))
        if (overrides := request.positional_embed_overrides) is not None:
            digests.update(_digests(overrides.positions, overrides.embeds))
    except (TypeError, ValueError):  # a client's ragged rows, too
        return None
    return sorted(digests.items())


def _digests(positions: Iterable[int], rows: Any) -> dict[int, int]:
    if not isinstance(rows, Tensor) or not rows.is_cpu:
        raise TypeError("fetching them would make the engine wait for its device")
    return {int(position): _digest(row) for position, row in zip(positions, rows.float(), strict=True)}


def _digest(row: Tensor) -> int:
    return int.from_bytes(hashlib.sha256(host_bytes(row)).digest()[:8], "little", signed=True)
