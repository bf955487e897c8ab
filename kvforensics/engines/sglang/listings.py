"""The two shapes in which a kernel gets its block table. Each is spread out to one slot a position."""

from typing import NamedTuple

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

    def spread(self, positions: Tensor, lengths: Tensor) -> Spread:
        pages = self.table[: len(lengths)]
        if not pages.shape[1]:
            return _nothing(positions, lengths)
        entries = pages.index_select(1, (positions // self.page).clamp_(max=pages.shape[1] - 1)).long()
        stops = lengths if self.lengths is None else self.lengths[: len(lengths)].long()
        return Spread(entries * self.page + positions % self.page, torch.zeros_like(stops), stops)


class Packed(NamedTuple):
    """All requests' slots end to end. In a prefill step these may be only the prefixes: new KV bypasses the pool."""

    bounds: Tensor
    slots: Tensor
    ends_with: "Packed | None" = None  # for a window, which lists the tail of what this other one does

    def _counts(self, requests: int) -> Tensor:
        return self.bounds[: requests + 1].long().diff()

    def spread(self, positions: Tensor, lengths: Tensor) -> Spread:
        if not len(self.slots):
            return _nothing(positions, lengths)
        stops = (self.ends_with or self)._counts(len(lengths))
        firsts = stops - self._counts(len(lengths))
        places = (self.bounds[: len(lengths)] - firsts)[:, None] + positions
        return Spread(self.slots.take(places.clamp_(0, len(self.slots) - 1)).long(), firsts, stops)


Listing = Paged | Packed


def _nothing(positions: Tensor, lengths: Tensor) -> Spread:
    none = torch.zeros_like(lengths)
    return Spread(positions.expand(len(lengths), -1), none, none)


def overlaid(rows: Tensor, firsts: Tensor, stops: Tensor, listings: list[Listing]) -> Spread:
    """The scheduler's rows, with each entry that a kernel has otherwise. Shapes are fixed, so nothing waits."""
    positions, entries, lengths = torch.arange(rows.shape[1], device=rows.device), rows, stops
    for listing in listings:
        its = listing.spread(positions, lengths)
        differs = (its.entries != rows) & (positions >= its.firsts[:, None]) & (positions < its.stops[:, None])
        entries = torch.where(differs, its.entries, entries)
        firsts, stops = torch.maximum(firsts, its.firsts), torch.maximum(stops, its.stops)
    stops = stops.clamp(max=rows.shape[1])
    return Spread(entries, torch.minimum(firsts, stops), stops)
