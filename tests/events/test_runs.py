import numpy as np
import pytest

from kvforensics.check.slots import Slots
from kvforensics.events.runs import expand


@pytest.mark.parametrize(
    "lengths", [[], [3], [1, 1, 1], [0, 2], [1, 0], [1, 1, 2], [1] * 4096, [1] * 4097, [1] * 4096 + [2]], ids=len
)
def test_runs_of_any_lengths_are_spelled_out(lengths):
    starts = np.arange(len(lengths))[::-1] * 7
    runs = np.column_stack([starts, starts + np.array(lengths, np.int64)])
    expected = [slot for start, stop in runs.tolist() for slot in range(start, stop)]
    assert expand(runs).tolist() == Slots(runs).indices.tolist() == expected
    assert Slots(runs).count == len(expected)
    assert not np.shares_memory(expand(runs), runs)
