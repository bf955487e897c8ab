"""Embeddings that a client sent in place of tokens. They are part of its context, whatever the cache's key says."""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from kvforensics.probe.lora import host_bytes


def embedding_digests(req: Any) -> list[tuple[int, int]] | None:
    """Each position that has an embedding, with its digest. None if some of the prompt cannot be read."""
    if req.multimodal_inputs is not None:
        return None
    digests: dict[int, int] = {}
    try:
        if req.input_embeds is not None:
            rows = torch.as_tensor(req.input_embeds, dtype=torch.float32)
            digests.update(_by_position(range(len(rows)), rows))
        if (overrides := req.positional_embed_overrides) is not None:
            digests.update(_by_position(overrides.positions, overrides.embeds))
    except (TypeError, ValueError):  # such as ragged rows from a client
        return None
    return sorted(digests.items())


def _by_position(positions: Iterable[int], rows: Any) -> dict[int, int]:
    if not isinstance(rows, Tensor) or not rows.is_cpu:
        raise TypeError("fetching them would make the engine wait for its device")
    return {int(position): _digest(row) for position, row in zip(positions, rows.float(), strict=True)}


def _digest(row: Tensor) -> int:
    return int.from_bytes(hashlib.sha256(host_bytes(row)).digest()[:8], "little", signed=True)
