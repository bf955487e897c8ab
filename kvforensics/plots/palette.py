"""A tenant's colour, which is the same in every picture of a capture."""

from collections.abc import Iterable
from itertools import chain

import numpy as np
from matplotlib.artist import Artist
from matplotlib.patches import Patch

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.events.runs import Array
from kvforensics.plots.style import label

PALETTE = ("#0072b2", "#e69f00", "#009e73", "#7b52ab", "#56b4e9", "#8c6d31", "#9aa800", "#1b3a5c")
OTHERS = "#8c8c8c"
COLOURS = (*PALETTE, OTHERS)


class Palette:
    """By tenant or, where none is known, by request. Those in findings come first, so the first ones get a colour."""

    def __init__(self, capture: Capture) -> None:
        requests = capture._requests
        self.noun = "tenant" if any(each["tenant"] is not None for each in requests) else "request"
        involved = (who for each in capture._summary["findings"] for who in (each["writer"], each["reader"]) if who)
        self._indices: dict[str | None, int] = {}
        for who in chain(involved, requests):
            if who[self.noun] is not None and len(self._indices) < len(PALETTE):
                self._indices.setdefault(who[self.noun], len(self._indices))
        has_others = any(each[self.noun] not in self._indices for each in requests)
        self.all = [*self._indices.values(), *[len(PALETTE)] * has_others]

    def index(self, name: str | None) -> int:
        """Into `COLOURS`."""
        return self._indices.get(name, len(PALETTE))

    def of(self, request: str | None, tenant: str | None) -> int:
        return self.index(tenant if self.noun == "tenant" else request)

    def by_number(self, part: CheckedStream, requests: Array) -> Array:
        present = np.flatnonzero(np.bincount(requests.ravel()))
        indices = np.zeros(present[-1] + 1, np.uint8)
        indices[present] = [self.of(part.name(each), part.tenant(each)) for each in present.tolist()]
        return indices[requests]

    def entries(self, indices: Iterable[int]) -> list[Artist]:
        names = [f"{self.noun} {label(name, 1.5)}" for name in self._indices]
        other = f"other or unknown {self.noun}"
        return [
            Patch(facecolor=COLOURS[index], label=names[index] if index < len(names) else other)
            for index in sorted(set(indices))
        ]
