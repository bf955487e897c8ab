"""Embeddings that a client sent in place of tokens. They are part of its context, whatever the cache's key says."""

from typing import Any

import torch
from torch import Tensor

from kvforensics.engines.content_digest import digest
from kvforensics.engines.sglang.sent_inputs import sent_with


def embedding_digests(req: Any) -> dict[int, int] | None:
    """By each position that has an embedding, its digest. None if some of them cannot be read."""
    digests: dict[int, int] = {}
    try:
        if req.input_embeds is not None:
            digests.update(enumerate(row_digests(torch.as_tensor(req.input_embeds, dtype=torch.float32))))
        if (overrides := req.positional_embed_overrides) is not None:
            rows = sent_with(req).overrides or row_digests(overrides.embeds)
            digests.update(zip(map(int, overrides.positions), rows, strict=True))
    except (TypeError, ValueError):  # such as ragged rows from a client
        return None
    return digests


def row_digests(rows: Any) -> list[int]:
    if not isinstance(rows, Tensor) or not rows.is_cpu:
        raise TypeError("fetching them would make the engine wait for its device")
    return [digest(row) for row in rows.float()]
