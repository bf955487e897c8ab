"""The limits leave room for what costs an honest recorder only a few bytes, and still end somewhere."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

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


def _verdict(folder, events, room_for_pools):
    limits.MEMORY = 48 << 20
    limits._MAX_POOL_MEMORY = room_for_pools
    node_check._SECONDS_BETWEEN_LIMIT_CHECKS = 0
    try:
        return imported(folder, events).verdict
    except kvforensics.BadInput as error:
        return str(error)


def verdict_with_little_memory(folder, events, room_for_pools=limits._MAX_POOL_MEMORY):
    """In a new process: how much memory an allocation touches depends on what earlier tests have freed."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_verdict, folder, events, room_for_pools).result()


@pytest.mark.parametrize(("events", "verdict"), [(LATE_START, "clean"), (GAPS, "inconclusive")])
def test_a_short_capture_of_large_pools_is_not_refused(tmp_path, events, verdict):
    assert verdict_with_little_memory(tmp_path, events) == verdict


def test_the_room_for_pools_has_a_maximum(tmp_path):
    assert "MiB to check" in verdict_with_little_memory(tmp_path, LATE_START, room_for_pools=0)


def test_an_engine_may_put_to_sleep_a_pool_that_is_larger_than_any_other_event():
    def check(other_pool):
        rows = np.array([(Kind.OVERLAY, 0, other_pool)], [("kind", "u1"), ("request", "i8"), ("ref", "i8")])
        validation.check_runs(rows, np.array([0, 2 * SLOTS]), np.array([0, 2]), SLOTS)

    check(other_pool=0)
    with pytest.raises(validation.ExtentTooLarge):
        check(other_pool=2)
