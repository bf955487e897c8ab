"""A request's lineage in a few lines: neighbouring positions that came to it in the same way are one stretch."""

from dataclasses import dataclass, field

import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.requests.lineage import lineage
from kvforensics.analysis.results import Party, Runs


@dataclass(frozen=True)
class Piece:
    """Consecutive slots of a stretch, with the requests that claimed them last before it and first after."""

    slots: list[int]  # start and stop
    position: int | None
    before: Party | None
    after: Party | None


@dataclass(frozen=True)
class Use:
    pool: str
    claim: str  # "allocated", "shared" or "none"
    is_used: bool  # the rest of a page may never be written or read
    wrote: bool
    wrong_in: tuple[str, ...]  # the findings in which the request read wrong KV here
    exposed_in: tuple[str, ...]  # and those in which another request read its KV here


@dataclass
class Stretch:
    use: Use
    start: int | None  # positions
    stop: int | None
    pieces: list[Piece] = field(default_factory=list)

    @property
    def slots(self) -> Runs:
        runs: Runs = []
        for start, stop in (piece.slots for piece in self.pieces):
            if runs and runs[-1][1] == start:
                runs[-1][1] = stop
            else:
                runs.append([start, stop])
        return runs


def stretches(analysis: Analysis, number: int) -> list[Stretch]:
    """In the order in which the request got them, pool by pool."""
    own_reads = {finding.id for finding in analysis.summary.findings if finding.reader_number == number}
    table = lineage(analysis, number).astype(object)
    found: list[Stretch] = []
    latest: dict[tuple[Use, int | None], Stretch] = {}  # by the position that would continue it
    for row in table.where(pd.notna(table), None).to_dict("records"):
        wrong_in = tuple(finding for finding in row["findings"] if finding in own_reads and row["read"])
        exposed_in = tuple(finding for finding in row["findings"] if finding not in own_reads)
        use = Use(row["pool"], row["claim"], row["wrote"] or row["read"], row["wrote"], wrong_in, exposed_in)
        position = row["position"]
        stretch = latest.pop((use, position), None)
        if stretch is None:
            stretch = Stretch(use, position, position)
            found.append(stretch)
        stretch.stop = None if position is None else position + row["stop"] - row["start"]
        before, after = (Party(row[side], row[f"{side}_tenant"]) if row[side] else None for side in ("before", "after"))
        stretch.pieces.append(Piece([row["start"], row["stop"]], position, before, after))
        latest[use, stretch.stop] = stretch
    return found
