"""A part of a rank's heads has the fingerprints that a rank with only those heads takes."""

import itertools

import pytest
import torch

from kvforensics.events.model import Kind
from kvforensics.events.runs import single
from kvforensics.probe import tp_mapping
from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.ranks import Rank
from tests.probe.fake_engine import Engine
from tests.probe.test_fingerprinter import of_kind


def pool_of(layers, paged=True):
    """`layers` is [layer, block, head, token, content], as vLLM lays it out for NIXL."""
    views = [layer.transpose(1, 2) for layer in layers]
    by_slot = [[view.flatten(0, 1)] for view in views]
    return KVPool("kv", 8, 4, 4, LayeredKV([], layers.dtype, views) if paged else LayeredKV(by_slot, layers.dtype))


@pytest.mark.parametrize("paged", [True, False])
def test_split_and_gathered_heads_match_a_smaller_ranks_fingerprints(memory, paged):
    engine = Engine(memory.device, "pages")
    layers = torch.randn(2, 2, 4, 4, 4).to(memory.device)
    whole = engine.probe.add_pool(pool_of(layers, paged))
    slots = torch.arange(8, device=memory.device)
    for half in layers.chunk(2, 2):
        engine.probe.receive(1, engine.probe.add_pool(pool_of(half.clone(), paged)), slots, range(8), transfer="half")
    engine.probe.head_transfers.send(1, ["0", "1"], whole, single(0, 8))
    engine.probe.head_transfers.receive(1, ["0", "1"], whole, slots, range(8))

    *halves, first, second, gathered = (event.digests.tolist() for event in of_kind(engine, Kind.RECEIVE))
    assert [event.digests.tolist() for event in of_kind(engine, Kind.SEND)] == [first, second] == halves
    assert first != second != gathered


def test_bytes_that_changed_before_a_split_are_reported_first(memory):
    engine = Engine(memory.device, "pages")
    layers = torch.randn(2, 2, 4, 4, 4).to(memory.device)
    pool = engine.probe.add_pool(pool_of(layers))
    engine.probe.receive(1, pool, torch.arange(8, device=memory.device), range(8), transfer="earlier")
    engine.drain()
    layers[0, 1, 3, 2] += 1
    engine.probe.head_transfers.send(1, ["0", "1"], pool, single(0, 8))
    engine.drain()
    assert [event.kind for event in engine.events[-3:]] == [Kind.FINGERPRINT, Kind.SEND, Kind.SEND]
    assert engine.events[-3].runs.tolist() == [[6, 7]]


def heads_of(rank, size, total):
    first = rank * total // size
    return list(range(first, first + max(1, total // size)))


@pytest.mark.parametrize("total", [1, 2, 8])
def test_every_rank_awaits_just_the_transfers_that_have_its_heads(total):
    def side(size):
        pool = pool_of(torch.zeros(1, 2, max(1, total // size), 4, 4))
        return [(Rank("kv", "", None, rank, size), pool, heads_of(rank, size, total)) for rank in range(size)]

    for prefill, decode in itertools.product([1, 2, 4, 16], repeat=2):
        sent = {}
        for rank, pool, heads in side(prefill):
            shards = tp_mapping.split_shards(rank, pool, decode // prefill) or [rank.shard]
            each = len(heads) // len(shards)
            sent |= {shard: heads[index * each :][:each] for index, shard in enumerate(shards)}
        awaited = [tp_mapping.senders_of(rank, pool, prefill, total) for rank, pool, _ in side(decode)]
        for senders, (_, _, heads) in zip(awaited, side(decode), strict=True):
            assert [head for shard in senders.shards for head in sent[shard]] == heads
            assert senders.info.get("receivers", 1) == sum(other.shards == senders.shards for other in awaited)
