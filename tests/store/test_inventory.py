import errno
import math
import os

import pytest

from kvforensics.store.inventory import take_inventory
from tests.collector.flight import ROTATE, Flight, roomy, traffic


@pytest.fixture
def segments(tmp_path):
    return Flight(tmp_path / "capture").feed([roomy(), ROTATE, *traffic(0, 2), ROTATE, *traffic(2, 4)]).close()


def test_the_gap_of_missing_segments_follows_the_newest_in_any_order_of_paths(segments):
    _, newest_left, lost = segments
    lost.unlink()
    for paths in ([lost.parent], [newest_left, lost.parent]):
        assert take_inventory(paths, math.inf).false_ends == [newest_left]


def test_another_users_folder_is_refused_with_the_reason(segments, monkeypatch):
    def deny(*arguments):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    with monkeypatch.context() as patch:  # as permissions do not stop root
        patch.setattr(os, "open", deny)
        patch.setattr(os, "access", lambda *arguments: False)
        [refusal] = take_inventory([segments[0].parent], math.inf).refusals
    assert "may not be read by this user" in str(refusal)
