"""What a probe sends to the collector. A frame is a sequence of records, each with its type and its length.

What the engine sends at every step, or in bulk, has a record that takes only a copy of memory to make. The rest is
pickled, with built-in types only, as the two sides may have different versions of numpy.
"""

import array
import contextlib
import io
import pickle
import struct
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from kvforensics.events.model import Event, Kind
from kvforensics.events.position_shard import PositionShard
from kvforensics.events.raw_step import PoolShape, Section, StepLayout, StepResults
from kvforensics.events.runs import Array, to_runs

Integers = Sequence[int] | Array
Decoded = Event | StepLayout | StepResults

_EVENTS, _ARRAYS, _STEP_LAYOUT, _STEP_RESULTS = range(4)
_RECORD = struct.Struct("<II")  # type, and the length of what follows
_ARRAYS_RECORD = struct.Struct("<II7qd")  # then kind, request, pool, at, step, page size, number of pages, time
_RESULTS_RECORD = struct.Struct("<II3qd")  # then as in `StepResults`
RESULTS_HEADER_BYTES = _RESULTS_RECORD.size


def _int64s(values: Integers) -> Any:
    """A buffer of the values, which is their own memory if possible."""
    if isinstance(values, np.ndarray):
        return np.ascontiguousarray(values, np.int64)
    if isinstance(values, array.array) and values.typecode == "q":
        return values
    if isinstance(values, list):
        unsigned = array.array("Q")  # converts a list three times as fast as "q" does
        with contextlib.suppress(OverflowError, TypeError):  # a negative placeholder, or numpy's integers
            unsigned.fromlist(values)
            return unsigned
    return array.array("q", values)


def arrays_record(
    kind: int, request: int, pool: int, at: int, step: int, time: float, page: int, pages: Integers, values: Integers
) -> bytes:
    """An event whose `runs` are those of `pages`. `values` are a FINGERPRINT's `digests`, or another's `numbers`."""
    length = _ARRAYS_RECORD.size - _RECORD.size + 8 * (len(pages) + len(values))
    header = _ARRAYS_RECORD.pack(_ARRAYS, length, kind, request, pool, at, step, page, len(pages), time)
    return b"".join((header, _int64s(pages), _int64s(values)))


def results_record(lane: int, serial: int, step: int, time: float, results: memoryview, logs: bytes = b"") -> bytes:
    length = _RESULTS_RECORD.size - _RECORD.size + results.nbytes + len(logs)
    return b"".join((_RESULTS_RECORD.pack(_STEP_RESULTS, length, lane, serial, step, time), results, logs))


def layout_record(layout: StepLayout) -> bytes:
    fields = layout._asdict()
    fields["requests"] = layout.requests.tobytes()
    fields["previous_rows"] = None if layout.previous_rows is None else layout.previous_rows.tobytes()
    fields["pools"] = [(*pool[:-1], pool.shard and tuple(pool.shard)) for pool in layout.pools]
    fields["sections"] = list(map(tuple, layout.sections))
    return _pickled_record(_STEP_LAYOUT, fields)


def _events_record(events: list[Event]) -> bytes:
    rows = [
        (
            (int(e.kind), e.request, e.pool, e.at, e.stop, e.step, e.ref, e.time),
            (e.runs.tobytes(), e.numbers.tobytes(), e.digests.tobytes(), e.blob, e.info),
        )
        for e in events
    ]
    return _pickled_record(_EVENTS, rows)


def _pickled_record(record_type: int, data: object) -> bytes:
    pickled = pickle.dumps(data, protocol=4)
    return _RECORD.pack(record_type, len(pickled)) + pickled


def encode(items: Sequence[Event | bytes]) -> bytes:
    """A frame of events, and of records that are already made."""
    records = []
    events = []
    for item in items:
        if not isinstance(item, bytes):
            events.append(item)
            continue
        if events:
            records.append(_events_record(events))
            events = []
        records.append(item)
    if events:
        records.append(_events_record(events))
    return b"".join(records)


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("a frame may hold built-in data only")


def _unpickle(record: memoryview) -> Any:
    return _DataOnlyUnpickler(io.BytesIO(record[_RECORD.size :])).load()


def decode(frame: bytes) -> list[Decoded]:
    decoded: list[Decoded] = []
    rest = memoryview(frame)
    while rest:
        record_type, length = _RECORD.unpack_from(rest)
        record = rest[: _RECORD.size + length]
        rest = rest[len(record) :]
        if record_type == _EVENTS:
            decoded += _decode_events(record)
        elif record_type == _ARRAYS:
            decoded.append(_decode_arrays(record))
        elif record_type == _STEP_LAYOUT:
            decoded.append(_decode_layout(record))
        else:
            _, _, lane, serial, step, time = _RESULTS_RECORD.unpack_from(record)
            decoded.append(StepResults(lane, serial, step, time, _words(record[_RESULTS_RECORD.size :])))
    return decoded


def _words(data: memoryview) -> Array:
    """Copied, as a record may start at any byte, and numpy is slow on memory that is not aligned."""
    return np.frombuffer(bytes(data), np.int64)


def _decode_events(record: memoryview) -> list[Event]:
    events = []
    for scalars, (runs, numbers, digests, blob, info) in _unpickle(record):
        event = Event(*scalars)
        if runs:
            event.runs = np.frombuffer(runs, np.int64).reshape(-1, 2)
        if numbers:
            event.numbers = np.frombuffer(numbers, np.int64)
        if digests:
            event.digests = np.frombuffer(digests, np.uint64)
        event.blob = blob
        event.info = info
        events.append(event)
    return events


def _decode_arrays(record: memoryview) -> Event:
    _, _, kind, request, pool, at, step, page, num_pages, time = _ARRAYS_RECORD.unpack_from(record)
    words = _words(record[_ARRAYS_RECORD.size :])
    pages = words[:num_pages]
    values = words[num_pages:]
    event = Event(kind, request, pool, at, step=step, time=time)
    if kind == Kind.GROW:
        event.runs = run_for_each(pages * page, page)
    elif num_pages:
        event.runs = to_runs(pages) * page
    if kind == Kind.FINGERPRINT:
        event.digests = values.view(np.uint64)
    elif len(values):
        event.numbers = values
    return event


def run_for_each(starts: Array, length: int) -> Array:
    """A GROW's runs. Those that touch are not merged, as each is another request's."""
    runs = np.empty((len(starts), 2), np.int64)
    runs[:, 0] = starts
    runs[:, 1] = starts + length
    return runs


def _decode_layout(record: memoryview) -> StepLayout:
    fields = _unpickle(record)
    fields["requests"] = np.frombuffer(fields["requests"], np.int64)
    if fields["previous_rows"] is not None:
        fields["previous_rows"] = np.frombuffer(fields["previous_rows"], np.int64)
    fields["pools"] = [PoolShape._make((*pool, shard and PositionShard(*shard))) for *pool, shard in fields["pools"]]
    fields["sections"] = list(map(Section._make, fields["sections"]))
    return StepLayout(**fields)
