"""Prefill and decode collectors. The real engines are in tests/engines/sglang/test_live.py."""

import socket
import threading
import time

import pytest

import kvforensics
from kvforensics.collector.live_options import HostPort
from kvforensics.collector.peers import channel, resolver, tls, transfer_server, wait_budget
from kvforensics.events.model import ABANDONED, Kind
from tests.check.test_transfers import (
    A_BYTES,
    B_BYTES,
    UNFILLED,
    receives,
    reserves,
    sends,
    short_transfer,
    tail,
    transfer,
)
from tests.live.nodes import local
from tests.scenes import A_HAS_LEFT, B_ARRIVES, A, B, fingerprint, on, pool, prefill, read
from tests.support import found

GIVES_UP = [*reserves("a", 1, A), on("release", "a", 0, 4), transfer(Kind.TRANSFER_END, 0, "a", ref=ABANDONED)]
LANDS = [fingerprint(2, A_BYTES[2:]), read("b", 0, 4)]
LATE = [("foreign-read", "late-write", "b", "a", [[2, 4]])]


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """So that a busy machine changes no result."""
    monkeypatch.setattr(wait_budget, "WAIT_SECONDS", 20.0)


@pytest.fixture
def impatient(patient, monkeypatch):
    monkeypatch.setattr(wait_budget, "WAIT_SECONDS", 0.3)


@pytest.fixture
def quick_to_worry(monkeypatch):
    monkeypatch.setattr(channel, "SILENT_SECONDS", 0.6)
    monkeypatch.setattr(channel, "HEARTBEAT_SECONDS", 0.02)


def linked(cluster, senders=1):
    prefills = [cluster.node(f"prefill-{index}", listen=local()) for index in range(senders)]
    decode = cluster.node("decode", peers=tuple(each.options.listen for each in prefills))
    cluster.until(lambda: decode.scrape()("peers_connected") == senders)
    return *prefills, decode


def started(node, **info):
    return node.engine(**info).run([pool()])


def in_room(room, events):
    for event in events:
        if not isinstance(event, dict):
            event.info["transfer"] = room
    return events


def troubles(node):
    return [(line["alert"], line["kind"]) for line in node.lines()]


def test_a_short_transfer_alerts_and_the_decode_capture_is_conclusive_alone(cluster):
    sender, receiver = linked(cluster)
    sent, received = short_transfer()
    started(sender).run(sent)
    started(receiver).run(received)
    assert receiver.scrape()("receipts_total", sender="known") == 2
    assert receiver.findings() == UNFILLED
    alone = kvforensics.open(receiver.folder)
    joined = kvforensics.open(sender.close(), receiver.folder)
    assert found(alone) == found(joined) == UNFILLED
    assert alone.to_dict()["coverage"]["unverified"] == [] and alone.gaps.empty and joined.gaps.empty
    # The summary in the decode capture and the prefill capture's own record are the same request.
    assert joined.requests.response.nunique() == joined.requests.request.nunique() == 2
    assert not joined.tenants.why.str.contains("not in this capture").any()


@pytest.mark.parametrize("scene", [(sends("a", 1, A, A_BYTES), receives("a", 1, A, A_BYTES)), tail(1, 3)])
def test_a_receipt_waits_for_a_sender_that_is_behind(cluster, scene):
    other, sender, receiver = linked(cluster, senders=2)
    engine = started(receiver)
    frame = engine.frame(*scene[1])
    for _ in range(5):
        assert receiver.monitor.should_defer(frame)
        cluster.turn()
    started(sender).run(scene[0])
    engine.take(frame)
    assert kvforensics.open(receiver.close()).verdict == "clean" and not receiver.lines() and not other.lines()


def test_a_sender_that_sent_anothers_kv_is_caught_where_only_it_knows_whose(cluster):
    sender, receiver = linked(cluster)
    wrong = sends("b", 2, B, B_BYTES)
    wrong[-2].runs = wrong[-2].runs + 8
    started(sender).run([*prefill("a", A, 8, "acme"), fingerprint(8, A_BYTES), *wrong])
    started(receiver).run(receives("b", 1, B, A_BYTES))
    assert receiver.findings() == [("foreign-read", "bad-transfer", "b", "a", [[0, 4]])]
    assert receiver.lines()[0]["writer"] == {"request": "a", "tenant": "acme"}


@pytest.mark.slow
@pytest.mark.parametrize("rotate", [False, True])
def test_a_late_write_names_both_requests(cluster, rotate):
    slow, quick, receiver = linked(cluster, senders=2)
    started(slow).run(sends("a", 1, A, A_BYTES))
    started(quick).run(sends("b", 1, B, B_BYTES))
    engine = started(receiver).run(GIVES_UP)
    for node in cluster.nodes * rotate:
        node.pipeline.rotate()
    engine.run(receives("b", 2, B, B_BYTES))
    cluster.turn()
    engine.run(LANDS)
    assert receiver.findings() == found(kvforensics.open(receiver.folder)) == LATE
    assert found(kvforensics.open(slow.close(), quick.close(), receiver.folder)) == LATE


@pytest.mark.slow
@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("before_the_receipt", [False, True])
def test_a_late_write_whose_bytes_outrun_the_senders_word(cluster, last, before_the_receipt):
    slow, quick, receiver = linked(cluster, senders=2)
    started(quick).run(sends("b", 1, B, B_BYTES))
    second = receives("b", 2, B, B_BYTES[:2] + (A_BYTES if before_the_receipt else B_BYTES)[2:])
    engine = started(receiver).run([*GIVES_UP, *second[:3]])
    slow.paused = True
    done = threading.Event()
    late = sends("a", 1, A, A_BYTES)
    late[-2].ref = int(last)

    def send_late():
        time.sleep(0.2)
        started(slow).run(late)
        while not done.wait(0.002):
            slow.turn()

    (thread := threading.Thread(target=send_late)).start()
    engine.run([*second[3:], *LANDS])
    done.set()
    thread.join()
    assert receiver.findings() == LATE


def test_an_abandoned_transfer_that_never_arrives_starts_no_wait(cluster, monkeypatch):
    sender, receiver = linked(cluster)
    started(sender).run(sends("b", 1, B, B_BYTES))
    engine = started(receiver).run(GIVES_UP)
    frame = engine.frame(*receives("b", 2, B, B_BYTES), fingerprint(0, B_BYTES), read("b", 0, 4))
    cluster.until(lambda: not receiver.monitor.should_defer(frame))  # the reply about b has come
    monkeypatch.setattr(wait_budget.WaitBudget, "limit", lambda *_: pytest.fail("a wait began"))
    engine.take(frame)
    assert kvforensics.open(receiver.close()).verdict == "clean"


@pytest.mark.slow
def test_waits_do_not_add_up_and_what_was_not_heard_is_unverified(cluster, impatient):
    _, receiver = linked(cluster)
    engine = started(receiver)

    def frame(number):
        return engine.frame(*receives(f"r{number}", number, A, A_BYTES), on("release", f"r{number}", 0, 4))

    assert [engine.take(each) for each in [frame(1), frame(2), frame(3)]] == [True, False, False]
    assert engine.take(frame(4))
    assert receiver.scrape()("receipts_total", sender="unknown") == 4
    assert (receiver.findings(), kvforensics.open(receiver.folder).verdict) == ([], "inconclusive")


def test_an_id_that_is_used_again_is_not_answered_with_the_old_reply(cluster):
    sender, receiver = linked(cluster)
    source = started(sender).run(sends("a", 1, A, A_BYTES))
    engine = started(receiver)
    engine.run([*receives("a", 1, A, A_BYTES), on("release", "a", 0, 4)])
    frame = engine.frame(*in_room("a", receives("b", 2, B, B_BYTES)))
    for _ in range(5):
        assert receiver.monitor.should_defer(frame)
        cluster.turn()
    source.run(in_room("a", sends("b", 2, B, B_BYTES)))
    engine.take(frame)
    assert kvforensics.open(receiver.close()).verdict == "clean"


@pytest.mark.slow
@pytest.mark.parametrize("with_bytes", [True, False])
def test_an_old_reply_that_comes_too_late_accuses_nobody(cluster, impatient, with_bytes):
    sender, receiver = linked(cluster)
    engine = started(receiver).run([*receives("a", 1, A, A_BYTES * with_bytes), on("release", "a", 0, 4)])
    for _ in range(5):
        cluster.turn()
    started(sender).run(sends("a", 1, A, A_BYTES))
    engine.run(in_room("a", receives("b", 2, B, B_BYTES * with_bytes)))
    assert (receiver.findings(), kvforensics.open(receiver.folder).verdict) == ([], "inconclusive")


def test_one_reply_serves_several_ranks_one_after_the_other(cluster):
    sender, receiver = linked(cluster)
    started(sender).run(sends("a", 1, A, A_BYTES))
    for rank in range(2):
        events = receives("a", 1, A, [each + 1000 * (1 + rank) for each in A_BYTES])
        events[-2].info |= {"receivers": 2, "sliced": True}
        started(receiver, server="decode", rank=rank, ranks=2).run(events)
    assert kvforensics.open(receiver.close()).verdict == "clean"


def test_a_key_that_does_not_match_alerts_on_both_sides_until_it_does(cluster):
    sender = cluster.node("prefill", listen=local(), on_finding=f"touch {cluster.folder}/ran")
    receiver = cluster.node("decode", key=b"other", peers=(sender.options.listen,))
    cluster.until(lambda: sender.lines() and receiver.lines())
    assert sender.scrape()("peer_key_mismatch", peer="127.0.0.1") == 1
    assert receiver.scrape()("peer_key_mismatch", peer=str(sender.options.listen)) == 1
    started(sender).run(sends("a", 1, A, A_BYTES))
    engine = started(receiver)
    assert not engine.take(engine.frame(*receives("a", 1, A, A_BYTES)))
    assert kvforensics.open(receiver.close()).verdict == "inconclusive"
    assert troubles(receiver) == [("warning", "key-mismatch")]
    assert sender.lines()[0]["key"] != receiver.lines()[0]["key"]
    for _ in range(5):
        cluster.turn()
    cluster.node("mended", peers=(sender.options.listen,))
    cluster.until(lambda: len(sender.lines()) == 2)
    assert troubles(sender) == [("warning", "key-mismatch"), ("recovery", "key-mismatch")]
    assert not sender.scrape()("peer_key_mismatch") and not (cluster.folder / "ran").exists()


@pytest.mark.slow
def test_a_peer_that_stops_or_dies_is_silent_until_it_is_back(cluster, quick_to_worry):
    sender, receiver = linked(cluster)
    idle_until = time.monotonic() + 1
    cluster.until(lambda: time.monotonic() > idle_until)
    assert not receiver.lines()
    sender.paused = True
    cluster.until(lambda: receiver.scrape()("peer_silent"))
    sender.paused = False
    cluster.until(lambda: not receiver.scrape()("peer_silent"))
    sender.close()
    engine = started(receiver)
    events = receives("a", 1, A, A_BYTES)
    engine.run(events[:3])
    cluster.until(lambda: receiver.scrape()("peer_silent"))
    started(cluster.node("again", listen=sender.options.listen)).run(sends("a", 1, A, A_BYTES))
    cluster.until(lambda: not receiver.scrape()("peer_silent"))
    engine.run(events[3:])
    assert kvforensics.open(receiver.close()).verdict == "clean"
    assert troubles(receiver) == [("warning", "silent-peer"), ("recovery", "silent-peer")] * 2
    assert "Connection refused" in receiver.lines()[2]["message"]


@pytest.mark.slow
def test_a_name_is_followed_as_its_addresses_change(cluster, monkeypatch, quick_to_worry):
    port = local().port
    hosts = []
    monkeypatch.setattr(resolver, "RESOLVE_SECONDS", 0.02)
    monkeypatch.setattr(resolver, "resolve", lambda name: [HostPort(host, name.port) for host in hosts])
    first, _ = (cluster.node(host, listen=HostPort(host, port)) for host in ("127.0.0.2", "127.0.0.3"))
    receiver = cluster.node("decode", peers=(HostPort("prefills", port),))
    assert "does not resolve" in cluster.until(receiver.lines)[0]["message"]
    hosts += ["127.0.0.2", "127.0.0.3"]
    cluster.until(lambda: receiver.scrape()("peers_connected") == 2)
    hosts.remove("127.0.0.2")
    first.close()
    cluster.until(lambda: receiver.scrape()("peer_silent", peer=f"127.0.0.2:{port}") is None)
    assert (receiver.scrape()("peers_connected"), receiver.scrape()("peer_silent")) == (1, 0)
    assert troubles(receiver) == [("warning", "silent-peer"), ("recovery", "silent-peer")]


def test_a_host_with_two_kinds_of_address_is_one_peer():
    assert resolver.resolve(HostPort("localhost", 1)) == [HostPort("127.0.0.1", 1)]


@pytest.mark.slow
def test_the_wrong_port_is_named_as_such(cluster, quick_to_worry):
    receiver = cluster.node("decode", peers=(cluster.node("prefill").options.metrics,))
    assert cluster.until(receiver.lines)[0]["kind"] == "silent-peer"


def test_idle_and_non_tls_clients_raise_no_alert_and_keep_no_collector_out(cluster):
    sender = cluster.node("prefill", listen=local())
    idle = [socket.create_connection(sender.options.listen) for _ in range(transfer_server.MAX_UNAUTHENTICATED + 10)]
    idle[-1].sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
    idle[-2].sendall(b"\x16\x03\x01\x02\x00\x01")  # the start of a handshake that never goes on
    receiver = cluster.node("decode", peers=(sender.options.listen,))
    cluster.until(lambda: receiver.scrape()("peers_connected"))
    idle[0].settimeout(10)
    assert idle[0].recv(100) == b"", "the oldest was to be disconnected"
    for connection in idle:
        connection.close()
    assert not sender.lines()


def test_a_listener_that_cannot_set_up_tls_says_why(cluster, monkeypatch):
    def without_proc(key, server_side):
        raise FileNotFoundError(2, "No such file or directory")

    monkeypatch.setattr(tls, "context", without_proc)
    sender = cluster.node("prefill", listen=local())
    with socket.create_connection(sender.options.listen):
        [line] = cluster.until(sender.lines)
    assert "cannot set up TLS for --listen (No such file or directory)" in line["message"]


def test_a_port_that_accepts_and_says_nothing_holds_up_no_alert(cluster):
    with socket.create_server(address := local()):
        receiver = cluster.node("decode", peers=(address,))
        cluster.turn()
        receiver.engine().run([*A_HAS_LEFT, B_ARRIVES, read("b", 0, 4)])
        cluster.until(lambda: receiver.lines("finding"))
        assert (receiver.scrape()("peers_connected"), receiver.lines("warning")) == (0, [])
