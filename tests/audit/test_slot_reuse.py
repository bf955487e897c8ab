from collections import Counter

import numpy as np

import kvforensics
from kvforensics.audit import slot_reuse
from kvforensics.audit.slot_reuse import LifeCycle
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import single
from tests.collector.flight import Flight
from tests.scenes import A, arrive, end, on, pool
from tests.support import imported


def test_life_cycles_and_counts_of_a_known_history(tmp_path):
    events = [{"event": "pool", "pool": "kv", "slots": 16, "page": 1}]
    events += [{"event": "request", "request": name, "tokens": [1, 2, 3, 4]} for name in "abcde"]
    events += [{"event": "tokens", "request": "a", "at": 4, "tokens": [5]}]
    events += [on("alloc", "a", 0, 6), on("write", "a", 0, 5, at=0), on("share", "b", 0, 2)]
    events += [on("write", "b", 1, 2, at=1), on("release", "a", 0, 6), end("a", "aborted")]
    events += [on("share", "c", 2, 3), on("release", "c", 2, 3), end("c"), on("release", "b", 0, 2), end("b")]
    events += [on("alloc", "d", 8, 12), on("write", "d", 8, 12, at=0), on("release", "d", 8, 12)]
    events += [on("alloc", "e", 0, 12), on("alloc", "d", 12, 16), end("d")]
    seen = slot_reuse.observe(imported(tmp_path, events).analysis.streams[0], np.array([0, 1, 2, 1, 3, 1]))
    assert seen.cycles == Counter(
        {
            LifeCycle("prompt", "shared", "aborted"): 2,
            LifeCycle("prompt", "cached", "aborted"): 1,
            LifeCycle("prompt", "private", "aborted"): 1,
            LifeCycle("answer", "private", "aborted"): 1,
            LifeCycle("unwritten", "private", "aborted"): 1,
            LifeCycle("prompt", "private", "preempted"): 4,
        }
    )
    tally = seen.pool_counts[1]
    assert (tally.across_tenants, tally.written_while_shared, tally.claimed_again) == (2, 1, 1)
    assert (tally.recycled_across_tenants, tally.kept_past_end, tally.peak_held) == (4, 4, 16)
    assert (seen.hits, seen.preempted) == ({2: 2, 3: 1}, {4})


def test_slots_that_the_prefix_cache_was_allocated_are_free_after_their_last_release(tmp_path):
    for_the_cache = Event(Kind.ALLOC, pool=1, runs=single(0, 4))
    events = [pool(), for_the_cache, arrive("a", A), on("share", "a", 0, 4), on("release", "a", 0, 4), end("a")]
    Flight(tmp_path / "capture").feed(events).close()
    [stream] = kvforensics.open(tmp_path / "capture").analysis.streams
    counts = slot_reuse.observe(stream, np.array([0, 1])).pool_counts[1]
    assert (counts.claimed_again, counts.released) == (4, 4)
