"""Restoring a whole block at once gives what restoring each event does."""

from dataclasses import astuple

import numpy as np
import pytest

from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import to_runs
from kvforensics.store import block_repeats, reader
from kvforensics.store.errors import DamagedFile
from kvforensics.store.reader import Segment
from kvforensics.store.writer import SegmentWriter

pytestmark = pytest.mark.slow


def written(path, events):
    writer = SegmentWriter(path)
    for event in events:
        writer.append(event)
    writer.close()
    return Segment(path)


def traffic():
    rng = np.random.default_rng(0)
    known = rng.integers(3, 2**63, (3, 40)).astype(np.uint64)
    for _ in range(60):
        pool = int(rng.integers(1, 3))
        slots = np.sort(rng.choice(40, rng.integers(1, 30), replace=False))
        known[pool, slots[: rng.integers(2)]] += 1
        yield Event(Kind.FINGERPRINT, pool=pool, runs=to_runs(slots), digests=known[pool, slots])
        known[pool, slots[:3]] += 1
        yield Event(Kind.RECEIVE, 1, pool, runs=to_runs(slots), digests=known[pool, slots[:3]], info={"transfer": "t"})
        yield Event(Kind.GROW, pool=pool, runs=slots[:, None] + (0, 1), numbers=slots + 1)
        numbers = np.concatenate([slots + 1, slots, slots * 0, slots + rng.integers(2), slots + 7])
        yield Event(Kind.DECODE, pool=pool, stop=len(slots), numbers=numbers, digests=known[0, slots])


def plain(events):
    return [[np.asarray(field).tolist() for field in astuple(event)] for event in events]


@pytest.mark.parametrize(("rows", "items"), [(1000, 10**6), (7, 10**6), (50, 20)])
def test_every_event_comes_back(tmp_path, monkeypatch, rows, items):
    monkeypatch.setattr(reader, "_BLOCK_ROWS", rows)
    monkeypatch.setattr(block_repeats, "MAX_ITEMS", items)
    events = list(traffic())
    segment = written(tmp_path / "a.h5", events)
    stored = segment.rows(np.arange(1, len(events) + 1))
    assert set(stored["kind"][stored["at"] == 1]) == {Kind.FINGERPRINT, Kind.DECODE}
    assert plain(event for block in segment.blocks() for event in block.events()) == plain(events)


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (Event(Kind.FINGERPRINT, pool=1, at=1, runs=np.array([[0, 2]])), "repeats none"),
        (Event(Kind.FINGERPRINT, pool=1, at=1, runs=np.array([[-5, 2]])), "outside any pool"),
        (Event(Kind.DECODE, pool=1, at=1, stop=1, numbers=np.array([1, 0, 0, 9])), "repeats no allocation"),
    ],
)
def test_a_repeat_of_nothing_is_damage(tmp_path, monkeypatch, event, reason):
    monkeypatch.setattr("kvforensics.store.repeats.RepeatCodec.shorten", lambda codec, event: event)
    segment = written(tmp_path / "a.h5", [Event(Kind.IDLE), event])
    with pytest.raises(DamagedFile, match=reason) as raised:
        list(segment.blocks())
    assert raised.value.valid_events == 1
