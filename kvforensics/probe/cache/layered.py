"""KV that an engine keeps as one tensor for each layer and part."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class LayeredKV:
    """Indexed by slot like one tensor. Parts of one shape keep it; otherwise a slot's parts are laid end to end."""

    def __init__(self, layers: Sequence[Sequence[Tensor]], dtype: torch.dtype, paged: Sequence[Tensor] = ()) -> None:
        """`paged` are parts that are indexed by page and then by offset."""
        self.parts, self.paged = [part for layer in layers for part in layer], paged
        shapes = [part.shape[1:] for part in self.parts] + [part.shape[2:] for part in paged]
        row: tuple[int, ...] = (sum(map(math.prod, shapes)),)
        self._alike = len(set(shapes)) == 1
        if self._alike and not (layers and paged):
            row = (len(paged), *shapes[0]) if paged else (len(layers), len(layers[0]), *shapes[0])
        self.dtype, self.device = dtype, [*self.parts, *paged][0].device
        self.shape = (min([*map(len, self.parts), *(math.prod(part.shape[:2]) for part in paged)]), *row)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def by_part(self, slots: Tensor) -> Iterator[Tensor]:
        """These slots of each part in turn, in the type that it is stored as."""
        for part in self.parts:
            yield part.index_select(0, slots)
        if self.paged:
            pages, offsets = slots // self.paged[0].shape[1], slots % self.paged[0].shape[1]
            for part in self.paged:
                yield part[pages, offsets]

    def __getitem__(self, slots: Tensor) -> Tensor:
        rows = list(self.by_part(slots))
        joined = torch.cat(rows, 1).flatten(1) if self._alike else torch.cat([row.flatten(1) for row in rows], 1)
        # fp8 is stored as bytes.
        return joined.view(self.dtype)
