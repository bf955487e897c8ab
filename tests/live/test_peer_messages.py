"""Everything that a peer sends is validated."""

import dataclasses
import json
import random
import time

import numpy as np
import pytest

from kvforensics.check.pending_transfers import PendingTransfer
from kvforensics.check.results import TaintOrigin
from kvforensics.check.transfer_summary import RemoteRequest, RunLengths, TransferSummary
from kvforensics.collector.peers import messages
from kvforensics.collector.peers.channel import ChannelError
from kvforensics.collector.peers.messages import TransferReply


def encoded(*column):
    return RunLengths.encode(np.array(column))


def labelled(labels, prompt_length=1, status="open"):
    return dict.fromkeys((3, 8), RemoteRequest(labels, prompt_length, status, False))


def reply(transfer="room", **changes):
    summary = TransferSummary(
        PendingTransfer(8, size=2, complete=True),
        writers=encoded(8, 3),
        position_offsets=encoded(0, 0),
        taints=encoded(0, 5),
        origins={5: TaintOrigin("cache-key", 8, 3)},
        contexts=np.array([5, 2**64 - 1], np.uint64),
        fingerprints=np.array([7, 8], np.uint64),
        labels={
            8: RemoteRequest({"name": "b"}, 4, "open", True),
            3: RemoteRequest({"name": "a", "tenant": "acme"}, 4, "finished", False),
        },
    )
    return TransferReply(transfer, dataclasses.replace(summary, **changes))


def test_a_reply_arrives_as_it_left():
    heard = messages.decode_reply(messages.encode_reply(reply()))
    assert (heard.transfer, heard.complete) == ("room", True)
    np.testing.assert_equal(dataclasses.asdict(heard.summary), dataclasses.asdict(reply().summary))


@pytest.mark.parametrize(
    "changes",
    [
        {"writers": encoded(8, 4)},
        {"writers": encoded(-1, 3)},
        {"writers": encoded(8, 3, 3)},
        {"writers": RunLengths(np.array([8, 3, 3, -1], "<i8").data)},
        {"writers": RunLengths(np.array([8, 2, 0], "<i8").data)},
        {"taints": encoded(5, 2)},
        {"position_offsets": encoded(-1, -1)},
        {"position_offsets": encoded(2**63 - 1, 2**63 - 1)},
        {"fingerprints": np.array([7], np.uint64)},
        {"pending": PendingTransfer(8, position=-1)},
        {"pending": PendingTransfer(9)},
        {"pending": PendingTransfer(0)},
        {"transfer": 7},
        {"labels": {}},
        {"labels": labelled({"tenant": "no name"})},
        {"labels": labelled({"name": "a", "after_gap": "x"})},
        {"labels": labelled({"name": "a"}, prompt_length=1 << 40)},
        {"labels": labelled({"name": "a"}, status="<b>")},
        {"origins": {5: TaintOrigin("no such cause", 8, 3)}},
        {"origins": {5: TaintOrigin("cache-key", 8, 4)}},
        {"origins": {5: TaintOrigin("cache-key", 0, 3)}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_reply_that_points_nowhere_is_refused(changes):
    with pytest.raises(ChannelError):
        messages.decode_reply(messages.encode_reply(reply(**changes)))


def test_damaged_messages_raise_nothing_else():
    chance = random.Random(0)
    refused = 0
    queries = json.dumps([["want", "room", 1]]).encode()
    for decode, whole in ((messages.decode_reply, messages.encode_reply(reply())), (messages.decode_queries, queries)):
        for _ in range(1500):
            at = chance.randrange(len(whole))
            try:
                decode(whole[:at] + bytes(chance.choices(b'\0\xff[]{}",1.e', k=2)) + whole[at + chance.randrange(9) :])
            except ChannelError:
                refused += 1
    assert refused > 2000
    with pytest.raises(ChannelError):
        messages.decode_queries(b"[" * 100_000)


@pytest.mark.parametrize(("size", "kept"), [(1 << 26, 4), (1, 8192)], ids=["by bytes", "by number"])
def test_replies_that_nobody_asks_for_are_forgotten(size, kept):
    cache = messages.reply_cache(lambda reply: size)
    for number in range(kept + 1):
        cache[str(number)] = number
    assert sorted(cache.values()) == list(range(1, kept + 1))
    cache.expire(time.monotonic() + 15 * 60)
    assert not cache
