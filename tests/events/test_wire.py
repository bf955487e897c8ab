import os
import pickle
import random

import numpy as np
import pytest

from kvforensics.events import runs, wire
from kvforensics.probe.transport.link import anonymous_memory


def test_frames_come_out_whole_and_in_order_as_the_ring_wraps():
    memory = anonymous_memory()
    os.ftruncate(memory, 1256)
    writer = wire.Ring(memory)
    reader = wire.Ring(memory)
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
        wire.decode(pickle.dumps(print))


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
