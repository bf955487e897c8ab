"""`--guard` on vLLM's published cache-key bugs and on stores: an error and no token, and then a retry that succeeds."""

import pytest

from tests.engines.isolation import isolated
from tests.engines.vllm.engine import MODELS, NEW, NEWEST, OLD, Server, serving
from tests.engines.vllm.guarded import GUARD, check_only_stopped, guarded_script
from tests.engines.vllm.guarded_router import Answer, ask
from tests.engines.vllm.test_connectors import connector
from tests.engines.vllm.test_media import chat, image
from tests.engines.vllm.test_stores import FORGET, LMCACHE, lmcache_environment, one_by_one
from tests.engines.vllm.traffic import prompt, request

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

LORA = {"enable_lora": True, "max_lora_rank": 8, "max_loras": 2}


def scored(name, tokens, **more):
    """A wrong entry may change the logprobs and leave the tokens alone."""
    return request(name, tokens, sampling={"logprobs": 0}, **more)


def check_same_answers(replies, *pairs):
    for name, control in pairs:
        assert replies[name]["tokens"] == replies[control]["tokens"], name
        assert replies[name]["logprob"] == pytest.approx(replies[control]["logprob"], abs=1e-4), name


def test_adapters_and_salts_that_share_a_key(tmp_path):
    """vllm#30931, vllm#44701 and vllm#42125. Before beta's last request, acme has filled their key again."""
    link = tmp_path / "adapter"
    link.symlink_to(MODELS / "red")
    text = prompt(1, 40)
    senders = {
        "acme": {"adapter": ["shared", 1, str(MODELS / "red")]},
        "beta": {"adapter": ["shared", 2, str(MODELS / "blue")]},
        "cedar": {"more": {"cache_salt": "shared"}},
        "old": {"adapter": ["reloaded", 3, str(link)]},
        "new": {"adapter": ["reloaded", 4, str(link)]},
    }

    def asks(names):
        return [[scored(name, text, **senders[name.partition("-")[0]])] for name in names.split()]

    rounds = [*asks("beta-alone"), FORGET, *asks("cedar-alone"), FORGET, *asks("acme-1 cedar-1 cedar-retry"), FORGET]
    rounds += [*asks("acme-2 beta-1 beta-retry"), FORGET, *asks("acme-3 beta-2 acme-4 beta-3 acme-5 old-1")]
    rounds += [{"link": str(link), "to": str(MODELS / "blue")}, *asks("new-1 new-retry")]
    served = guarded_script(tmp_path, OLD, rounds, blocks=24, **LORA)
    check_only_stopped(served, rounds, dict.fromkeys(("cedar-1", "beta-1", "beta-2", "new-1"), 0))
    replies = served.replies
    check_same_answers(replies, ("cedar-retry", "cedar-alone"), ("acme-5", "acme-1"))
    check_same_answers(replies, *((name, "beta-alone") for name in ("beta-retry", "beta-3", "new-retry")))
    assert replies["acme-5"]["cached"] == 32


def _reuse_a_uuid(folder):
    asked = {
        "blue alone": ("beta", "blue", "y", 1),
        "red": ("acme", "red", "x", 1),
        "prefix hit": ("beta", "blue", "x", 1),
        "red again": ("acme", "red", "x", 1),
        "retry": ("beta", "blue", "x", 1),
        "red by uuid": ("acme", None, "x", 1),
        "green alone": ("cedar", "green", "z", 3),
        "in other text": ("cedar", "green", "x", 3),
        "retry in other text": ("cedar", "green", "x", 3),
    }
    server = Server(folder, "server", NEW, "images", 60, capture=GUARD, model_impl="transformers")
    with serving(server):
        return {
            name: ask(server, chat(*content, logprobs=True), "/v1/chat/completions", Tenant=tenant)
            for name, (tenant, *content) in asked.items()
        }


def test_a_reused_uuid_on_a_server_with_the_default_caches(tmp_path):
    """vllm#55547. The item's rightful sender goes on using it, also between the error and the retry."""
    answers = {name: Answer(*answer) for name, answer in isolated(_reuse_a_uuid, tmp_path).items()}
    assert [name for name, answer in answers.items() if answer.is_error] == ["prefix hit", "in other text"]

    def logprobs(name):
        return [token["logprob"] for token in answers[name].body["choices"][0]["logprobs"]["content"]]

    controls = {"retry": "blue alone", "retry in other text": "green alone", "red again": "red", "red by uuid": "red"}
    for name, control in controls.items():
        assert logprobs(name) == pytest.approx(logprobs(control), abs=1e-4), name
    assert logprobs("red") != pytest.approx(logprobs("blue alone"), abs=1e-4)


def test_a_reused_uuid_that_only_the_encoder_cache_knows(tmp_path):
    rounds = [image("control", "blue", "y", 4), image("red", "red", "x")]
    rounds += [image("misnamed", "blue", "x", 4), image("retry", "blue", "x", 4), image("red-again", "red", "x")]
    served = guarded_script(tmp_path, NEWEST, rounds, "images", 30, model_impl="transformers", mm_processor_cache_gb=0)
    check_only_stopped(served, rounds, {"misnamed": 0})
    check_same_answers(served.replies, ("retry", "control"), ("red-again", "red"))


def test_wrong_loads_from_lmcache_and_its_key_that_omits_the_adapter(tmp_path):
    """The retries' loads would have the same faults. The chunk that beta saves has the key of acme's longer text."""
    texts = {name: prompt(name, 70) for name in ("right", "short", "late", "wrong")}
    rounds = one_by_one(*(scored(f"{name}-saver", text) for name, text in texts.items()))
    for name, text in texts.items():
        before = request(f"before-{name}", prompt(f"before-{name}", 180), 1)
        rounds += one_by_one(before, scored(name, text), scored(f"{name}-retry", text))
    longer = texts["right"] + prompt("more", 30)
    blue = ["blue", 1, str(MODELS / "blue")]
    between = request("between", prompt("between", 8))
    rounds += one_by_one(scored("beta", longer, adapter=blue), between, scored("acme-longer", longer))
    rounds += one_by_one(scored("beta-retry", longer, adapter=blue))
    faults = {name: [name, f"{name}-retry"] for name in ("short", "late")} | {"wrong_entry": ["wrong", "wrong-retry"]}
    plants = {"stores.lmcache": {}, "stores.bad_loads": faults}
    options = {"in_process": False, "env": lmcache_environment(), "kv_transfer_config": LMCACHE}
    served = guarded_script(tmp_path, OLD, rounds, blocks=13, plants=plants, **options, **LORA)
    check_only_stopped(served, rounds, dict.fromkeys(("short", "late", "wrong", "beta"), 0))
    check_same_answers(served.replies, *((f"{name}-retry", f"{name}-saver") for name in texts))
    hits = {each["request"]: each["tokens"] for each in served.noted("external hit")}
    assert hits == dict.fromkeys((*texts, "right-retry", "beta", "acme-longer"), 64)


def test_shared_storage_and_host_memory_under_a_multi_connector(tmp_path):
    """Both save the KV of a wrong prefix hit. Shared storage matches only whole prompts; other loads are swapped."""
    first = prompt(1, 40)
    texts = {"swapped": first + prompt(2, 20), "tainted": prompt(3, 40), "longer": prompt(3, 40) + prompt(4, 20)}
    rounds = one_by_one(scored("first", first), scored("again", first))
    rounds += one_by_one(scored("swapped", texts["swapped"]), scored("swapped-retry", texts["swapped"]))
    rounds += [[request("writer", prompt(5, 40))], *one_by_one(scored("tainted", texts["tainted"]))]
    rounds += one_by_one(scored("tainted-retry", texts["tainted"]), scored("longer", texts["longer"]))
    uncached = {"logprobs": 0, "skip_reading_prefix_cache": True}
    rounds += one_by_one(*(request(f"{name}-control", text, sampling=uncached) for name, text in texts.items()))
    stores = [
        connector("ExampleConnector", shared_storage_path=str(tmp_path / "store")),
        connector("OffloadingConnector", cpu_bytes_to_use=1 << 22),
    ]
    plants = {"stand_ins.offloading": {"swapped_loads": True}}
    plants["faults.wrong_hit"] = {"reader": "tainted", "writer": "writer"}
    options = {"kv_transfer_config": connector("MultiConnector", connectors=stores), "max_num_batched_tokens": 96}
    served = guarded_script(tmp_path, NEW, rounds, plants=plants, **options)
    check_only_stopped(served, rounds, {"swapped": 0, "tainted": 0})
    retries = [(f"{name}-retry", f"{name}-control") for name in ("swapped", "tainted")]
    check_same_answers(served.replies, ("again", "first"), ("longer", "longer-control"), *retries)
    assert [each["request"] for each in served.noted("external hit")] == ["again", "swapped"]
