"""What a front end says of a request reaches that request, and no other."""

import tempfile

import pytest

import kvforensics
from kvforensics.collector.sources.labels import PendingLabels
from kvforensics.events.model import Event, Kind
from kvforensics.events.request_ids import spellings
from kvforensics.probe import response_ids
from kvforensics.probe.transport.source import EventSource
from tests.collector.test_shutdown import Node
from tests.collector.web_runtime import record


def test_a_collector_that_is_behind_tells_the_uses_of_one_id_apart():
    labels = PendingLabels()
    for time, tenant in ((1.0, "acme"), (3.0, "beta")):
        labels.add(0, 0, "same", time, {"tenant": tenant})
    arrivals = [2.0, 4.0, 2.1, 4.1, 0.5]  # on one rank, on another, and from before either
    assert [labels.claim(7, 0, "same", at).get("tenant") for at in arrivals] == ["acme", "beta", "acme", "beta", None]


def test_one_id_that_is_used_on_one_engine_and_then_on_another_keeps_both_tenants():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        node = Node(folder)
        front_end = EventSource(node.settings, {"front_end": True})
        engines = [EventSource(node.settings, {"engine": "sglang"}) for _ in range(2)]
        for engine, tenant in zip(reversed(engines), ("first", "second"), strict=True):
            label = {"name": "same", "pid": 0, "port": 0, "late": False, "tenant": tenant}
            front_end.emit(Event(Kind.LABEL, info=label))
            front_end.flush()
            engine.declare(Event(Kind.REQUEST, 1, info={"name": "same", "context": ""}))
            engine.flush()
        node.kill(front_end, *engines)
    assert [event.info.get("tenant") for event in node.events if event.kind == Kind.REQUEST] == ["first", "second"]


def test_requests_that_are_sent_at_once_under_one_id_get_no_tenant():
    labels = PendingLabels()
    for time, tenant in ((1.0, "acme"), (1.1, "beta")):
        labels.add(0, 0, "same", time, {"tenant": tenant, "client_id": "same"})
    assert [labels.claim(7, 0, "same", at) for at in (2.0, 2.1)] == [{"client_id": "same"}] * 2


def test_two_servers_may_use_one_id():
    labels = PendingLabels()
    for port, tenant in ((8000, "acme"), (8001, "beta")):
        labels.add(0, port, "same", 1.0, {"tenant": tenant})
    assert [labels.claim(7, port, "same", 2.0).get("tenant") for port in (8000, 8001, 8002)] == ["acme", "beta", None]


@pytest.mark.slow
def test_an_id_that_is_made_after_the_request_has_ended_is_the_clients(tmp_path):
    headers = {"X-Tenant": "acme", "X-Request-Id": "ticket"}
    calls = [{"name": "own", "headers": headers, "reply": '{"id":"msg_1"}'}, {"name": "other"}]
    record(tmp_path / "capture", calls, "--tenant-header", "X-Tenant")
    capture = kvforensics.open(tmp_path / "capture")
    assert capture.requests.request.tolist() == ["msg_1", "other"]
    for name in ("own", "msg_1", "ticket"):
        assert [each["tenant"] for each in capture.explain(name).to_dict()["requests"]] == ["acme"]


@pytest.mark.slow
def test_a_request_that_runs_on_another_host_gets_its_tenant_when_both_captures_are_read(tmp_path):
    call = {"name": "far", "headers": {"X-Tenant": "acme"}}
    record(tmp_path / "front", [{"name": "near"}, call | {"served": False}], "--tenant-header", "X-Tenant")
    record(tmp_path / "engine", [call | {"labelled": False}])
    requests = kvforensics.open(tmp_path / "front", tmp_path / "engine").requests
    assert requests.dropna(subset="tenant")[["request", "tenant"]].values.tolist() == [["far", "acme"]]


@pytest.mark.slow
def test_a_request_that_is_passed_on_just_before_recording_starts_gets_its_tenant(tmp_path):
    call = {"name": "early", "headers": {"X-Tenant": "acme"}, "start": str(tmp_path / "capture")}
    record(tmp_path / "capture", [call], "--tenant-header", "X-Tenant", "--standby")
    assert kvforensics.open(tmp_path / "capture").requests[["request", "tenant"]].values.tolist() == [["early", "acme"]]


@pytest.mark.parametrize(
    ("chunk", "own"),
    [
        (b'{"id":"cmpl-1","choices":[]}', "cmpl-1"),
        (b'data: {"object": "chunk", "created": 17, "id": "cmpl-1"}\n\n', "cmpl-1"),
        (b'event: message_start\ndata: {"type":"message_start","message":{"id":"msg_1"}}\n\n', "msg_1"),
        (b'{"text":"say \\"id\\":\\"secret\\"","meta_info":{"id":"rid"}}', None),
        (b'{"metadata":{"id":"secret"}}', None),
        (b'[{"document":{"id":"secret"}}]', None),
        (b'the text of a transcription: {"id":"secret"}', None),
    ],
)
def test_only_the_responses_own_id_is_taken(chunk, own):
    assert response_ids.own_id(chunk) == own


def test_spellings():
    assert spellings("generative-scoring-abc", "embd-abc", "cmpl-") == [
        "generative-scoring-abc",
        "embd-abc",
        "cmpl-",
        "abc",
    ]
