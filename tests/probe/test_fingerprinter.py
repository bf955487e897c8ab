"""Which slots get a fingerprint: every write, copy and receipt. Only the sweep has a budget."""

import pytest
import torch

from kvforensics.events.model import SKIPPED_FINGERPRINTS, SKIPPED_TENSORS, Kind
from kvforensics.events.runs import expand, single
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.torch_ops import TorchOps
from kvforensics.probe.step.recurrent_state import StateIndices, state_pool
from tests.probe.fake_engine import PAGE, SLOTS, Engine

MIB = 1 << 20
SLOT_BYTES = 32  # of the made-up engine
ONE_SLOT = SLOT_BYTES / MIB
without_the_interpreter = pytest.mark.parametrize(
    "memory", ["cpu", "cpu-torch", "cuda-torch", "cuda-triton"], indirect=True
)


def of_kind(engine, kind):
    engine.drain()
    return [event for event in engine.events if event.kind == kind]


def fingerprinted(engine, pool):
    """Each slot, as often as it was looked at."""
    events = [event for event in of_kind(engine, Kind.FINGERPRINT) if event.pool == pool.number]
    return [slot for event in events for slot in expand(event.runs).tolist()]


def skipped(engine, what=SKIPPED_FINGERPRINTS):
    return sum(event.stop for event in of_kind(engine, Kind.SKIPPED) if event.ref == what)


def prefill(engine, tokens):
    """A request that writes the first slots."""
    request = engine.admit()
    engine.pages[request] = list(range(SLOTS // PAGE))
    engine.step({request: tokens})
    engine.drain()
    return request


def prefix_hit(engine, tokens):
    request = engine.admit()
    engine.pages[request] = list(range(SLOTS // PAGE))
    engine.lengths[request] = tokens
    engine.step({request: 1})
    return request


def full_size_states(engine, layers=3):
    """Four states of 2.4 MB a layer, and a step that writes two of them."""
    parts = [torch.randn(4, 600_001, device=engine.device) for _ in range(layers)]
    pool = engine.probe.add_pool(state_pool("state", 4, parts))
    batch = engine.batch({engine.admit(): 2, engine.admit(): 2})
    slots, starts, stops, nowhere = torch.tensor([[3, 1], [0, 0], [2, 2], [0, 0]], device=engine.device)
    states = StateIndices(slots, slots, starts, stops, nowhere, nowhere, 0)
    engine.probe.recurrent_state_recorder(pool).record(engine.probe.step(batch), batch, states)
    return pool


@pytest.mark.slow
@without_the_interpreter
def test_every_write_of_a_long_prefill_is_fingerprinted_at_a_full_size_models_slot_size(memory):
    engine = Engine(memory.device, "pages", slot_bytes=128 << 10)
    prefill(engine, 3000)
    assert fingerprinted(engine, engine.pool) == list(range(3000))
    assert skipped(engine) == 0


def test_no_budget_holds_back_a_write_a_first_read_a_release_a_copy_or_a_receipt(memory):
    engine = Engine(memory.device, "pages", fingerprint_mib=ONE_SLOT)
    probe = engine.probe
    pool = engine.pool
    engine.kv.normal_()
    prefill(engine, 40)
    reader = prefix_hit(engine, 40)
    assert fingerprinted(engine, pool).count(39) == 2
    probe.record_pages(Kind.RELEASE, pool, reader, list(range(10)))
    probe.copy_pages(reader, pool, list(range(10)), pool, list(range(20, 30)))
    received = torch.arange(200, 240, device=memory.device)
    probe.receive(reader, pool, received, range(40), transfer="t")

    assert sorted(fingerprinted(engine, pool)) == sorted([*range(40)] * 3 + [40, *range(80, 120)])
    [receipt] = of_kind(engine, Kind.RECEIVE)
    assert (
        receipt.digests.view("i8").tolist() == TorchOps().fingerprints(SlotHasher(engine.kv, ""), received)[0].tolist()
    )
    assert skipped(engine) == 0


def test_a_copy_into_a_pool_that_has_woken_is_fingerprinted_before_any_step(memory):
    engine = Engine(memory.device, "pages")
    engine.probe.sleep(engine.pool)
    engine.probe.copy_pages(0, engine.pool, [0], engine.pool, [1])
    assert fingerprinted(engine, engine.pool) == [4, 5, 6, 7]


@pytest.mark.slow
@without_the_interpreter
def test_a_full_size_recurrent_state_is_fingerprinted(memory):
    engine = Engine(memory.device, "pages")
    pool = full_size_states(engine)
    [event] = [event for event in of_kind(engine, Kind.FINGERPRINT) if event.pool == pool.number]
    expected, _ = TorchOps().fingerprints(SlotHasher(pool.kv, ""), torch.tensor([3, 1], device=memory.device))
    assert pool.slot_bytes > 4 * MIB
    assert expand(event.runs).tolist() == [3, 1]
    assert event.digests.view("i8").tolist() == expected.tolist()
    assert skipped(engine) == 0


def test_the_raw_bytes_of_a_full_size_state_are_left_out_and_counted():
    engine = Engine("cpu", "pages", tensors="all")
    pool = full_size_states(engine)
    assert fingerprinted(engine, pool) == [3, 1]
    assert {event.pool for event in of_kind(engine, Kind.TENSOR)} == {engine.pool.number}
    assert skipped(engine, SKIPPED_TENSORS) == 2


@pytest.mark.parametrize(("slots_a_round", "swept"), [(10, 40), (0.5, 2), (0.01, 0)])
def test_the_budget_bounds_the_sweep_which_saves_up_for_a_larger_slot(slots_a_round, swept):
    engine = Engine("cpu", "pages", fingerprint_mib=slots_a_round * ONE_SLOT)
    request = prefill(engine, 100)
    for _ in range(31):
        engine.step({request: 1})
    assert sorted(fingerprinted(engine, engine.pool)) == sorted([*range(131), *range(swept)])
    assert skipped(engine) == 0


def test_a_prefix_that_many_requests_release_together_is_read_once_a_step():
    engine = Engine("cpu", "pages")
    request = prefill(engine, 8)
    for looks in (2, 3):
        for holder in range(50):
            engine.probe.record_pages(Kind.RELEASE, engine.pool, holder, [0, 1])
        assert fingerprinted(engine, engine.pool).count(0) == looks
        engine.step({request: 1})


def test_behind_a_slow_collector_only_second_looks_give_way_and_they_are_counted():
    engine = Engine("cpu", "pages")
    ring = engine.probe.source.link.ring
    ring.backlog = ring.capacity // 2 - 10 * 16
    prefill(engine, 40)
    prefix_hit(engine, 40)
    engine.probe.reserve_receive_slots(0, "u", engine.pool, single(100, 140))
    engine.probe.complete_transfer("u", engine.pool, single(100, 140))
    assert sorted(fingerprinted(engine, engine.pool)) == sorted([*range(41), *range(10), *range(100, 140)])
    assert skipped(engine) == 30
