"""A receiver's checker, told by the sender's what was sent, with checkpoints on either side."""

import pytest

import kvforensics
from kvforensics.check.peer_transfers import events_from_peer, summarize_for_peer
from kvforensics.events.model import ABANDONED, Event, Kind
from tests.check.test_transfers import A_BYTES, B_BYTES, UNFILLED, receives, reserves, sends, short_transfer
from tests.collector.flight import ROTATE, Flight
from tests.scenes import A, B, fingerprint, on, pool, prefill, read
from tests.support import found


class Receiver(Flight):
    def __init__(self, folder, sender):
        self._sender = sender
        super().__init__(folder, key=b"shared")

    def learn(self, transfer, receipt):
        summary = summarize_for_peer(self._sender.pipeline.checker.state, transfer)
        declare = self.pipeline.ingest.declare_remote_request
        for event in events_from_peer(self.pipeline.checker.state, transfer, summary, receipt, declare):
            self.pipeline.store(event)

    def before_check(self, event):
        if event.kind == Kind.RECEIVE:
            self.learn(event.info["transfer"], event)
        return True

    def after_check(self, event):
        if event.kind == Kind.TRANSFER_END:
            self.learn(event.info["transfer"], None)


def both(folder, sending, receiving):
    sender = Flight(folder / "prefill", key=b"shared").feed([pool("prefill"), *renamed(sending)])
    receiver = Receiver(folder / "decode", sender).feed([pool(), *receiving])
    return sender.close(), receiver.close()


def renamed(events):
    return [each | {"pool": "prefill"} if isinstance(each, dict) and "pool" in each else each for each in events]


def test_a_right_transfer_is_verified_and_costs_no_further_event(tmp_path):
    _, files = both(tmp_path, sends("a", 1, A, A_BYTES), receives("a", 1, A, A_BYTES))
    capture = kvforensics.open(*files)
    assert (capture.verdict, len(capture.requests)) == ("clean", 1)


def test_a_short_transfer_is_found_by_the_receiver_alone_and_once_when_joined(tmp_path):
    sending, receiving = short_transfer()
    prefill_files, files = both(tmp_path, [*sending, ROTATE], [*receiving[:6], ROTATE, *receiving[6:]])
    for paths in (files, files[-1:], [*prefill_files, *files]):
        capture = kvforensics.open(*paths)
        assert (found(capture), len(capture.gaps), capture.to_dict()["coverage"]["unverified"]) == (UNFILLED, 0, [])
        assert capture.lineage("b").query("pool == 'kv'").wrote.tolist() == [True, False]


@pytest.mark.parametrize("minimal", [True, False])
def test_another_requests_kv_in_a_transfer_names_its_writer_on_the_other_node(tmp_path, minimal):
    [send] = [each for each in sends("b", 2, B, B_BYTES) if isinstance(each, Event)]
    sending = [*prefill("a", A, 0, "acme"), fingerprint(0, A_BYTES), *prefill("b", B, 4), send]
    capture = kvforensics.open(*both(tmp_path, sending, receives("b", 1, B, A_BYTES))[1])
    assert found(capture) == [("foreign-read", "bad-transfer", "b", "a", [[0, 4]])]
    assert capture.tenants.query("status == 'exposed'").tenant.tolist() == ["acme"]
    copy = kvforensics.open(kvforensics.export_redacted(capture, tmp_path / "copy", minimal=minimal))
    assert found(copy)[0][:2] == ("foreign-read", "bad-transfer")


def test_bytes_that_differ_from_the_senders_are_not_vouched_for(tmp_path):
    capture = kvforensics.open(*both(tmp_path, sends("a", 1, A, A_BYTES), receives("a", 1, A, [*A_BYTES[:3], 9]))[1])
    assert found(capture) == [("corrupt-read", "bad-transfer", "a", None, [[3, 4]])]


def test_taint_crosses_to_the_other_node(tmp_path):
    *computing, send, _ = sends("c", 3, A, A_BYTES)
    tainted = [*prefill("x", B, 8), *computing[:3], read("c", 8, 12), computing[-1]]
    sending = [*tainted, {"event": "request", "request": "a", "tokens": A}, on("share", "a", 0, 4), send]
    capture = kvforensics.open(*both(tmp_path, sending, receives("c", 1, A, A_BYTES))[1])
    assert [each[0::3] for each in found(capture)] == [("tainted-read", "c")]
    assert capture.to_dict()["findings"][0]["origin"]["writer"]["request"] == "x"


def test_a_late_write_is_known_from_a_segment_that_begins_after_it_was_given_up_on(tmp_path):
    given_up = [*reserves("a", 1, A), on("release", "a", 0, 4), Event(Kind.TRANSFER_END, ref=ABANDONED)]
    given_up[-1].info = {"transfer": "a"}
    landing = [*receives("b", 2, B, B_BYTES), ROTATE, fingerprint(0, A_BYTES), read("b", 0, 4)]
    _, files = both(tmp_path, [*sends("a", 1, A, A_BYTES), *sends("b", 2, B, B_BYTES)], [*given_up, ROTATE, *landing])
    for paths in (files, files[-1:]):
        assert found(kvforensics.open(*paths)) == [("foreign-read", "late-write", "b", "a", [[0, 4]])]
