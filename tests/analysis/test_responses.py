"""Any id that a client saw leads to all of its response."""

import time

import pytest

import kvforensics
from kvforensics.events.model import Event, Kind
from tests.collector.flight import Flight
from tests.scenes import A_HAS_LEFT, B, arrive, end, prefill, read


@pytest.fixture
def capture(tmp_path):
    """One HTTP request with two prompts, the second of which reads acme's KV; and another request."""
    flight = Flight(tmp_path).feed(A_HAS_LEFT)
    labels = {
        "first": {"client_id": "cmpl-7", "response": "r", "aliases": ["msg_1"], "tenant": "beta"},
        "second": {"client_id": "own-id", "response": "r"},
        "other": {"client_id": "cmpl-8", "response": "s", "tenant": "beta"},
    }
    for index, (name, label) in enumerate(labels.items(), 1):
        flight.pipeline.ingest.label(
            Event(Kind.LABEL, time=time.time(), info={"pid": 0, "port": 0, "late": False, "name": name, **label})
        )
        flight.feed(prefill(name, [*B[:3], index], 4 * index))
    flight.feed([read("second", 0, 4), *map(end, labels)]).close()
    return kvforensics.open(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cmpl-7", "7", "msg_1", "first", "own-id", "second"])
def test_each_id_leads_to_the_sample_that_leaked(capture, name):
    answer = capture.explain(name).to_dict()
    assert answer["outcomes"] == ["read-another"]
    assert [each["sequence"] for each in answer["requests"]] == ["first", "second"]


def test_another_response_stays_apart_and_a_tenant_is_shared_within_one(capture):
    assert capture.explain("cmpl-8").outcomes == ["clean"]
    assert capture.requests.response.tolist() == [1, 2, 2, 4]
    assert capture.findings.reader_tenant.item() == "beta"


def test_tokens_that_two_samples_read_count_once(tmp_path):
    flight = Flight(tmp_path / "flight").feed(A_HAS_LEFT)
    for name in ("first", "second"):
        info = {"pid": 0, "port": 0, "late": False, "name": name, "client_id": "id", "response": "r", "tenant": "beta"}
        flight.pipeline.ingest.label(Event(Kind.LABEL, time=time.time(), info=info))
        flight.feed([arrive(name, B), read(name, 0, 4)])
    flight.close()
    capture = kvforensics.open(flight.folder)
    assert (len(capture.findings), capture.tenants.private_tokens.tolist()) == (2, [4, 0])
    assert repr(capture).startswith("LEAK  1 response read")
    for tenant in ("acme", "beta"):
        kvforensics.export_tenant(capture, tenant, tmp_path / "letter.md")
        assert (tmp_path / "letter.md").read_text().count("| another tenant |") == 1
