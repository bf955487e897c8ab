"""A slot that was freed twice is in the free list twice, and one request can get both entries."""

import numpy as np
import pytest

import kvforensics
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import single, to_runs
from tests.check.test_transfers import record
from tests.check.test_twin import both_ways  # noqa: F401
from tests.scenes import A, arrive, on, prefill, read, write
from tests.support import found

pytestmark = pytest.mark.usefixtures("both_ways")

TABLE = {"slots": [[0, 3], [1, 2]]}  # positions 1 and 3 have the same slot
COMPUTE = [write("a", 0, 4) | TABLE, read("a", 0, 4) | TABLE]
OVERWRITTEN = ("misplaced-read", "double-allocation", "a", "a", [[1, 2]])


def grow(*slots):
    return Event(Kind.GROW, pool=1, numbers=np.ones(len(slots), np.int64), runs=np.array([[s, s + 1] for s in slots]))


def free(start, stop):
    return Event(Kind.FREE, pool=1, runs=single(start, stop))


def opened(folder, events):
    return kvforensics.open(record(folder / "one.h5", events))


ALLOCATIONS = {
    "in one allocation": lambda: [on("alloc", "a", 0, 4) | TABLE],
    "in two": lambda: [on("alloc", "a", 0, 3), on("alloc", "a", 1, 2)],
    "in one decode step": lambda: [grow(0, 1, 2, 1)],
    "in a prefill and a decode step": lambda: [on("alloc", "a", 0, 3), grow(1)],
}


@pytest.mark.parametrize("name", ALLOCATIONS)
def test_one_request_is_given_a_slot_twice(tmp_path, name):
    capture = opened(tmp_path, [arrive("a", A), *ALLOCATIONS[name](), *COMPUTE])
    assert found(capture) == [OVERWRITTEN]
    assert capture.hazards.kind.tolist() == ["double-allocation"]
    assert "a was allocated slot 1 a second time" in str(capture)


def test_a_decode_step_overwrites_an_earlier_position(tmp_path):
    step = Event(Kind.DECODE, pool=1, stop=1, step=2, numbers=np.array([1, 3, 0, 1, A[3]]))
    capture = opened(tmp_path, [*prefill("a", A[:3], 0), grow(1), step])
    assert found(capture) == [OVERWRITTEN]
    assert capture.witness("F1").role.tolist() == ["allocated", "reallocated", "wrote", "read"]


def test_a_faithful_copy_into_such_slots_is_not_blamed(tmp_path):
    load = Event(Kind.COPY, 1, 1, ref=1, runs=to_runs(np.array([0, 1, 2, 1])), numbers=np.array([8, 12]))
    events = [*prefill("a", A, 8), on("alloc", "a", 0, 4) | TABLE, load, read("a", 0, 4) | TABLE]
    assert found(opened(tmp_path, events)) == [OVERWRITTEN]


def test_a_later_prefix_hit_on_such_slots_has_the_same_cause(tmp_path):
    first = [arrive("a", A), on("alloc", "a", 0, 4) | TABLE, COMPUTE[0]]
    hit = [arrive("b", A[:2]), on("share", "b", 0, 2), read("b", 0, 2)]
    assert found(opened(tmp_path, [*first, *hit])) == [("foreign-read", "double-allocation", "b", "a", [[1, 2]])]


def test_a_slot_that_was_freed_under_its_holder_and_given_back_to_it(tmp_path):
    events = [arrive("a", A), on("alloc", "a", 0, 3), free(1, 2), on("alloc", "a", 1, 2), *COMPUTE]
    assert found(opened(tmp_path, events)) == [OVERWRITTEN]


def test_the_slot_of_a_rejected_draft_may_be_freed_and_given_back(tmp_path):
    events = [*prefill("a", A, 0), free(3, 4), on("alloc", "a", 3, 4), write("a", 3, 4, at=3), read("a", 0, 4)]
    capture = opened(tmp_path, events)
    assert (capture.verdict, len(capture.hazards)) == ("clean", 0)


def test_a_table_that_repeats_a_slot_does_not_accuse_the_allocator(tmp_path):
    capture = opened(tmp_path, [arrive("a", A), on("alloc", "a", 0, 4), *COMPUTE])
    assert found(capture) == [("misplaced-read", "unknown", "a", "a", [[1, 2]])]
