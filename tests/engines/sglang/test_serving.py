"""Ordinary traffic is clean and unchanged, and planted faults are found beside SGLang's own canary."""

import json
import re
import sys

import pytest

import kvforensics
from tests.engines.sglang import features, scenarios
from tests.engines.sglang.servers import RIG, SOURCES, environment, isolated
from tests.engines.sglang.test_incident import both_sides
from tests.support import ROOT, cli, found, run

pytestmark = [pytest.mark.engine, pytest.mark.sglang]

HARMLESS = {"cross-tenant-hit", "pool-smaller-than-context"}


def answers(replies):
    """Of the requests that nobody tried to abort, and that the engine did not give up on for want of room."""
    wanted = {name: reply for name, reply in replies.items() if not name.endswith("0")}
    assert all(
        reply["status"] == 200 or "Out of memory even after retracting" in str(reply) for reply in wanted.values()
    )
    return {name: reply["output_ids"] for name, reply in wanted.items() if reply["status"] == 200}


def check_clean(folder, replies, harmless=HARMLESS):
    facts = [reply["meta_info"] for reply in replies.values() if "meta_info" in reply]
    assert any(re.search("#cached-token: [1-9]", log.read_text()) for log in folder.glob("*.log"))
    assert any(each.get("num_retractions") or each.get("total_retractions") for each in facts)
    assert any("abort" in str(reply).lower() for name, reply in replies.items() if name.endswith("0"))
    capture = both_sides(folder)
    assert capture.verdict == "clean", capture
    assert set(capture.hazards.kind) <= harmless, capture
    assert set(answers(replies)) <= set(capture.requests.query("verdict == 'clean'").request)
    return capture


@pytest.mark.core
def test_two_hundred_mixed_requests_are_clean_and_unchanged(tmp_path):
    replies = isolated(scenarios.mixed, tmp_path, "1.0.1", 200, True, False)
    check_clean(tmp_path, replies)
    recorded = answers(replies)
    plain = answers(isolated(scenarios.mixed, tmp_path, "1.0.1", 200, False, False))
    assert len(both := recorded.keys() & plain.keys()) > 170
    assert [name for name in both if recorded[name] != plain[name]] == []


@pytest.mark.parametrize(
    ("release", "flags"),
    [
        ("0.5.19", "--page-size 4 --dtype bfloat16 --tp-size 2"),
        ("0.5.22", "--disable-overlap-schedule --enable-mixed-chunk"),
    ],
)
def test_other_set_ups_are_clean(tmp_path, release, flags):
    check_clean(tmp_path, isolated(scenarios.mixed, tmp_path, release, 80, True, False, *flags.split()))


def test_prefill_and_decode_with_chunks_retraction_and_aborts_are_clean(tmp_path):
    replies = isolated(scenarios.mixed, tmp_path, "1.0.1", 80, True, True, "--page-size", 4)
    check_clean(tmp_path, replies, HARMLESS | {"release-during-transfer"})
    assert found(kvforensics.open(tmp_path / "decode")) == []


def test_one_capture_around_a_script_that_starts_both_sides(tmp_path):
    script = "import sys; from tests.engines.sglang import scenarios as s, servers; "
    script += "servers.isolated(s.mixed, sys.argv[1], '0.5.22', 30, False, True)"
    process = cli("capture", "-o", tmp_path / "both", "--", sys.executable, "-c", script, tmp_path, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    capture = kvforensics.open(tmp_path / "both")
    assert capture.verdict == "clean", capture
    assert sorted(capture.coverage.index) == ["decode", "decode-token", "prefill", "prefill-token"]


def test_a_mode_that_is_not_modelled_serves_unrecorded_and_says_so(tmp_path):
    replies = isolated(features.traffic, tmp_path, "0.5.22", "tiny --pp-size 2", None, 1)
    capture = kvforensics.open(tmp_path / "server")
    assert {reply["status"] for reply in replies.values()} == {200}
    assert capture.verdict == "inconclusive"
    assert "pipeline or context parallelism before 1.0.1, which is not modelled" in capture.gaps.why[0]


@pytest.mark.parametrize("release", ["0.5.19", "1.0.1"])
def test_fingerprints_cover_fp8_latent_and_indexer_caches_slot_by_slot(release):
    settings = environment(release)
    settings["PYTHONPATH"] += f":{ROOT}"
    process = run(RIG / "bin/python", SOURCES / "cache_classes.py", env=settings)
    assert process.returncode == 0, process.stderr
    assert list(json.loads(process.stdout.splitlines()[-1]).values()) == [[77]] * 5


@pytest.mark.parametrize(("token_assert", "caught"), [("0", ["entry", "free"]), ("1", ["entry", "row", "hit", "free"])])
def test_what_the_docs_say_of_sglangs_own_canary(tmp_path, token_assert, caught):
    settings = {"SGLANG_KV_CANARY_ENABLE_VERIFY_TOKEN_ASSERT": token_assert, "SGLANG_KV_CANARY_RING_CAPACITY": "100000"}
    assert isolated(scenarios.beside_the_canary, tmp_path, settings) == caught
    capture = kvforensics.open(tmp_path / "server")
    assert found(capture) == [
        ("foreign-read", "stale-pointer", "b-entry", "a-entry", [[5, 6]]),
        ("foreign-read", "stale-pointer", "b-row", "a-row", [[0, 30]]),
        ("foreign-read", "cache-key", "b-hit", "a-hit", [[0, 12]]),
        ("foreign-read", "double-allocation", "b-free", "a-free", [[7, 8]]),
    ]
    assert capture.kv(range(*capture.findings.slots["F2"][0])).shape[1:] == (3, 2, 2, 32)
    assert capture.findings.left_by[:2].tolist() == ["a-entry", "a-row"]
    assert {"dangling-pointer", "cross-salt-hit"} <= set(
        capture.hazards.explode("requests").query("requests == 'b-salt'").kind
    )
