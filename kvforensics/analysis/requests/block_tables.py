"""Block tables, rebuilt from their recorded changes."""

import numpy as np
import pandas as pd

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.views.frames import frame
from kvforensics.errors import BadInput
from kvforensics.events.model import NO_NUMBERS, Event, Kind
from kvforensics.events.runs import Array, expand, grown

NO_SLOT = -1
TABLES_AND_READS = (Kind.TABLE, Kind.READ, Kind.DECODE)


class Table:
    def __init__(self) -> None:
        self.slots: Array = NO_NUMBERS

    def point(self, event: Event) -> None:
        slots = expand(event.runs)
        self.slots = grown(self.slots, event.at + len(slots), NO_SLOT)
        self.slots[event.at : event.at + len(slots)] = slots

    def entries(self, first: int, stop: int) -> tuple[Array, Array]:
        """Positions in a range that have a slot, and those slots."""
        positions = first + np.flatnonzero(self.slots[first:stop] != NO_SLOT)
        return positions, self.slots[positions]


def block_table(part: CheckedStream, request: int, step: int | None) -> pd.DataFrame:
    tables: dict[int, Table] = {}
    latest: dict[int, tuple[int, list[Event]]] = {}  # by pool: the request's last step there, and its events
    reads = 0
    for event in part.near(request, TABLES_AND_READS):
        if event.request != request or event.kind not in (Kind.TABLE, Kind.READ):
            continue
        # Where events carry no step, each read is one.
        number = event.step or reads + 1
        reads += event.kind == Kind.READ
        if step is not None and number > step:
            break
        if event.pool not in latest or latest[event.pool][0] != number:
            latest[event.pool] = number, []
        latest[event.pool][1].append(event)
        if event.kind == Kind.TABLE:
            tables.setdefault(event.pool, Table()).point(event)
    if step is not None and not latest:
        raise BadInput(f"request {part.name(request)!r} had no table by step {step}; leave the step out for its last")

    frames = [frame([], "pool step position slot page read").astype({"slot": int, "page": int, "read": bool})]
    for pool, (number, events) in latest.items():
        read = [np.arange(each.at, each.stop) for each in events if each.kind == Kind.READ]
        set_now = [each.at + np.arange(len(expand(each.runs))) for each in events if each.kind == Kind.TABLE]
        positions, slots = tables.get(pool, Table()).entries(0, 2**62)
        current = np.isin(positions, np.concatenate(read + set_now))
        positions, slots = positions[current], slots[current]
        page = part.results.pools[pool].info["page"]
        columns = {"pool": part.pool_names[pool], "step": number, "position": positions, "slot": slots}
        frames.append(
            pd.DataFrame(
                columns | {"page": slots // page, "read": np.isin(positions, np.concatenate([NO_NUMBERS, *read]))}
            )
        )
    return pd.concat(frames[1:] or frames, ignore_index=True)
