"""From an engine's tables to events: every entry of every step is accounted for, and only changes are sent."""

import itertools

import numpy as np
import pytest
import torch

from kvforensics.collector.steps import decoder
from kvforensics.events.model import Kind
from kvforensics.events.runs import expand
from kvforensics.probe.device import d2h_queue
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.step import plan, recorder, shadow_table
from tests.probe.conftest import INTERPRETED
from tests.probe.fake_engine import PAGE, SHAPES, SLOTS, Engine

STEPS = 25 if INTERPRETED else 150


class Late:
    def __init__(self):
        self._polls = itertools.count()

    def query(self):
        return next(self._polls) > 2


@pytest.fixture
def late(monkeypatch):
    monkeypatch.setattr(d2h_queue, "start_copy", lambda tensors: (tensors, Late() if tensors else None))


@pytest.fixture
def cramped(monkeypatch):
    """Requests outgrow their regions every few steps."""
    for name, value in {"_MIN_GROWTH_ROOM": 6, "_LOW_ROOM": 2, "_MAX_MOVED_ENTRIES": 20, "_MARGIN": 0}.items():
        monkeypatch.setattr(shadow_table, name, value)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_events_give_every_entry_of_every_step_and_only_what_changed(memory, late, cramped, shape):
    engine = Engine(memory.device, shape)
    engine.churn(STEPS)
    reads, told = engine.recorded()
    assert reads == engine.truth
    for (step, request), table in engine.truth.items():
        before = engine.truth.get((step - 1, request), {})
        assert told[step, request] == dict(table.items() - before.items())
    assert not engine.gaps()
    assert any(event.kind == Kind.DECODE for event in engine.events)


def test_a_long_table_is_compared_to_its_ends_and_a_steady_step_reports_none_of_it(memory, monkeypatch):
    engine = Engine(memory.device, "packed")
    logged = []
    follow = decoder.apply_log
    monkeypatch.setattr(decoder, "apply_log", lambda *given: logged.append(len(given[3])) or follow(*given))
    monkeypatch.setattr(recorder, "_PACKED_LOG_RECORDS", 100)
    long = engine.admit()
    short = engine.admit()
    engine.step({long: 9000, short: 3})
    engine.step({long: 1, short: 1})
    for place in (0, 1023, 1024, 2249):
        engine.pages[long][place] ^= 1
    engine.step({short: 1, long: 1})
    assert engine.recorded()[0] == engine.truth
    assert logged == [9003, 0, 16]


def test_more_changes_than_can_be_reported_are_a_gap_after_which_all_is_sent_again(memory, late, monkeypatch):
    monkeypatch.setattr(plan, "_MAX_EDITS", 8)
    engine = Engine(memory.device, "packed")
    request = engine.admit()
    engine.step({request: 40})
    engine.pages[request] = [page ^ 1 for page in engine.pages[request]]
    for _ in range(12):
        engine.step({request: 1})
    engine.drain()
    engine.step({request: 1})
    reads, _ = engine.recorded()
    assert reads.items() <= engine.truth.items()
    assert (2, request) not in reads and (14, request) in reads
    assert "more places" in engine.gaps()[0]


def test_a_kernel_that_reads_far_past_the_hosts_bound_is_a_gap(memory, cramped):
    engine = Engine(memory.device, "pages")
    engine.probe.step(engine.batch({engine.admit(): 40})._replace(max_seq_lens=lambda: np.array([4])))
    assert not engine.recorded()[0]
    assert "longer" in engine.gaps()[0]


def test_a_batch_that_does_not_fit_the_shadow_is_a_gap_that_names_the_setting(memory):
    engine = Engine(memory.device, "packed")
    first = engine.admit()
    second = engine.admit()
    engine.step({first: 5})
    engine.probe.step(engine.batch({first: 1, second: 5})._replace(max_seq_lens=lambda: np.array([150_000, 150_000])))
    engine.probe.step(engine.batch({first: 1})._replace(max_seq_lens=lambda: np.array([150_000])))
    assert [step for step, _ in engine.recorded()[0]] == [1, 3]
    assert ["KVFORENSICS_SHADOW_MIB" in why for why in engine.gaps()] == [True]


def test_steps_that_were_lost_on_their_way_leave_no_stale_entry(memory, late):
    engine = Engine(memory.device, "pages")
    request = engine.admit()
    engine.step({request: 20})
    engine.drain()
    engine.edit(request)
    engine.step({request: 1})
    engine.probe.source.fail("a hook failed")
    engine.step({request: 1})
    reads, _ = engine.recorded()
    assert reads.items() <= engine.truth.items()
    assert (3, request) in reads


@pytest.mark.parametrize("wild", [-1, 1 << 30, 1 << 40, -(1 << 60)])
def test_a_wild_index_is_a_gap_and_leaves_the_device_alive(memory, wild):
    engine = Engine(memory.device, "packed")
    for field in ("slot_mapping", "kv_indptr", "entries"):
        batch = engine.batch({engine.admit(): 3})
        [metadata] = batch.attn_metadata
        owner = metadata if field == "slot_mapping" else metadata.block_table
        values = getattr(owner, field).long()
        spoilt = owner._replace(**{field: wild * 4 + (values if field == "kv_indptr" else torch.zeros_like(values))})
        metadata = spoilt if field == "slot_mapping" else metadata._replace(block_table=spoilt)
        engine.probe.step(batch._replace(attn_metadata=[metadata]))
    request = engine.admit()
    for _ in range(1 if INTERPRETED else 6):  # the sixth is past a sweep
        engine.step({request: 3})
    assert engine.recorded()[0] == engine.truth
    assert ["UnknownLayout" in why for why in engine.gaps()] == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["appended"] if INTERPRETED else ["pages", "packed", "appended"])
def test_repeats_of_a_step_give_every_entry_write_and_allocation(memory, late, monkeypatch, shape):
    monkeypatch.setattr(shadow_table, "_MIN_GROWTH_ROOM", 30)
    monkeypatch.setattr(shadow_table, "_LOW_ROOM", 2)
    repeats = []
    launch = plan.StepPlan.launch
    monkeypatch.setattr(plan.StepPlan, "launch", lambda *given: repeats.append(given[1]) or launch(*given))
    engine = Engine(memory.device, shape)
    engine.kv.normal_()
    requests = [engine.admit() for _ in range(3)]
    engine.step(dict(zip(requests, (5, 6, 7), strict=True)))
    replay = engine.graph(requests)
    for number in range(STEPS // 2):
        if number % 10 in (6, 7):
            engine.edit(requests[number % 3])
        replay()
    assert engine.recorded()[0] == engine.truth
    assert not engine.gaps()
    assert sum(repeats) > len(repeats) // 3
    new_pages = set()
    for (step, request), table in engine.truth.items():
        if step > 1 and len(table) % PAGE == 1:
            new_pages.add((request, table[len(table) - 1]))
    grows = [event for event in engine.events if event.kind == Kind.GROW]
    assert {pair for event in grows for pair in zip(event.numbers, event.runs[:, 0], strict=True)} == new_pages
    digests, _ = memory.ops.fingerprints(SlotHasher(engine.kv, ""), torch.arange(SLOTS, device=memory.device))
    for event in engine.events:
        if event.kind == Kind.FINGERPRINT:
            assert event.digests.view("i8").tolist() == digests[expand(event.runs)].tolist()


def test_steps_in_flight_when_a_frame_is_dropped_are_gaps_and_leave_no_stale_entry(late):
    engine = Engine("cpu", "pages")
    link = engine.probe.source.link
    request = engine.admit()
    engine.step({request: 20})
    replay = engine.graph([request])
    for number in range(40):
        link.drops = number in (10, 11, 12, 13)
        if number in range(5, 15):
            engine.edit(request)
        replay()
        engine.probe.source.flush()
    reads, _ = engine.recorded()
    assert reads.items() < engine.truth.items()
    assert {step for step, _ in reads} >= set(range(25, 42))
    assert set(engine.gaps()) == {"the collector fell behind, and events were dropped"}


def test_the_tokens_of_a_prefix_hit_are_sent_once_and_again_after_a_loss(late):
    engine = Engine("cpu", "pages")
    request = engine.admit()
    engine.lengths[request] = 8
    asked = []

    def step(count):
        batch = engine.batch({request: count})
        engine.probe.step(batch._replace(token_ids_of=lambda row, *span: asked.append(span) or list(range(*span))))
        engine.drain()

    step(2)
    step(1)
    engine.lengths[request] += 5  # a later chunk has a longer hit
    step(3)
    engine.probe.source.fail("a hook failed")
    step(1)
    step(1)
    assert asked == [(0, 8), (11, 16), (0, 19)]
    tokens = [event for event in engine.events if event.kind == Kind.TOKENS]
    assert all(event.numbers.tolist() == list(range(event.at, event.at + len(event.numbers))) for event in tokens)


def test_a_snapshot_gets_a_table_and_bytes_whatever_is_recorded(memory):
    engine = Engine(memory.device, "window", tensors="none")
    first = engine.admit()
    second = engine.admit()
    engine.step({first: 3, second: 20})
    at, slots = engine.batch({first: 1, second: 1}).attn_metadata[0].request_slots(1)
    assert (at, slots.tolist()) == (11, engine.slots(second)[11:])
    engine.kv[slots[0]] = 2
    digests, raw = engine.probe._fingerprinter.raw_kv.read(engine.pool, slots[:3])
    assert raw.view(np.float32).tolist() == [[2] * 8, [1] * 8, [1] * 8]
    assert digests[0] != digests[1] == digests[2]
