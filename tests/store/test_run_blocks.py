"""A run of segments numbers its requests alike, whether it is read as events or as blocks."""

import numpy as np
import pytest

from kvforensics.events.model import GOES_ON, Event, Kind
from kvforensics.store.errors import DamagedFile
from kvforensics.store.reader import Segment
from kvforensics.store.segment_run import SegmentRun
from kvforensics.store.writer import SegmentWriter

pytestmark = pytest.mark.slow


def arrival(number, parent=0):
    return Event(Kind.REQUEST, number, ref=parent, info={"name": str(number)})


def step(*requests):
    numbers = np.array([requests, [5, 5], [0, 0], [8, 9]]).ravel()
    return Event(Kind.DECODE, pool=1, stop=2, numbers=numbers, digests=np.array([7, 7], np.uint64))


def run_ending_with(folder, *events):
    """The second segment's request 1 is the run's request 3, and its request 2 is the run's 4."""
    first = [*map(arrival, (1, 2, 3)), Event(Kind.BOUNDARY, stop=3, ref=GOES_ON)]
    second = [Event(Kind.CHECKPOINT, stop=2, numbers=np.array([3])), arrival(2, parent=1), *events]
    for number, segment in enumerate((first, second)):
        writer = SegmentWriter(folder / f"{number}.h5")
        for event in (Event(Kind.CAPTURE, info={"segment": number}), *segment):
            writer.append(event)
        writer.close()
    return SegmentRun([Segment(folder / f"{number}.h5") for number in range(2)])


def described(events):
    return [(event.seq, event.kind, event.request, event.ref, event.numbers.tolist()) for event in events]


def test_they_agree(tmp_path):
    grow = Event(Kind.GROW, pool=1, runs=np.array([[8, 9], [9, 10]]), numbers=np.array([2, 1]))
    run = run_ending_with(tmp_path, grow, step(2, 1), Event(Kind.ORIGIN, numbers=np.array([1, 2])))
    events = described(event for block in run.blocks() for event in block.events())
    assert events == described(run.events())
    assert events[-2][-1] == [4, 3, 5, 5, 0, 0, 8, 9]


def test_a_request_that_the_segment_lacks_is_damage_from_that_event_on(tmp_path):
    with pytest.raises(DamagedFile, match="a request that it does not have") as refusal:
        list(run_ending_with(tmp_path, step(1, 2), step(1, 99), step(1, 2)).blocks())
    assert refusal.value.valid_events == 4
