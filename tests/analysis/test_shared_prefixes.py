"""Many requests with one system prompt: its hits are one hazard, and leaks of it are traced in linear time."""

import pytest

from kvforensics.analysis.tenants import senders
from kvforensics.analysis.tenants.crossings import crossings
from tests.scenes import A_HAS_LEFT, A, B, arrive, end, on, pool, prefill, read, write
from tests.support import imported


def hit(request, tokens, start, tenant):
    stop = start + len(tokens)
    return [arrive(request, tokens, tenant), on("share", request, start, stop), read(request, start, stop)]


def one_system_prompt():
    events = [*A_HAS_LEFT]
    for number in range(6):
        events += hit(f"r{number}", A, 0, ("acme", "beta", "gamma")[number % 3])
    # It is computed again, by another tenant, and hit in part.
    return [*events, *prefill("again", A, 8, "beta"), *hit("late", A[:2], 8, "acme")]


def test_all_hits_on_a_prefix_are_one_hazard(tmp_path):
    capture = imported(tmp_path, one_system_prompt())
    readers = ["r1", "r2", "r4", "r5", "late"]
    [hazard] = capture.to_dict()["hazards"]
    assert (hazard["request"]["request"], hazard["other"]["request"], hazard["slots"]) == ("r1", "a", [[0, 4]])
    assert (hazard["request_count"], hazard["tenant_count"]) == (5, 3)
    assert [each["request"]["request"] for each in hazard["hits"]] == readers
    assert capture.hazards.requests.tolist() == [readers]
    assert "1 x cross-tenant-hit" in str(capture)
    assert "5 requests of 3 tenants hit 1 shared prefix of up to 4 slots" in str(capture)
    assert crossings(capture.analysis.summary).hit_slots.tolist() == [8, 8, 2]


def test_a_hit_on_other_text_is_not_hidden_among_them(tmp_path):
    capture = imported(tmp_path, [*one_system_prompt(), *prefill("b", B, 16, "acme"), *hit("guess", B, 16, "beta")])
    assert capture.hazards.request.tolist() == ["r1", "guess"]
    assert "6 requests of 3 tenants hit 2 shared prefixes" in str(capture)


@pytest.mark.slow
@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("reader_tenant", ["acme", "guest"])
def test_findings_that_read_one_prefix_do_not_each_look_at_all_its_senders(
    tmp_path, monkeypatch, reader_tenant, has_times
):
    requests = 100
    events = [pool()]
    for number in range(requests):
        events += [arrive(f"w{number}", [*A, 100 + number], "acme"), write(f"w{number}", 0, 5), end(f"w{number}")]
        events += [arrive(f"r{number}", [*B, 1], reader_tenant), read(f"r{number}", 0, 5), end(f"r{number}")]
    events += [arrive("after", A, "acme"), end("after")]
    if has_times:
        events = [event | {"t": 1_700_000_000 + index} for index, event in enumerate(events)]
    capture = imported(tmp_path, events)
    looks = []
    length = senders._length_before_read
    monkeypatch.setattr(senders, "_length_before_read", lambda *pair: looks.append(pair) or length(*pair))

    # What the reader's tenant sent after the last read, it may have learnt from that read.
    is_exposed = reader_tenant != "acme"
    assert ("was-read" in capture.explain("after").outcomes) == is_exposed
    assert capture.tenants.set_index("tenant").requests_exposed["acme"] == requests + is_exposed
    assert len(looks) <= 12 * requests
