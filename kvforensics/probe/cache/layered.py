"""KV that an engine keeps in separate tensors: one for each layer and each part of it, such as keys and values."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class LayeredKV:
    """Indexed by slot like one tensor. If the parts differ in shape, a slot's parts are flattened and concatenated."""

    def __init__(self, layers: Sequence[Sequence[Tensor]], dtype: torch.dtype, paged: Sequence[Tensor] = ()) -> None:
        """The tensors of `layers` are indexed by slot, and those of `paged` by page and then by offset."""
        self.parts = [part for layer in layers for part in layer]
        self.paged = paged
        self.dtype = dtype
        self.device = [*self.parts, *paged][0].device

        shapes = [part.shape[1:] for part in self.parts] + [part.shape[2:] for part in paged]
        self._same_shapes = len(set(shapes)) == 1
        if not self._same_shapes or (layers and paged):
            slot_shape: tuple[int, ...] = (sum(map(math.prod, shapes)),)
        elif paged:
            slot_shape = (len(paged), *shapes[0])
        else:
            slot_shape = (len(layers), len(layers[0]), *shapes[0])
        slot_counts = [len(part) for part in self.parts] + [math.prod(part.shape[:2]) for part in paged]
        self.shape = (min(slot_counts), *slot_shape)

    def gather_parts(self, slots: Tensor) -> Iterator[Tensor]:
        """These slots of each part in turn, in the part's own dtype."""
        for part in self.parts:
            yield part.index_select(0, slots)
        if self.paged:
            page_size = self.paged[0].shape[1]
            pages = slots // page_size
            offsets = slots % page_size
            for part in self.paged:
                yield part[pages, offsets]

    def __getitem__(self, slots: Tensor) -> Tensor:
        parts = list(self.gather_parts(slots))
        if not self._same_shapes:
            parts = [part.flatten(1) for part in parts]
        return torch.cat(parts, 1).flatten(1).view(self.dtype)  # engines store fp8 as uint8
