"""The two shapes in which a kernel gets its block table. Both are read where the engine keeps them."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

NO_INDEX = -(1 << 30)  # stands for what is no index at all; no offset within a page makes it one
MAX_INDEX = (1 << 31) - 1


class Extents(NamedTuple):
    """A request is listed from position `firsts` to `stops`. Position 0 would be at `origins`."""

    firsts: Tensor
    stops: Tensor
    origins: Tensor


class PagedBlockTable(NamedTuple):
    """One row of pages a request. Under a CUDA graph there are more rows, which are padding."""

    entries: Tensor
    page: int
    lengths: Tensor | None = None  # None where the kernel takes the scheduler's

    def extents(self, prefixes: Tensor, lengths: Tensor) -> Extents:
        stops = lengths if self.lengths is None else leading(self.lengths, len(lengths))
        origins = torch.arange(len(lengths), device=lengths.device) * self.entries.stride(0)
        return Extents(torch.zeros_like(stops), stops, origins)

    def indices(self, origins: Tensor, positions: Tensor) -> Tensor:
        pages = load_entries(self.entries, origins + positions // self.page * self.entries.stride(1))
        return pages * self.page + positions % self.page


class RaggedBlockTable(NamedTuple):
    """All requests' slots end to end. In a prefill step these may be only the prefixes: new KV bypasses the pool."""

    bounds: Tensor
    entries: Tensor
    # A window lists a tail: of what another lists, of what came before the step, or of the whole request.
    tail_of: "RaggedBlockTable | Literal['prefix', 'all'] | None" = None

    def extents(self, prefixes: Tensor, lengths: Tensor) -> Extents:
        bounds = leading(self.bounds, len(lengths) + 1)
        if isinstance(self.tail_of, str):
            stops = prefixes if self.tail_of == "prefix" else lengths
        else:
            stops = leading((self.tail_of or self).bounds, len(lengths) + 1).diff()
        return Extents(stops - bounds.diff(), stops, bounds[1:] - stops)

    def indices(self, origins: Tensor, positions: Tensor) -> Tensor:
        return load_entries(self.entries, origins + positions)


BlockTable = PagedBlockTable | RaggedBlockTable


def leading(vector: Tensor, count: int) -> Tensor:
    """So many values, with 0 for those that the vector lacks."""
    vector = vector[:count].long()
    return vector if len(vector) == count else torch.cat([vector, vector.new_zeros(count - len(vector))])


def reach(table: Tensor) -> int:
    """How many elements lie between a view's start and the end of its memory."""
    return table.untyped_storage().nbytes() // table.element_size() - int(table.storage_offset())


def load_entries(table: Tensor, places: Tensor) -> Tensor:
    """By address, as a kernel reads: a graph is captured with a view only as wide as its dummy batch needed.

    Every index is checked, as one out of range would abort the engine's device.
    """
    if (size := reach(table)) <= 0:
        return torch.full_like(places, NO_INDEX)
    inside = places.clamp(0, size - 1)
    values = table.as_strided((size,), (1,)).index_select(0, inside).long()
    return values.masked_fill_((inside != places) | (values > MAX_INDEX) | (values < 0), NO_INDEX)
