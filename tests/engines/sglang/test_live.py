"""Live alerts from real prefill and decode servers, through sidecar collectors and a real Prometheus."""

import pytest

import kvforensics
from tests.engines.sglang.servers import isolated
from tests.engines.sglang.test_incident import READER, both_sides, by_writer, whose_bytes
from tests.engines.sglang.test_serving import answers
from tests.engines.sglang.watching import watched
from tests.live.scraping import Scrape, named
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.sglang]


@pytest.mark.core
def test_the_incident_fires_the_shipped_rule(tmp_path):
    seen = isolated(watched, tmp_path, ["prefill"], [], "incident", "0.5.19", 16)
    assert ["KVCacheLeak", "decode"] in seen["firing"]
    assert {name for name, _ in seen["firing"]} <= {"KVCacheLeak", "KVCacheCorruptRead"}
    alerts = seen["lines"]["decode"]
    truth = whose_bytes(tmp_path)
    alone = kvforensics.open(tmp_path / "decode")
    joined = both_sides(tmp_path)
    assert by_writer(found(joined)) == truth and alone.gaps.empty and joined.gaps.empty
    told = by_writer(named(alerts))
    assert told == by_writer(found(alone)) and all(told[writer] <= truth[writer] for writer in told)
    assert all(told[writer] == truth[writer] != set() for writer in ("acme-1", "cedar-1"))
    # Only the prefill capture says what came along in the unused end of an earlier transfer's last page.
    [unverified] = alone.to_dict()["coverage"]["unverified"]
    untold = set().union(*truth.values()) - set().union(*told.values())
    assert untold == {at for run in unverified["positions"] for at in range(*run)} and len(untold) < 16
    tenants = {(each["reader"]["tenant"], each["writer"]["tenant"]) for each in alerts if each.get("writer")}
    assert {("beta", "acme"), ("beta", "cedar")} <= tenants
    assert Scrape(seen["metrics"]["prefill"])("hazards_total", kind="short-transfer") == 1


def test_a_late_write_alerts_and_names_both_requests(tmp_path):
    seen = isolated(watched, tmp_path, ["prefill-1", "prefill-2"], [], "late_write", False)
    assert seen["firing"] == [["KVCacheLeak", "decode"]]
    [alert] = named(seen["lines"]["decode"])
    assert alert[:4] == ("foreign-read", "late-write", READER, "acme-1")
    for capture in (kvforensics.open(tmp_path / "decode"), both_sides(tmp_path)):
        assert [each[:4] for each in found(capture)] == [alert[:4]]


def test_an_unfaulted_soak_with_rotation_raises_nothing(tmp_path):
    """Raw tensors fill the cap within the test's time."""
    flags = ["--keep", "4MB", "--tensors", "all"]
    seen = isolated(watched, tmp_path, ["prefill"], flags, "mixed", "1.0.1", 160, True, True)
    assert len(answers(seen["replies"])) > 125
    assert seen["firing"] == [] and seen["lines"] == {"prefill": [], "decode": []}
    assert {name for name, _ in seen["pending"]} <= {"KVForensicsNoEngine", "KVForensicsCollectorLagging"}
    for side in ("prefill", "decode"):
        live = Scrape(seen["metrics"][side])
        assert live("rotations_total") > live("segments") > 3
        assert live("requests_total", verdict="clean") > 125 and not live("requests_total", verdict="inconclusive")
        assert sum(file.stat().st_size for file in (tmp_path / side).iterdir()) <= 4_000_000
        assert (capture := kvforensics.open(tmp_path / side)).verdict == "clean", capture
    assert (capture := kvforensics.open(tmp_path / "prefill", tmp_path / "decode")).verdict == "clean", capture
