"""KV that leaves the pool and comes back, or goes to another instance."""

import pytest

import kvforensics
from tests.engines.isolation import isolated
from tests.engines.vllm import scenarios, traffic
from tests.engines.vllm.engine import LEGACY, NEW, OLD, Run, script
from tests.engines.vllm.test_features import RECURRENT, check_clean, stand_ins
from tests.engines.vllm.traffic import prompt, request
from tests.support import found, stored_bytes

pytestmark = [pytest.mark.engine, pytest.mark.vllm]


def connector(name, **settings):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": settings}


@pytest.mark.parametrize(("release", "model"), [(NEW, "window"), (OLD, "tiny")])
def test_prefill_and_decode_over_nixl(tmp_path, release, model):
    """The third request has a prefix on decode, and fetches only the rest. The fourth's transfer is cut short."""
    prompts = {"a-1": prompt(1, 70), "b-1": prompt(2, 48), "a-2": prompt(1, 70) + prompt(3, 30)}
    prompts |= {"c-short": prompt(4, 40)} if model == "tiny" else {}
    isolated(scenarios.prefill_and_decode, tmp_path, release, model, prompts)
    loads = Run(tmp_path, "decode").noted("external hit")
    assert [each["tokens"] for each in loads][:3] == [70, 48, 36]

    both = kvforensics.open(tmp_path / "prefill", tmp_path / "decode")
    short = [("blank-read", "bad-transfer", "cmpl-c-short", None, [[16, 39]])] if model == "tiny" else []
    assert found(both) == short
    assert both.gaps.empty
    assert set(both.requests.query("tenant != 'c'").verdict) == {"clean"}
    assert set(kvforensics.open(tmp_path / "decode").requests.query("tenant != 'c'").verdict) == {"inconclusive"}


def test_a_store_that_two_instances_share(tmp_path):
    """What it holds is loaded twice. A copy is still its writer's KV, and the store's keys stay out of the capture."""
    options = {"kv_transfer_config": connector("ExampleConnector", shared_storage_path=str(tmp_path / "store"))}
    script(tmp_path, NEW, [[request("saver", prompt(1, 40), 1)]], name="prefill", **options)
    rounds = [[request("loader", prompt(1, 40))], {"call": "reset_prefix_cache"}, [request("second", prompt(1, 40))]]
    rounds += [[request("reader", prompt(2, 20))]]
    plants = {"faults.stale_row": {"reader": "reader", "writer": "second", "pages": 1}}
    decode = script(tmp_path, NEW, rounds, name="decode", plants=plants, **options)
    assert [each["tokens"] for each in decode.noted("external hit")] == [32, 32]

    both = kvforensics.open(tmp_path / "prefill", tmp_path / "decode")
    assert found(both) == [("foreign-read", "stale-pointer", "reader", "saver", [[0, 16]])]
    assert set(both.requests.query("request != 'reader'").verdict) == {"clean"}
    assert list(decode.capture.requests.verdict[:2]) == ["inconclusive"] * 2
    assert not any(each.name.encode() in stored_bytes(tmp_path / "prefill") for each in (tmp_path / "store").iterdir())


@pytest.mark.parametrize(
    ("release", "stand_in", "settings"),
    [
        (NEW, "offloading", connector("OffloadingConnector", cpu_bytes_to_use=4 << 20, block_size=32)),
        (LEGACY, "simple_offloading", connector("SimpleCPUOffloadConnector", cpu_bytes_to_use=1 << 20)),
    ],
)
def test_host_memory_is_clean(tmp_path, release, stand_in, settings):
    plants = stand_ins(stand_in, "late_device")
    served = script(tmp_path, release, traffic.mixed(), "window", 26, plants=plants, kv_transfer_config=settings)
    assert served.noted() >= {"external hit", "preemption"}
    check_clean(served, "kv kv-host kv-window kv-window-host")


@pytest.mark.parametrize("says_so", [False, True])
def test_a_load_from_host_memory_with_two_blocks_swapped(tmp_path, says_so):
    """If the connector reports that it failed, the engine computes the blocks anew."""
    rounds = [
        [request("first", prompt(1, 56))],
        [request("filler", prompt(2, 95), 1)],
        [request("again", prompt(1, 56))],
    ]
    settings = connector("OffloadingConnector", cpu_bytes_to_use=1 << 22) | {"kv_load_failure_policy": "recompute"}
    plants = {"stand_ins.offloading": {"swapped_loads": True, "failed_loads": says_so}}
    served = script(tmp_path, NEW, rounds, blocks=7, max_model_len=96, plants=plants, kv_transfer_config=settings)
    assert served.noted("external hit")[0]["tokens"] == 48
    assert found(served.capture) == (
        [] if says_so else [("misplaced-read", "bad-transfer", "again", "first", [[0, 32]])]
    )
    assert served.capture.verdict == ("clean" if says_so else "corrupt")


def test_what_an_unknown_connector_loads_is_unverified_and_never_accused(tmp_path):
    """This one fills every prompt's blocks with made-up values, once the worker has zeroed them."""
    served = script(
        tmp_path, NEW, traffic.mixed(rounds=1), **RECURRENT, kv_transfer_config=connector("DecodeBenchConnector")
    )
    capture = served.capture
    assert (capture.verdict, found(capture)) == ("inconclusive", [])
    assert capture.hazards.empty and capture.gaps.empty
    loaded = {each["request"] for each in served.noted("external hit")}
    assert loaded and loaded <= {each["request"] for each in capture.to_dict()["coverage"]["unverified"]}
