"""What passes between collectors: secret, tamper-proof, and checked."""

import json
import random
import socket
import struct

import numpy as np
import pytest

from kvforensics.check.pool import SlotProvenance
from kvforensics.check.remote import Remote, RemoteRequest
from kvforensics.check.results import TaintOrigin
from kvforensics.collector.live import recent
from kvforensics.collector.peers import messages
from kvforensics.collector.peers.channel import ChannelError, PeerChannel, WrongKey
from kvforensics.collector.peers.messages import TransferReply
from tests.support import wait_for


class Tapped:
    """Two channels, with the test between them."""

    def __init__(self, key=b"key"):
        with socket.create_server(("127.0.0.1", 0)) as server:
            ends = [(socket.create_connection(server.getsockname()), server.accept()[0]) for _ in range(2)]
        self.caller, self.called = PeerChannel(ends[0][0], key, True, 100), PeerChannel(ends[1][0], b"key", False, 100)
        self._taps, self.seen = [each[1] for each in ends], b""

    def _pass_on(self, index):
        data = self._taps[index].recv(1000)
        self.seen += data * (not index)
        self._taps[1 - index].sendall(data)

    def shake_hands(self):
        def turn(channel, done):
            wait_for(lambda: channel.exchange() or done(), 10)

        for index, channel in enumerate((self.caller, self.called)):
            channel.flush()
            self._pass_on(index)
        turn(self.caller, lambda: self.caller._challenges)
        self._pass_on(0)
        turn(self.called, lambda: self.called.trusted)
        self._pass_on(1)
        turn(self.caller, lambda: self.caller.trusted)
        return self

    def sealed(self, message):
        self.caller.send(message)
        self.caller.flush()
        return self._taps[0].recv(1000)

    def deliver(self, data):
        self._taps[1].sendall(data)
        return wait_for(self.called.exchange, 10)


def test_messages_are_secret_and_count_once_unchanged_and_in_order():
    link = Tapped().shake_hands()
    first = link.sealed(b"acme-1")
    assert b"acme" not in first and link.deliver(first) == [b"acme-1"]
    with pytest.raises(ChannelError, match="changed"):
        link.deliver(first)
    link = Tapped().shake_hands()
    with pytest.raises(ChannelError, match="changed"):
        link.deliver(link.sealed(b"acme-1").replace(b"\x00\x00\x00", b"\x00\x00\x00!", 1))


def test_neither_another_key_nor_a_recorded_handshake_is_trusted():
    with pytest.raises(WrongKey):
        Tapped(b"other").shake_hands()
    with pytest.raises(WrongKey):
        Tapped().deliver(Tapped().shake_hands().seen)


def test_a_port_that_is_joined_to_itself_is_no_wrong_key():
    with socket.socket() as connection:
        connection.bind(("127.0.0.1", 0))
        connection.connect(connection.getsockname())
        with pytest.raises(ChannelError, match="echo"):
            wait_for(PeerChannel(connection, b"key", True, 100).exchange, 10)


def test_a_large_message_is_refused_by_its_length():
    with pytest.raises(ChannelError, match="size limit"):
        Tapped().shake_hands().deliver(struct.pack("<I", 1 << 31))


def answer(**changes):
    columns = {"context": [5, 2**64 - 1], "writer": [1, 2], "position": [0, 1], "computed": [0, 0], "taint": [0, 1]}
    columns |= {"fingerprint": [7, 8]} | {name: changes.pop(name) for name in ("writer", "taint") if name in changes}
    stamps = SlotProvenance(
        *(np.array(columns[name], np.uint64 if name == "context" else int) for name in SlotProvenance._fields)
    )
    parties = [
        RemoteRequest({"name": "b"}, 4, "open", True),
        RemoteRequest({"name": "a", "tenant": "acme"}, 4, "finished", False),
    ]
    return TransferReply(Remote("room", 0, stamps, parties, [TaintOrigin("cache-key", 1, 2)])._replace(**changes), True)


def test_an_answer_arrives_as_it_left():
    told, heard = answer(), messages.decode_answer(messages.encode_answer(answer()))
    assert heard.whole and heard.remote._replace(stamps=None) == told.remote._replace(stamps=None)
    assert [each.tolist() for each in heard.remote.stamps] == [each.tolist() for each in told.remote.stamps]


@pytest.mark.parametrize(
    "changes",
    [
        {"writer": [1, 3]},
        {"writer": [-1, 1]},
        {"taint": [2, 0]},
        {"position": -1},
        {"transfer": 7},
        {"parties": []},
        {"parties": [RemoteRequest({"tenant": "no name"}, 1, "open", False)] * 2},
        {"parties": [RemoteRequest({"name": "a", "after_gap": "x"}, 1, "open", False)] * 2},
        {"parties": [RemoteRequest({"name": "a"}, 1 << 40, "open", False)] * 2},
        {"parties": [RemoteRequest({"name": "a"}, 1, "<b>", False)] * 2},
        {"origins": [TaintOrigin("no such cause", 1, 2)]},
        {"origins": [TaintOrigin("cache-key", 1, 3)]},
    ],
    ids=str,
)
def test_an_answer_that_points_nowhere_is_refused(changes):
    with pytest.raises(ChannelError):
        messages.decode_answer(messages.encode_answer(answer(**changes)))


def test_damaged_messages_raise_nothing_else():
    chance, refused = random.Random(0), 0
    wishes = json.dumps([["want", "room", 1]]).encode()
    for decode, whole in ((messages.decode_answer, messages.encode_answer(answer())), (messages.decode_wishes, wishes)):
        for _ in range(1500):
            at = chance.randrange(len(whole))
            try:
                decode(whole[:at] + bytes(chance.choices(b'\0\xff[]{}",1.e', k=2)) + whole[at + chance.randrange(9) :])
            except ChannelError:
                refused += 1
    assert refused > 2000
    with pytest.raises(ChannelError):
        messages.decode_wishes(b"[" * 100_000)


def test_parcels_that_nobody_comes_for_are_forgotten():
    shelf = recent.Shelf()
    for number in range(5):
        shelf.put(str(number), number, 1 << 26)
    assert [shelf.get(str(number)) for number in range(5)] == [None, 1, 2, 3, 4]
