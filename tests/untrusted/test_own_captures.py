"""The limits leave room for what costs an honest recorder only a few bytes, and still end somewhere."""

import numpy as np
import pytest

import kvforensics
from kvforensics.analysis.loading import limits, node_check
from kvforensics.events.model import Kind
from kvforensics.store import validation
from tests.scenes import A, pool, prefill
from tests.support import imported

pytestmark = pytest.mark.slow

SLOTS = 1 << 22
LATE_START = [*(pool(name, SLOTS, warm=True) for name in ("kv", "indexer")), *prefill("a", A, 0)]
GAPS = [pool(slots=SLOTS), pool("indexer", SLOTS), *[{"event": "gap", "why": "a hook failed"}] * 3, *prefill("a", A, 0)]


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(limits, "MEMORY", 16 << 20)
    monkeypatch.setattr(node_check, "_SECONDS_BETWEEN_LIMIT_CHECKS", 0)


@pytest.mark.parametrize(("events", "verdict"), [(LATE_START, "clean"), (GAPS, "inconclusive")])
def test_a_short_capture_of_large_pools_is_not_refused(tmp_path, events, verdict):
    assert imported(tmp_path, events).verdict == verdict


def test_the_room_for_pools_has_a_maximum(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_MAX_POOL_MEMORY", 0)
    with pytest.raises(kvforensics.BadInput, match="MiB to check"):
        imported(tmp_path, LATE_START)


def test_an_engine_may_put_to_sleep_a_pool_that_is_larger_than_any_other_event():
    def check(other_pool):
        rows = np.array([(Kind.OVERLAY, 0, other_pool)], [("kind", "u1"), ("request", "i8"), ("ref", "i8")])
        validation.check_runs(rows, np.array([0, 2 * SLOTS]), np.array([0, 2]), SLOTS)

    check(other_pool=0)
    with pytest.raises(validation.ExtentTooLarge):
        check(other_pool=2)
