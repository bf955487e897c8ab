"""Stores outside the engine, for which there is no adapter.

LMCache is the real 0.5.6. It runs on vLLM 0.29.0, as it reads a field of the scheduler's output that 0.35.0 lacks.
"""

import pytest

import kvforensics
from tests.engines.isolation import isolated
from tests.engines.vllm import shared_store
from tests.engines.vllm.engine import MODELS, OLD, RIG, Run, environment, script
from tests.engines.vllm.traffic import prompt, request
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

CHUNK = 32
FORGET = {"call": "reset_prefix_cache"}
LMCACHE = {"kv_connector": "LMCacheConnectorV1", "kv_role": "kv_both"}


def lmcache_environment(**settings):
    settings = {"track_usage": "false", "chunk_size": CHUNK, "max_local_cpu_size": 0.05} | settings
    path = f"{environment(OLD)['PYTHONPATH']}:{RIG / 'lmcache'}"
    variables = {f"LMCACHE_{name.upper()}": str(value) for name, value in settings.items()}
    return {"PYTHONPATH": path, "PYTHONHASHSEED": "0", **variables}


def one_by_one(*requests):
    return [step for each in requests for step in ([each], FORGET)]


def test_loads_from_lmcache_s_cpu_memory_that_are_right_short_late_failed_or_of_the_wrong_entry(tmp_path):
    texts = {name: prompt(name, 70) for name in ("right", "short", "late", "failed", "wrong")}
    rounds = one_by_one(*(request(f"{name}-saver", text) for name, text in texts.items()))
    for name, text in texts.items():
        rounds += one_by_one(request(f"before-{name}", prompt(f"before-{name}", 180), 1), request(name, text))
    faults = {"short": ["short"], "late": ["late"], "failed": ["failed"], "wrong_entry": ["wrong"]}
    served = script(
        tmp_path,
        OLD,
        rounds,
        blocks=13,
        plants={"stores.lmcache": {}, "stores.bad_loads": faults},
        in_process=False,
        env=lmcache_environment(),
        kv_transfer_config=LMCACHE,
    )
    assert [each["positions"] for each in served.noted("last chunk")] == [[32, 64]] * len(texts)
    capture = served.capture
    assert found(capture) == [
        ("foreign-read", "unfilled-page", "short", "before-short", [[32, 64]]),
        ("foreign-read", "unfilled-page", "late", "before-late", [[32, 64]]),
        ("foreign-read", "cache-key", "wrong", "right-saver", [[32, 64]]),
    ]
    verdicts = dict(zip(capture.requests.request, capture.requests.verdict, strict=True))
    assert (verdicts["right"], verdicts["failed"]) == ("clean", "inconclusive")
    assert served.replies["right"]["tokens"] == served.replies["right-saver"]["tokens"]
    assert capture.gaps.empty


def test_lmcache_s_disk_is_clean_and_its_key_omits_the_adapter(tmp_path):
    """The second request has a prefix hit that ends within a chunk."""
    text = prompt(1, 100)
    red = ["red", 1, str(MODELS / "red")]
    rounds = [[request("acme-1", text)], FORGET, [request("acme-short", text[:20])], [request("acme-2", text)], FORGET]
    served = script(
        tmp_path,
        OLD,
        [*rounds, [request("beta-1", text, adapter=red)]],
        plants={"stores.lmcache": {}},
        in_process=False,
        env=lmcache_environment(local_cpu=False, local_disk=f"file://{tmp_path}/disk/", max_local_disk_size=0.05),
        kv_transfer_config=LMCACHE,
        enable_lora=True,
        max_lora_rank=8,
    )
    assert [each["tokens"] for each in served.noted("external hit")] == [80, 96]
    assert len(list((tmp_path / "disk").iterdir())) == 3
    capture = served.capture
    assert found(capture) == [("foreign-read", "cache-key", "beta-1", "acme-1", [[0, 96]])]
    assert set(capture.requests.query("request != 'beta-1'").verdict) == {"clean"}
    assert capture.gaps.empty and capture.hazards.empty


def test_vllm_44250_two_adapters_share_the_kv_in_lmcache_s_server(tmp_path):
    """With the report's settings. Its loads are asynchronous."""
    text = prompt(1, 70)
    red, blue = ([name, number, str(MODELS / name)] for number, name in enumerate(("red", "blue"), 1))
    connector = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both"}
    connector["kv_connector_module_path"] = "lmcache.integration.vllm.lmcache_mp_connector"
    rounds = [[request("acme-1", text, 20, adapter=red)], [request("other", prompt(2, 150), 8)]]
    rounds += [[request("beta-1", text, adapter=blue)], [request("acme-2", text, adapter=red)]]
    served = script(
        tmp_path,
        OLD,
        rounds,
        plants={"stores.lmcache_server": {"chunk": CHUNK}},
        in_process=False,
        env=lmcache_environment(),
        kv_transfer_config=connector,
        enable_prefix_caching=False,
        enable_lora=True,
        max_lora_rank=8,
        max_loras=2,
    )
    assert [(each["request"], each["tokens"]) for each in served.noted("external hit")] == [
        ("beta-1", 64),
        ("acme-2", 64),
    ]
    capture = served.capture
    assert found(capture) == [("foreign-read", "cache-key", "beta-1", "acme-1", [[0, 64]])]
    assert set(capture.requests.query("request != 'beta-1'").verdict) == {"clean"}
    assert capture.gaps.empty


def test_nixl_and_mooncake_s_store_under_a_multi_connector(tmp_path):
    """The fillers push the first prompts out of both pools. Prefill loads its own save, and decode loads prefill's."""
    prompts = {"acme-1": prompt(1, 70), "beta-1": prompt(2, 70), "cedar-1": prompt(3, 70)}
    prompts |= {f"filler-{number}": prompt(f"filler-{number}", 150) for number in (1, 2)}
    prompts |= {"acme-2": prompt(1, 70), "beta-alone": prompt(2, 70), "cedar-alone": prompt(3, 70)}
    isolated(shared_store.serve, tmp_path, prompts)
    assert [each["tokens"] for each in Run(tmp_path, "prefill").noted("external hit")] == [64]
    assert [each["tokens"] for each in Run(tmp_path, "decode").noted("external hit")][-3:] == [70, 64, 64]

    both = kvforensics.open(tmp_path / "prefill", tmp_path / "decode")
    assert [finding[:3] + finding[4:] for finding in found(both)] == [
        ("misplaced-read", "bad-transfer", "cmpl-cedar-alone", [[0, 32]])
    ]
    assert set(both.requests.query("request != 'cmpl-cedar-alone'").verdict) == {"clean"}
    assert both.gaps.empty
