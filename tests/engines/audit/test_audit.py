"""`kvforensics audit` on the real engines. With `-rP`, they print the planted faults' times for docs/audit.md."""

import json

import pytest

import kvforensics
from kvforensics.audit import scenarios
from tests.engines.audit import deployments, known_bugs
from tests.engines.audit.saboteur import POSITION
from tests.engines.conformance import cases
from tests.engines.isolation import isolated
from tests.support import cli

pytestmark = pytest.mark.engine

ENGINES = [
    "transformers",
    pytest.param("sglang", marks=pytest.mark.sglang),
    pytest.param("vllm", marks=pytest.mark.vllm),
]
# The conformance suite's faults, and the kind and cause that each must show as.
FAULTS = {name: finding[:2] for name, finding in zip(cases.FAULTS.faults, cases.FINDINGS, strict=True)}
# The first three take long, and the last finds sglang#24638.
SKIPPED = "request-fields,key-salts,key-adapters,key-moved-values"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return deployments.worded_model(tmp_path_factory.mktemp("model"))


def reached(results):
    return {each["name"] for each in results["scenarios"] if each["status"] == "reached"}


def only(*names):
    return ["--skip", ",".join(name for name in scenarios.NAMES if name not in names)]


def replay_and_compare(tmp_path, deployment, release):
    """Returns the replay's results, once `compare` has said that it is fixed."""
    folder = tmp_path / "audit/reproducer"
    status, results = isolated(deployments.on_release, tmp_path / "replay", deployment, release, ["--replay", folder])
    assert status == 0, (tmp_path / "replay/audit.log").read_text()
    compared = cli("compare", folder / "capture", tmp_path / "replay/audit/capture")
    assert compared.returncode == 0 and compared.stdout.startswith("FIXED"), compared.stdout
    return results


@pytest.mark.sglang
def test_the_incident_is_found_shrunk_and_shown_fixed(tmp_path):
    status, results = isolated(deployments.known_bug, tmp_path, "incident")
    assert (status, results["verdict"]) == (1, "leak")
    saved = json.loads((tmp_path / "audit/reproducer/reproducer.json").read_text())
    asks = [ask for each in saved["rounds"] for ask in each]
    assert (saved["fault"], saved["confirmed"]) == ({"kind": "foreign-read", "cause": "unfilled-page"}, "restarted")
    assert len(asks) <= 3 and len(asks[-1]["prompt"].split()) >= 250  # what SGLang's prefill rejects, at 256 slots
    assert saved["engines"] == [{"engine": "sglang", "version": "0.5.19"}]
    assert sorted(each[each.index("--max-total-tokens") + 1] for each in saved["commands"]) == ["256", "512"]
    assert replay_and_compare(tmp_path, "incident", "0.5.22")["requests"] == {"served": len(asks) - 1, "refused": 1}


@pytest.mark.sglang
def test_the_late_write_is_brought_about_and_shown_fixed(tmp_path):
    status, results = isolated(deployments.known_bug, tmp_path, "late-write")
    assert (status, results["reproducer"]["cause"], results["reproducer"]["confirmed"]) == (
        1,
        "late-write",
        "restarted",
    )
    replay_and_compare(tmp_path, "two_prefills", "0.5.22")


@pytest.mark.parametrize(
    ("name", "tier"),
    [
        pytest.param("scores", "device", marks=pytest.mark.sglang),
        pytest.param("adapters", "device", marks=pytest.mark.vllm),
        pytest.param("images", "device", marks=pytest.mark.vllm),
        pytest.param("lmcache", "store", marks=pytest.mark.vllm),
    ],
)
def test_a_published_gap_in_a_cache_key_is_found_and_shrunk(tmp_path, name, tier):
    status, results = isolated(deployments.known_bug, tmp_path, name)
    assert (status, results["verdict"]) == (1, "leak")
    leaking = {row["field"].partition(":")[0] for row in results["cache_keys"] if row["tiers"].get(tier) == "leak"}
    for cause, field in known_bugs.RELEASES[name].expected.values():
        reproducer = known_bugs.reproducer_of(results, cause, field)
        assert field in leaking and reproducer["confirmed"] == "restarted" and reproducer["requests"] <= 6


@pytest.mark.parametrize("engine", ENGINES)
def test_each_planted_fault_is_found(tmp_path, model, engine):
    audits = isolated(deployments.sabotaged, tmp_path, engine, model, list(FAULTS))
    for fault, (status, results, victims) in audits.items():
        print(f"{engine} {fault}: {results['seconds']} s, reproducer {results['reproducer']}")
        direct = [each for each in results["analysis"]["findings"] if each["kind"] != "tainted-read"]
        own = [each for each in direct if (each["kind"], each["cause"]) == FAULTS[fault]]
        requests = kvforensics.open(tmp_path / fault / "capture", trace=False).requests
        assert status == 1 and results["reproducer"] and own, fault
        # Later readers may be innocent, and get a damaged page from the cache.
        assert requests.prompt_length[own[0]["reader_number"]] in victims, fault
        if fault in ("stray_write", "corrupt_bytes"):
            assert all(each["positions"] == [[POSITION, POSITION + 1]] for each in own), fault
        # These go on to damage the allocator, and so other requests.
        if fault != "double_free" and (engine, fault) != ("sglang", "wrong_hit"):
            assert {each["cause"] for each in direct} == {FAULTS[fault][1]}, fault


@pytest.mark.parametrize("engine", ENGINES)
def test_an_unfaulted_engine_is_clean(tmp_path, model, engine):
    status, results = isolated(
        deployments.unfaulted,
        tmp_path / "audit",
        engine,
        model,
        ["--requests", 180, "--skip", SKIPPED],
    )
    assert (status, results["verdict"]) == (0, "clean"), (tmp_path / "audit.log").read_text()
    offered = set() if engine == "transformers" else {"salts", "adapters", "samples"}
    assert reached(results) >= {"full-pool", "reused-ids", "rejected", "context-edges", *offered}
    # All three keep a prefix cache, which clears nothing and is open to all who have the same salt.
    assert {line["name"]: line["answer"] for line in results["sheet"]}.items() >= {
        "scrubbed": "no",
        "freed": "no",
        "shared": "yes",
        "shared-writable": "no",
        "side-channel": "yes",
        "salts": "yes" if offered else "not offered",
        "holds-context": "yes",
    }.items()


@pytest.mark.vllm
def test_the_routers_part_for_vllm(tmp_path):
    options = ["--requests", 70, "--skip", "key-adapter-weights"]  # which finds vllm#42125
    status, results = isolated(deployments.in_mode, tmp_path, "vllm-nixl", options)
    assert (status, results["verdict"]) == (0, "clean"), (tmp_path / "audit.log").read_text()
    assert any(each["slots"] for each in results["life_cycles"] if each["content"] == "copied")
    assert "late-transfer" in reached(results)
    assert {"endpoint": "completions", "field": "adapter", "tiers": {"device": "ok", "transfer": "ok"}} in results[
        "cache_keys"
    ]


@pytest.mark.vllm
def test_a_mooncake_transfer_is_held_back_behind_a_router(tmp_path):
    options = ["--requests", 30, *only("late-transfer")]
    status, results = isolated(deployments.in_mode, tmp_path, "vllm-mooncake", options)
    assert (status, reached(results)) == (0, {"late-transfer"}), (tmp_path / "audit.log").read_text()


@pytest.mark.vllm
def test_vllm_is_driven_through_each_endpoint_and_put_to_sleep(tmp_path):
    names = {"endpoints", "conversations", "cache-reset", "pause", "sleep", "weight-update"}
    status, results = isolated(deployments.in_mode, tmp_path, "vllm-plain", ["--requests", 80, *only(*names)])
    assert (status, reached(results)) == (0, names), (tmp_path / "audit.log").read_text()
    audited = {each["name"] for each in results["endpoints"] if each["status"] == "audited"}
    assert audited >= {"completions", "chat", "chat-batch", "responses", "messages", "tokens"}


@pytest.mark.vllm
def test_a_field_that_the_recorder_does_not_know_is_found_by_fingerprints(tmp_path):
    status, results = isolated(deployments.on_vllm, tmp_path, {"faults.seed_changes_kv": {}}, only("request-fields"))
    assert status == 1, (tmp_path / "audit.log").read_text()
    assert {row["field"] for row in results["cache_keys"] if "leak" in row["tiers"].values()} == {"seed"}
    assert results["reproducer"].items() >= {"field": "seed", "confirmed": "restarted"}.items()
    assert kvforensics.open(tmp_path / "audit/capture").findings.empty  # so only the comparison can have found it
