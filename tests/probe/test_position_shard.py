"""A pool of which each rank stores only some positions, and reads that stay within a chunk."""

import numpy as np
import pytest
import torch

from kvforensics.events.model import Kind, decode_columns
from kvforensics.events.position_shard import PositionShard
from kvforensics.events.runs import expand
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import PagedBlockTable
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.step.inputs import StepInputs
from tests.probe.fake_engine import Engine


@pytest.mark.parametrize("interleave", [1, 4])
def test_rows_count_the_slots_that_a_rank_is_dealt(interleave):
    slots = np.arange(48)
    dealt = slots.reshape(-1, 3, interleave)[:, 1].ravel()
    rows = np.arange(len(dealt))
    shard = PositionShard(1, 3, interleave)
    assert slots[shard.holds(slots)].tolist() == shard.widen(rows).tolist() == dealt.tolist()
    assert shard.local(slots).tolist() == [dealt.tolist().index(slot) if slot in dealt else -1 for slot in slots]
    assert shard.stops(rows + 1).tolist() == (dealt + 1).tolist()
    assert shard.stops(0) <= 0


@pytest.mark.parametrize("numbers", [[2, 2, 1], [-1, 2, 1], [0, 2, 0], [0, 2, 1 << 70]])
def test_a_stored_share_that_cannot_be_is_refused(numbers):
    with pytest.raises(ValueError, match="impossible share"):
        PositionShard.from_info({"slots": 64, "position_shard": numbers})


def step(engine, pool, positions, slot_mapping, **options):
    """One request, whose pages of 8 slots are 3 and 1."""
    length = positions[-1] + 1
    bounds = engine.tensor([0, len(positions)])
    table = PagedBlockTable(engine.tensor([[3, 1]]), 8)
    given = engine.tensor(slot_mapping), table, engine.tensor([length]), bounds
    metadata = AttentionMetadata(pool, *given, tokens_per_entry=8, skips_negative_slots=True, **options)
    tokens = engine.tensor(positions)
    engine.probe.step(StepInputs([1], tokens, tokens, bounds, [metadata], lambda: np.array([length]), None))
    engine.drain()


def slots_of(engine, kind):
    return [slot for event in engine.events if event.kind == kind for slot in expand(event.runs).tolist()]


def test_a_rank_records_every_token_and_fingerprints_only_its_own(memory):
    engine = Engine(memory.device, "pages")
    shard = PositionShard(1, 2, 2)
    kv = torch.rand(16, 8, device=memory.device)
    pool = engine.probe.add_pool(KVPool("shard", 32, 8, 8, kv, trash=shard.widen(0), shard=shard))
    step(engine, pool, range(8), [-1, -1, 12, 13, -1, -1, 14, -1])  # the write of position 7 is missing
    step(engine, pool, [8], [-1])
    assert slots_of(engine, Kind.WRITE) == list(range(24, 31))
    assert sorted(set(slots_of(engine, Kind.FINGERPRINT))) == [26, 27, 30, 31]
    [decode] = (decode_columns(event) for event in engine.events if event.kind == Kind.DECODE)
    assert decode[:4, 0].tolist() == [1, 8, 0, 8]


def test_a_read_starts_at_the_chunk_of_its_first_token(memory):
    engine = Engine(memory.device, "pages")
    pool = engine.probe.add_pool(KVPool("chunked", 32, 8, 8, trash=0))
    step(engine, pool, [7, 8], [31, 8], chunk_size=8)
    step(engine, pool, [9, 10], [9, 10], chunk_size=8)
    assert [(event.at, event.stop) for event in engine.events if event.kind == Kind.READ] == [(0, 9), (8, 11)]
