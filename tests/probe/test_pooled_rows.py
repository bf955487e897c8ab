"""A row that pools several tokens is in the slot of its last token, and no other slot has a fingerprint of it."""

import torch

from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.model import FIRST_DIGEST, NO_BYTES, Event, Kind
from kvforensics.events.runs import expand, single
from kvforensics.events.settings import Settings
from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.hashing import SlotHasher
from kvforensics.probe.device.torch_ops import TorchOps

PAGE = 8
SLOTS = 3 * PAGE


def pooled_kv(device, *ratios):
    """Pages are padded, as an engine aligns them."""
    parts = [torch.ones(3, PAGE // ratio + 1, 8, device=device)[:, :-1] for ratio in ratios]
    return LayeredKV([], torch.float32, parts, PAGE)


def test_a_row_counts_only_in_the_slot_of_its_last_token(memory):
    kv = pooled_kv(memory.device, 2, 8)
    hasher = SlotHasher(kv, "seed")
    slots = torch.arange(SLOTS, device=memory.device)
    before, _ = memory.ops.fingerprints(hasher, slots)
    assert before.nonzero().flatten().tolist() == list(range(1, SLOTS, 2))

    kv.paged[0][1, 2, 5] = 2
    kv.paged[1][2, 0, 0] = float("nan")
    after, nans = memory.ops.fingerprints(hasher, slots)
    assert (after != before).nonzero().flatten().tolist() == [PAGE + 5, 2 * PAGE + 7]
    assert nans.nonzero().flatten().tolist() == [2 * PAGE + 7]
    assert torch.equal(after, TorchOps().fingerprints(hasher, slots)[0])


def test_slots_without_bytes_get_no_fingerprint():
    """Theirs would be the same whoever wrote them, and so would clear a slot that was reused during a gap."""
    kv = pooled_kv("cpu", 4, 8)
    digests, _ = TorchOps().fingerprints(SlotHasher(kv, "seed"), torch.arange(PAGE))
    stored = []
    source = SourceIngest(Ingest(Settings(), stored.append), {})
    source.feed(Event(Kind.POOL, pool=1, info=KVPool("kv", SLOTS, PAGE, PAGE, kv).info()))
    for kind, stop in ((Kind.FINGERPRINT, 3), (Kind.FINGERPRINT, PAGE), (Kind.RECEIVE, PAGE)):
        source.feed(Event(kind, pool=1, runs=single(0, stop), digests=digests.numpy()[:stop]))

    _, _, fingerprint, receive = stored
    assert expand(fingerprint.runs).tolist() == [3, 7]
    assert fingerprint.digests.min() >= FIRST_DIGEST
    assert (receive.digests != NO_BYTES).nonzero()[0].tolist() == [3, 7]
