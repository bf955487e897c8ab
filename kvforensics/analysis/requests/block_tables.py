"""Block tables, rebuilt from their recorded changes."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.dataframe import frame
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.errors import BadInput
from kvforensics.events.model import NO_NUMBERS, Event, Kind
from kvforensics.events.runs import Array, count, expand, grown

NO_SLOT = -1


class RebuiltTable:
    """One request's slot for each position, in one pool."""

    def __init__(self) -> None:
        self.slots: Array = NO_NUMBERS

    def update(self, event: Event) -> None:
        slots = expand(event.runs)
        self.slots = grown(self.slots, event.at + len(slots), NO_SLOT)
        self.slots[event.at : event.at + len(slots)] = slots

    def entries(self, first: int = 0, stop: int | None = None) -> tuple[Array, Array]:
        """The positions in a range that have a slot, and those slots."""
        positions = first + np.flatnonzero(self.slots[first:stop] != NO_SLOT)
        return positions, self.slots[positions]


def tables_and_reads(stream: CheckedStream, request: int) -> Iterator[Event]:
    """The request's TABLE and READ events, including those that its decode steps stand for."""
    for event in stream.near(request, (Kind.TABLE, Kind.READ, Kind.DECODE)):
        if event.request == request and event.kind in (Kind.TABLE, Kind.READ):
            yield event


def block_table(analysis: Analysis, request: str | int, step: int | None) -> pd.DataFrame:
    ranks = analysis.index.on_each_rank(analysis.index.resolve(request))
    return pd.concat([_table_on_rank(stream, local, step) for stream, local in ranks], ignore_index=True)


def _table_on_rank(stream: CheckedStream, request: int, step: int | None) -> pd.DataFrame:
    tables: dict[int, RebuiltTable] = defaultdict(RebuiltTable)
    last_steps: dict[int, int] = {}  # by pool
    last_events: dict[int, list[Event]] = {}  # of that step
    read_count = 0
    for event in tables_and_reads(stream, request):
        event_step = event.step or read_count + 1  # where events carry no step, each read is one
        if step is not None and event_step > step:
            break
        if last_steps.get(event.pool) != event_step:
            last_steps[event.pool] = event_step
            last_events[event.pool] = []
        last_events[event.pool].append(event)
        if event.kind == Kind.TABLE:
            tables[event.pool].update(event)
        else:
            read_count += 1
    if step is not None and not last_steps:
        raise BadInput(f"request {stream.name(request)!r} had no table by step {step}; leave the step out for its last")
    if not last_steps:
        return frame([], "pool step position slot page read").astype({"slot": int, "page": int, "read": bool})

    frames = []
    for pool, events in last_events.items():
        read = [np.arange(event.at, event.stop) for event in events if event.kind == Kind.READ]
        updated = [event.at + np.arange(count(event.runs)) for event in events if event.kind == Kind.TABLE]
        positions, slots = tables[pool].entries()
        current = np.isin(positions, np.concatenate(read + updated))
        columns = {
            "pool": stream.pool_names[pool],
            "step": last_steps[pool],
            "position": positions[current],
            "slot": slots[current],
            "page": slots[current] // stream.results.pools[pool].info["page"],
            "read": np.isin(positions[current], np.concatenate([NO_NUMBERS, *read])),
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)
