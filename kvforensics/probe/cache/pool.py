"""One of an engine's KV pools, as its adapter describes it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.position_shard import PositionShard
from kvforensics.events.raw_step import PoolShape
from kvforensics.events.runs import Array, to_runs
from kvforensics.probe.cache.layered import LayeredKV

_FEW_PAGES = 32  # up to here, a Python loop is faster than numpy
_MAX_RAW_SLOT_BYTES = 1 << 22


@dataclass(eq=False)
class KVPool:
    """A *slot* holds one token's KV, and events name slots. An *index* is what the attention kernel addresses it by.

    Slot `page * n + offset` has index `stride * n + offset`, so the two are equal unless pages are spaced apart.
    """

    name: str
    slots: int
    page: int  # slots in a page (vLLM's block size)
    stride: int
    kv: Tensor | LayeredKV | None = None  # all layers' KV by index; None if it must not be read
    trash: int = -1  # the slot that padding tokens write to
    window: int = 0  # if not 0, each request reuses a ring buffer of this many positions
    usable_slots: int = 0
    context_length: int = 0
    recurrent: bool = False  # a slot is a Mamba-like state, which covers all tokens up to its position
    shard: PositionShard | None = None  # if set, `kv` has rows only for this rank's slots
    number: int = 0  # set by `Probe.add_pool`

    @property
    def slot_bytes(self) -> int:
        return 0 if self.kv is None else math.prod(self.kv.shape[1:]) * self.kv.dtype.itemsize

    @property
    def can_copy_raw(self) -> bool:
        """Whether raw KV may be copied to the host. Full-size recurrent states would take gigabytes a step."""
        return 0 < self.slot_bytes <= _MAX_RAW_SLOT_BYTES

    def info(self) -> dict[str, Any]:
        info = {
            "name": self.name,
            "slots": self.slots,
            "page": self.page,
            "ring": self.window > 0,
            "usable_slots": self.usable_slots or self.slots,
            "context_length": self.context_length,
        }
        if self.recurrent:
            info["recurrent"] = True
        if isinstance(self.kv, LayeredKV) and self.kv.tokens_per_row > 1:
            info["tokens_per_row"] = self.kv.tokens_per_row
        if self.shard:
            info["position_shard"] = list(self.shard)
        if self.kv is not None:
            info["dtype"] = str(self.kv.dtype).removeprefix("torch.")
            info["shape"] = list(self.kv.shape[1:])
            if self.kv.device.type == "cuda":  # NVML and CUDA number devices differently, but agree on the UUID
                info["gpu"] = f"GPU-{torch.cuda.get_device_properties(self.kv.device).uuid}"
        return info

    @property
    def shape(self) -> PoolShape:
        return PoolShape(self.number, self.slots, self.page, self.stride, self.trash, self.window, self.shard)

    def slots_at(self, indices: Array) -> Array:
        return self.shape.slots_at(indices)

    def indices_of(self, slots: Array) -> Array:
        if self.shard:
            return self.shard.local(slots)
        if self.stride == self.page:
            return slots
        indices: Array = slots + slots // self.page * (self.stride - self.page)
        return indices

    def slots_of_pages(self, pages: Array) -> Array:
        return pages if self.page == 1 else (pages[:, None] * self.page + np.arange(self.page)).ravel()

    def page_runs(self, pages: Sequence[int] | Array) -> Array:
        """The slots of these pages, as `[start, stop)` runs."""
        if len(pages) > _FEW_PAGES:
            return to_runs(np.asarray(pages, np.int64)) * self.page
        bounds: list[int] = []
        for page in map(int, pages):
            start = page * self.page
            if bounds and bounds[-1] == start:
                bounds[-1] += self.page
            else:
                bounds += (start, start + self.page)
        return np.array(bounds, np.int64).reshape(-1, 2)
