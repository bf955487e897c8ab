"""KV that an engine keeps in separate tensors: one for each layer and each part of it, such as keys and values."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


class LayeredKV:
    """Indexed by slot like one tensor. If the parts differ in shape, a slot's parts are flattened and concatenated."""

    def __init__(
        self, layers: Sequence[Sequence[Tensor]], dtype: torch.dtype, paged: Sequence[Tensor] = (), page_size: int = 0
    ) -> None:
        """The tensors of `layers` are indexed by slot, and those of `paged` by page and then by row.

        A paged part with fewer rows than `page_size` pools several tokens in each, as DeepSeek V4's compressed KV does.
        Such a row is written when its last token is computed, so it is in that token's slot. The others read as zeros.
        """
        self.parts = [part for layer in layers for part in layer]
        self.paged = paged
        self.dtype = dtype
        self.device = [*self.parts, *paged][0].device
        self.page_size = page_size or max((part.shape[1] for part in paged), default=1)
        if any(self.page_size % part.shape[1] for part in paged):
            raise ValueError("a page's tokens do not divide evenly among its rows")
        # Only every so many slots has any bytes.
        self.tokens_per_row = 1 if self.parts else math.gcd(*(self.page_size // part.shape[1] for part in paged))

        shapes = [part.shape[1:] for part in self.parts] + [part.shape[2:] for part in paged]
        self._same_shapes = len(set(shapes)) == 1
        if not self._same_shapes or (layers and paged):
            slot_shape: tuple[int, ...] = (sum(map(math.prod, shapes)),)
        elif paged:
            slot_shape = (len(paged), *shapes[0])
        else:
            slot_shape = (len(layers), len(layers[0]), *shapes[0])
        slot_counts = [len(part) for part in self.parts] + [len(part) * self.page_size for part in paged]
        self.shape = (min(slot_counts), *slot_shape)

    def gather_parts(self, slots: Tensor) -> Iterator[Tensor]:
        """These slots of each part in turn, in the part's own dtype."""
        for part in self.parts:
            yield part.index_select(0, slots)
        if self.paged:
            pages = slots // self.page_size
            offsets = slots % self.page_size
            for part in self.paged:
                tokens_per_row = self.page_size // part.shape[1]
                if tokens_per_row == 1:
                    yield part[pages, offsets]
                else:
                    rows = part[pages, offsets // tokens_per_row].contiguous()
                    is_not_last = (offsets + 1) % tokens_per_row != 0
                    rows.flatten(1).view(torch.uint8).masked_fill_(is_not_last[:, None], 0)
                    yield rows

    def __getitem__(self, slots: Tensor) -> Tensor:
        parts = list(self.gather_parts(slots))
        if not self._same_shapes:
            parts = [part.flatten(1) for part in parts]
        return torch.cat(parts, 1).flatten(1).view(self.dtype)  # engines store fp8 as uint8
