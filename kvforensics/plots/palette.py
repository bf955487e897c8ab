"""A tenant's colour, which is the same in every picture of a capture."""

from collections.abc import Iterable

import numpy as np
from matplotlib.artist import Artist
from matplotlib.patches import Patch

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.results import Party, Request
from kvforensics.events.runs import Array
from kvforensics.plots.style import shorten

PALETTE = ("#0072b2", "#e69f00", "#009e73", "#7b52ab", "#56b4e9", "#8c6d31", "#9aa800", "#1b3a5c")
COLOURS = (*PALETTE, "#8c8c8c")
_OTHERS = len(PALETTE)


class Palette:
    """Gives indices into COLOURS, by tenant or, where none is known, by request. Those in findings come first."""

    def __init__(self, analysis: Analysis) -> None:
        self.noun = "tenant" if any(request.tenant is not None for request in analysis.requests) else "request"
        self.everyone = self._names(analysis.requests)
        findings = analysis.summary.findings
        involved = self._names(party for finding in findings for party in (finding.writer, finding.reader) if party)
        names = [name for name in dict.fromkeys(involved + self.everyone) if name is not None]
        self._indices: dict[str | None, int] = {name: index for index, name in enumerate(names[: len(PALETTE)])}
        self.used_indices = set(map(self.index, names + self.everyone))

    def _names(self, requests: Iterable[Party | Request]) -> list[str | None]:
        return list(dict.fromkeys(getattr(request, self.noun) for request in requests))

    def index(self, name: str | None) -> int:
        return self._indices.get(name, _OTHERS)

    def of(self, request: str | None, tenant: str | None) -> int:
        return self.index(tenant if self.noun == "tenant" else request)

    def by_number(self, stream: CheckedStream, requests: Array) -> Array:
        present = np.flatnonzero(np.bincount(requests.ravel()))
        indices = np.zeros(present[-1] + 1, np.uint8)
        indices[present] = [self.of(stream.name(request), stream.tenant(request)) for request in present.tolist()]
        return indices[requests]

    def legend_entries(self, indices: Iterable[int]) -> list[Artist]:
        labels = {index: f"{self.noun} {shorten(name, 1.5)}" for name, index in self._indices.items()}
        labels[_OTHERS] = f"other or unknown {self.noun}"
        return [Patch(facecolor=COLOURS[index], label=labels[index]) for index in sorted(set(indices))]
