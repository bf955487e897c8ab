import os
import pickle
import random
from array import array

import numpy as np
import pytest

from kvforensics.events import raw_step, runs, wire
from kvforensics.events.model import Event, Kind
from kvforensics.events.ring import Ring
from kvforensics.probe.transport.link import anonymous_memory


@pytest.mark.parametrize("ordered", [True, False])
def test_frames_come_out_whole_and_in_order_as_the_ring_wraps(monkeypatch, ordered):
    monkeypatch.setattr("kvforensics.events.ring._STORES_ARE_ORDERED", ordered)
    memory = anonymous_memory()
    os.ftruncate(memory, 1256)
    writer = Ring(memory)
    reader = Ring(memory)
    chance = random.Random(0)
    waiting = []
    dropped = 0
    os.close(memory)
    for _ in range(2000):
        frame = chance.randbytes(chance.randint(1, 400))
        if chance.random() < 0.5:
            written = writer.write(frame)
            assert reader.lost != written
            if written:
                waiting.append(frame)
            else:
                dropped += 1
        elif waiting:
            assert reader.peek() == waiting[0]
            reader.consume(waiting.pop(0))
        else:
            assert reader.peek() is None
    assert dropped


def test_a_frame_cannot_run_code():
    with pytest.raises(pickle.UnpicklingError):
        wire.decode(wire.encode([Event(Kind.HAZARD, info={"kind": print})]))


def test_events_and_ready_made_records_keep_their_order():
    frame = [
        Event(Kind.END, 1, info={"status": "odd length"}),
        wire.arrays_record(Kind.ALLOC, 2, 1, 0, 7, 0.5, 4, [3, 4, 9], ()),
        wire.arrays_record(Kind.GROW, 0, 1, 0, 7, 0.5, 4, np.array([5, 0, 6], np.int32)[::2], array("q", [2, 3])),
        Event(Kind.IDLE),
        wire.arrays_record(Kind.FINGERPRINT, 0, 1, 0, 7, 0.5, 1, [8], [-1]),
    ]
    end, alloc, grow, idle, fingerprint = wire.decode(wire.encode(frame))
    assert (end.info, idle.kind) == ({"status": "odd length"}, Kind.IDLE)
    assert (alloc.request, alloc.step, alloc.runs.tolist()) == (2, 7, [[12, 20], [36, 40]])
    assert (grow.numbers.tolist(), grow.runs.tolist()) == ([2, 3], [[20, 24], [24, 28]])
    assert (fingerprint.runs.tolist(), fingerprint.digests.tolist()) == ([[8, 9]], [2**64 - 1])


def test_a_packed_log_is_never_longer_and_comes_back_the_same():
    slots = np.array([5, 6, 7, 2, 9, 10, -(1 << 30), -(1 << 30), 4], np.int32)
    log = np.arange(1, 10) << 32 | slots.view(np.uint32)
    packed = raw_step.pack_log(log)
    assert len(packed) == 8
    assert raw_step.unpack_log(packed).tolist() == raw_step.unpack_log(log).tolist() == log.tolist()


@pytest.mark.parametrize("seed", range(20))
def test_runs_agree_with_plain_lists(seed):
    chance = random.Random(seed)
    values = [
        value for _ in range(seed) for start in [chance.randrange(40)] for value in range(start, start + seed % 4 + 1)
    ]
    packed = runs.to_runs(np.array(values, np.int64))
    assert runs.expand(packed).tolist() == values
    assert runs.expand(runs.union(packed)).tolist() == sorted(set(values))
    assert set(runs.expand(runs.repeated(packed)).tolist()) == {value for value in values if values.count(value) > 1}
    assert runs.covers(runs.union(packed), np.arange(50)).tolist() == [value in values for value in range(50)]
