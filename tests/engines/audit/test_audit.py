"""`kvforensics audit` on the real engines. With `-rP`, the tests print the times that docs/audit.md gives."""

import json

import pytest

import kvforensics
from tests.engines.audit import deployments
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


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return deployments.worded_model(tmp_path_factory.mktemp("model"))


def reached(results):
    return {each["name"] for each in results["scenarios"] if each["status"] == "reached"}


@pytest.mark.sglang
def test_the_incident_is_found_shrunk_and_shown_fixed(tmp_path, model):
    status, results = isolated(deployments.sglang_pair, tmp_path / "audit", "0.5.19", model, [])
    print(f"found after {results['seconds']} s and {sum(results['requests'].values())} requests, shrinking included")
    assert (status, results["verdict"]) == (1, "leak")
    folder = tmp_path / "audit/reproducer"
    saved = json.loads((folder / "reproducer.json").read_text())
    asks = [ask for each in saved["rounds"] for ask in each]
    assert (saved["fault"], saved["confirmed"]) == ({"kind": "foreign-read", "cause": "unfilled-page"}, "restarted")
    assert len(asks) <= 3 and len(asks[-1]["prompt"].split()) >= 250  # what SGLang's prefill rejects, at 256 slots
    assert saved["engines"] == [{"engine": "sglang", "version": "0.5.19"}]
    assert sorted(each[each.index("--max-total-tokens") + 1] for each in saved["commands"]) == ["256", "512"]

    status, replayed = isolated(deployments.sglang_pair, tmp_path / "replay", "0.5.22", model, ["--replay", folder])
    assert (status, replayed["requests"]) == (0, {"served": len(asks) - 1, "refused": 1})
    compared = cli("compare", folder / "capture", tmp_path / "replay/capture")
    assert compared.returncode == 0 and compared.stdout.startswith("FIXED"), compared.stdout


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
    status, results = isolated(deployments.unfaulted, tmp_path / "audit", engine, model, ["--requests", 110])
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
def test_the_routers_part_for_vllm(tmp_path, model):
    status, results = isolated(deployments.vllm_pair, tmp_path / "audit", model, ["--requests", 45])
    assert (status, results["verdict"]) == (0, "clean"), (tmp_path / "audit.log").read_text()
    assert any(each["slots"] for each in results["life_cycles"] if each["content"] == "copied")
