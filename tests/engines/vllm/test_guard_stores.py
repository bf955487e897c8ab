"""Under `--guard`, no store gets the KV that a stopped request tainted, and every store gets the others' KV."""

import pytest

from tests.engines.vllm.engine import NEW, NEWEST, OLD, RIG, script
from tests.engines.vllm.guarded import STRICT, check_only_stopped, guarded_script
from tests.engines.vllm.shared_store import STORE, mooncake_environment, mooncake_master
from tests.engines.vllm.test_connectors import connector
from tests.engines.vllm.test_guard_caches import check_same_answers, scored
from tests.engines.vllm.test_stores import CHUNK, LMCACHE, lmcache_environment
from tests.engines.vllm.traffic import prompt, request

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

ON_DISK = {"ExampleConnector", "LMCacheConnectorV1", "OffloadingConnector"}
EVERY_STORE = {*ON_DISK, "LMCacheMPConnector", "MooncakeStoreConnector"}


def asks(name, new=4):
    """Requests whose names begin alike have one prompt."""
    return scored(name, prompt(name.partition("-")[0], 70), new=new)


def filler(name):
    """It needs every block, so it runs only once none is pinned, and leaves nothing else in the prefix cache."""
    return [request(name, prompt(name, 180))]


def stores_with(served, name):
    return {each["store"] for each in served.noted("stored") if each["request"] == name}


def tiers(folder):
    further = [{"type": "fs", "root_dir": str(folder / "tier"), "n_read_threads": 1, "n_write_threads": 1}]
    settings = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": 1 << 23, "secondary_tiers": further}
    return connector("OffloadingConnector", **settings)


def every_store(folder):
    (folder / "lmcache").mkdir()
    mooncake = mooncake_environment(folder, OLD)
    env = mooncake | lmcache_environment(remote_url=f"fs://localhost:0{folder}/lmcache/", remote_serde="naive")
    env["PYTHONPATH"] = f"{mooncake['PYTHONPATH']}:{RIG / 'lmcache'}"
    example = connector("ExampleConnector", shared_storage_path=str(folder / "example"))
    stores = [STORE, connector("LMCacheMPConnector"), LMCACHE, tiers(folder), example]
    plants = {
        "stores.lmcache": {"heads_first": True},
        "stores.lmcache_server": {"chunk": CHUNK},
        "stores.mooncake": {},
        "several_stores.mooncake_master": {"program": str(mooncake_master())},
        "several_stores.tiers": {},
        "several_stores.lookups": {},
        "several_stores.wrong_hits": {"readers": ["tainted", "brief", "unguarded"], "writer": "writer"},
    }
    options = {"kv_transfer_config": connector("MultiConnector", connectors=stores), "max_num_batched_tokens": 192}
    return {"blocks": 13, "in_process": False, "env": env, "plants": plants, **options}


def test_five_stores_get_only_checked_kv(tmp_path):
    """A request with one token has finished before its step is checked. The second engine has no guard."""
    options = every_store(tmp_path)
    rounds = [[asks("writer")], [asks("tainted"), asks("healthy")], [asks("writer")], [asks("brief", 1)]]
    rounds += [[asks(store, 2) for store in sorted(EVERY_STORE)], [asks("short", 1)], filler("first")]
    rounds += [[asks(f"{name}-again")] for name in ("healthy", "short", "tainted")]
    rounds += [[asks(f"{store}-again", 2)] for store in sorted(EVERY_STORE)]
    guarded = guarded_script(tmp_path, OLD, rounds, **options)
    check_only_stopped(guarded, rounds, {"tainted": 0, "brief": 0})
    assert stores_with(guarded, "healthy-again") == stores_with(guarded, "short-again") == EVERY_STORE
    assert stores_with(guarded, "tainted-again") == set()
    for store in EVERY_STORE:
        assert guarded.replies[f"{store}-again"]["cached"] == 64, store
        check_same_answers(guarded.replies, (f"{store}-again", store))
    assert guarded.capture.gaps.empty

    rounds = [[asks("healthy-later")], [asks("brief-later")], [asks("writer")], [asks("unguarded")], filler("second")]
    later = script(tmp_path, OLD, [*rounds, [asks("unguarded-again")]], name="later", **options)
    assert stores_with(later, "healthy-later") == ON_DISK
    check_same_answers(guarded.replies | later.replies, ("healthy-later", "healthy"))
    assert stores_with(later, "brief-later") == set()
    assert stores_with(later, "unguarded-again") == EVERY_STORE


def test_an_offline_engine_saves_before_it_returns_and_across_preemption(tmp_path):
    """It takes no step once the last answer is out. A file of the tier has one block, and a folder one prompt."""
    example = connector("ExampleConnector", shared_storage_path=str(tmp_path / "example"))
    rounds = [[asks("writer")], [asks("tainted")], [asks("crowded", 40), asks("preempted", 40)]]
    rounds += [[asks("aborted", 40) | {"aborted_after": 1}], filler("filler"), [asks("preempted-again")]]
    rounds += [[request("last", prompt("last", 20), 1)]]
    plants = {"several_stores.tiers": {}, "several_stores.lookups": {}}
    plants["faults.wrong_hit"] = {"reader": "tainted", "writer": "writer"}
    config = connector("MultiConnector", connectors=[tiers(tmp_path), example])
    options = {"kv_transfer_config": config, "max_num_batched_tokens": 192}
    served = guarded_script(tmp_path, NEW, rounds, blocks=13, plants=plants, **options)
    check_only_stopped(served, rounds, {"tainted": 0})
    assert served.noted("preemption")
    assert stores_with(served, "preempted-again") == {"ExampleConnector", "OffloadingConnector"}
    assert served.replies["preempted-again"]["tokens"] == served.replies["preempted"]["tokens"][:4]
    assert len(list((tmp_path / "example").iterdir())) == 6  # every prompt but the tainted one
    blocks = 4 * (70 // 16) + 180 // 16  # and the last request's one, if its copy to host memory was reported in time
    assert len(list((tmp_path / "tier").rglob("*.bin"))) in (blocks, blocks + 1)


def test_a_save_that_waited_for_a_slow_collector_is_dropped_if_its_kv_has_changed(tmp_path):
    """The prompt's step was right. Its KV is changed behind every hook while its save is held."""
    rounds = [[asks("before")], [asks("spoiled", 12)], [asks("after")]]
    plants = {"faults.corrupt_bytes": {"reader": "spoiled", "position": 3}}
    plants["several_stores.slow_collector"] = {"reader": "spoiled"}
    example = connector("ExampleConnector", shared_storage_path=str(tmp_path / "example"))
    options = {"kv_transfer_config": example, "max_num_batched_tokens": 192, "capture": STRICT}
    served = script(tmp_path, NEWEST, rounds, blocks=30, plants=plants, **options)
    check_only_stopped(served, rounds, {"spoiled": 11})
    assert len(list((tmp_path / "example").iterdir())) == 2
