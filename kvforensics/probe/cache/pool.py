"""An engine's pool, as its adapter describes it."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvforensics.events.runs import Array, to_runs
from kvforensics.probe.cache.layered import LayeredKV

_FEW_PAGES = 32  # for which a loop is faster than numpy
_MAX_RAW_SLOT_BYTES = 1 << 22


class UnknownLayout(Exception):
    """The kernel was given an index that is no slot."""


@dataclass(eq=False)
class KVPool:
    """The kernel finds slot `page * n + offset` at index `stride * n + offset`."""

    name: str
    slots: int
    page: int
    stride: int
    kv: Tensor | LayeredKV | None = None  # all layers' KV by the kernel's index; None if we are not to look
    trash: int = -1  # the slot that takes the writes nobody needs
    window: int = 0  # above 0, a ring of so many positions
    usable_slots: int = 0
    context_length: int = 0
    recurrent: bool = False  # a slot stands for all tokens up to its position
    number: int = 0

    @property
    def slot_bytes(self) -> int:
        return 0 if self.kv is None else math.prod(self.kv.shape[1:]) * self.kv.dtype.itemsize

    @property
    def has_raw(self) -> bool:
        """Whether its bytes may be copied out. A batch of full-size recurrent states would take gigabytes a step."""
        return 0 < self.slot_bytes <= _MAX_RAW_SLOT_BYTES

    def info(self) -> dict[str, Any]:
        info = {"name": self.name, "slots": self.slots, "page": self.page, "ring": self.window > 0}
        info |= {"usable_slots": self.usable_slots or self.slots, "context_length": self.context_length}
        if self.recurrent:
            info["recurrent"] = True
        if self.kv is not None:
            info |= {"dtype": str(self.kv.dtype).removeprefix("torch."), "shape": list(self.kv.shape[1:])}
            if self.kv.device.type == "cuda":  # NVML numbers devices unlike CUDA, but knows them by this
                info["gpu"] = f"GPU-{torch.cuda.get_device_properties(self.kv.device).uuid}"
        return info

    def slots_at(self, indices: Array) -> Array:
        slots = indices = indices.astype(np.int64, copy=False)
        if self.stride != self.page:
            pages, offsets = np.divmod(indices, self.stride)
            slots = pages * self.page + offsets
            if np.count_nonzero(offsets >= self.page):
                raise UnknownLayout
        # Seen as unsigned, a negative number is a huge one.
        if np.count_nonzero(slots.view(np.uint64) >= self.slots):
            raise UnknownLayout
        return slots

    def indices_of(self, slots: Array) -> Array:
        indices: Array = slots + slots // self.page * (self.stride - self.page)
        return indices

    def page_runs(self, pages: list[int] | Array) -> Array:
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
