"""The two shapes in which a kernel gets its block table. Each is spread out to one slot a position."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor


class Spread(NamedTuple):
    """A request's entries are the kernel's from position `firsts` to `stops`, and mean nothing elsewhere."""

    entries: Tensor
    firsts: Tensor
    stops: Tensor


class Paged(NamedTuple):
    """One row of pages a request. Under a CUDA graph there are more rows, which are padding."""

    table: Tensor
    page: int
    lengths: Tensor | None = None  # None where the kernel takes the scheduler's

    def spread(self, positions: Tensor, prefixes: Tensor, lengths: Tensor) -> Spread:
        starts = torch.arange(len(lengths), device=lengths.device)[:, None] * self.table.stride(0)
        pages = _at(self.table, starts + positions // self.page * self.table.stride(1))
        stops = lengths if self.lengths is None else self.lengths[: len(lengths)].long()
        return Spread(pages * self.page + positions % self.page, torch.zeros_like(stops), stops)


class Packed(NamedTuple):
    """All requests' slots end to end. In a prefill step these may be only the prefixes: new KV bypasses the pool."""

    bounds: Tensor
    slots: Tensor
    # A window lists a tail: of what another lists, or of what came before the step.
    tail_of: "Packed | Literal['prefix'] | None" = None

    def _counts(self, requests: int) -> Tensor:
        return self.bounds[: requests + 1].long().diff()

    def spread(self, positions: Tensor, prefixes: Tensor, lengths: Tensor) -> Spread:
        stops = prefixes if isinstance(self.tail_of, str) else (self.tail_of or self)._counts(len(lengths))
        firsts = stops - self._counts(len(lengths))
        places = (self.bounds[: len(lengths)] - firsts)[:, None] + positions
        return Spread(_at(self.slots, places), firsts, stops)


Listing = Paged | Packed


def _at(table: Tensor, places: Tensor) -> Tensor:
    """By address, as a kernel reads: a graph is captured with a view only as wide as its dummy batch needed.

    What lies past the table's memory is -1, which is no slot.
    """
    size = table.untyped_storage().nbytes() // table.element_size() - int(table.storage_offset())
    if size <= 0:
        return torch.full_like(places, -1)
    return table.as_strided((size,), (1,)).take(places.clamp(0, size - 1)).long().masked_fill_(places >= size, -1)


def overlaid(rows: Tensor, firsts: Tensor, prefixes: Tensor, stops: Tensor, listings: list[Listing]) -> Spread:
    """The scheduler's rows, with each entry that a kernel has otherwise. Shapes are fixed, so nothing waits."""
    positions, entries, lengths = torch.arange(rows.shape[1], device=rows.device), rows, stops
    for listing in listings:
        its = listing.spread(positions, prefixes, lengths)
        differs = (its.entries != rows) & (positions >= its.firsts[:, None]) & (positions < its.stops[:, None])
        entries = torch.where(differs, its.entries, entries)
        firsts, stops = torch.maximum(firsts, its.firsts), torch.maximum(stops, its.stops)
    stops = stops.clamp(max=rows.shape[1])
    return Spread(entries, torch.minimum(firsts, stops), stops)
