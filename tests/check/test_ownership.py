import numpy as np

from kvforensics.check.ownership import PREFIX_CACHE, SlotOwnership
from kvforensics.events import carried
from kvforensics.events.model import Event, Kind
from kvforensics.events.runs import single


def fed(ownership, kind, request, start, stop, **fields):
    return ownership.feed(Event(kind, request, pool=1, runs=single(start, stop), **fields))


def test_a_slot_is_referenced_until_its_last_release_and_remembers_its_owner():
    ownership = SlotOwnership(4)
    fed(ownership, Kind.ALLOC, 1, 0, 3)
    fed(ownership, Kind.SHARE, 2, 0, 1)
    assert fed(ownership, Kind.RELEASE, 1, 0, 3).previous_ref_counts.tolist() == [2, 1, 1]
    assert ownership.ref_count.tolist() == [1, 0, 0, 0]
    assert fed(ownership, Kind.ALLOC, 3, 2, 4).previous_owners.tolist() == [1, 0]
    assert fed(ownership, Kind.WRITE, 4, 0, 4) is None
    assert ownership.owner.tolist() == [1, 1, 3, 3]


def test_a_window_may_begin_with_a_release_or_with_a_checkpoints_claims():
    ownership = SlotOwnership(4)
    fed(ownership, Kind.RELEASE, 1, 0, 1)
    kinds = {"owns": Kind.ALLOC, "shares": Kind.SHARE}
    for slot, (role, kind) in enumerate(kinds.items(), 1):
        assert fed(ownership, Kind.HOLDING, 2, slot, slot + 1, ref=carried.ROLES.index(role)).kind == kind
    assert fed(ownership, Kind.HOLDING, 2, 3, 4, ref=carried.ROLES.index("read")) is None
    assert ownership.ref_count.tolist() == [0, 1, 1, 0]
    assert ownership.last_holder.tolist() == [1, 2, 2, 0]


def test_a_batch_allocates_each_run_to_its_own_request():
    ownership = SlotOwnership(4)
    change = ownership.feed(Event(Kind.GROW, pool=1, runs=np.array([[2, 4], [0, 1]]), numbers=np.array([7, 8])))
    assert (change.kind, change.requests.tolist()) == (Kind.ALLOC, [7, 7, 8])
    assert ownership.owner.tolist() == [8, 0, 7, 7]


def test_the_prefix_caches_own_allocation_is_no_reference():
    ownership = SlotOwnership(1)
    fed(ownership, Kind.ALLOC, 0, 0, 1)
    assert (ownership.ref_count[0], ownership.owner[0], ownership.last_holder[0]) == (0, 0, PREFIX_CACHE)
