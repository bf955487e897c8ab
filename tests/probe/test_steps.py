"""From an engine's tables to events: every entry of every step is accounted for, and only changes are sent."""

import itertools

import numpy as np
import pytest
import torch

from kvforensics.events.model import Kind
from kvforensics.probe.cache.pool import UnknownLayout
from kvforensics.probe.device import d2h_queue
from kvforensics.probe.step import section, shadow_table
from tests.probe.conftest import INTERPRETED
from tests.probe.fake_engine import SHAPES, Engine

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
    for name, value in {"_MIN_GROWTH_ROOM": 6, "_LOW_ROOM": 3, "_MARGIN": 0}.items():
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
    follow = shadow_table.ShadowTable.apply_log
    monkeypatch.setattr(
        shadow_table.ShadowTable, "apply_log", lambda *given: logged.append(len(given[2])) or follow(*given)
    )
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
    monkeypatch.setattr(section, "_MAX_EDITS", 8)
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
def test_a_wild_index_is_refused_on_the_host_and_leaves_the_device_alive(memory, wild):
    engine = Engine(memory.device, "packed", tensors="all")
    for field in ("slot_mapping", "kv_indptr", "entries"):
        batch = engine.batch({engine.admit(): 3})
        [metadata] = batch.attn_metadata
        owner = metadata if field == "slot_mapping" else metadata.block_table
        values = getattr(owner, field).long()
        spoilt = owner._replace(**{field: wild * 4 + (values if field == "kv_indptr" else torch.zeros_like(values))})
        metadata = spoilt if field == "slot_mapping" else metadata._replace(block_table=spoilt)
        with pytest.raises(UnknownLayout):
            engine.probe.step(batch._replace(attn_metadata=[metadata]))
            engine.drain()
        engine.probe.source.fail("a hook failed")
    engine.step({(request := engine.admit()): 3})
    assert engine.recorded()[0][4, request] == engine.truth[4, request]


def test_a_snapshot_gets_a_table_and_bytes_whatever_is_recorded(memory):
    engine = Engine(memory.device, "window", tensors="none")
    first = engine.admit()
    second = engine.admit()
    engine.step({first: 3, second: 20})
    at, slots = engine.batch({first: 1, second: 1}).attn_metadata[0].request_slots(1)
    assert (at, slots.tolist()) == (11, engine.slots(second)[11:])
    engine.kv[slots[0]] = 2
    digests, raw = engine.probe._fingerprinter.read_raw_kv(engine.pool, slots[:3])
    assert raw.view(np.float32).tolist() == [[2] * 8, [1] * 8, [1] * 8]
    assert digests[0] != digests[1] == digests[2]
