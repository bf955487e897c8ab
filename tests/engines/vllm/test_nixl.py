"""Prefill and decode over real NIXL: unequal tensor parallelism, latents, pushes and recurrent state."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import kvforensics
from tests.engines.isolation import isolated
from tests.engines.vllm.engine import NEW, Run, Server, serving
from tests.engines.vllm.scenarios import COMPLETIONS, completion
from tests.engines.vllm.traffic import prompt
from tests.support import found

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


def server(folder, name, port, connector, model, blocks, plants=None, **options):
    env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port), "UCX_TLS": "tcp,self"}
    config = {"kv_connector": connector, "kv_role": "kv_both", "kv_buffer_device": "cpu", "engine_id": name}
    config |= {"kv_load_failure_policy": "fail", "kv_connector_extra_config": {"kv_lease_duration": 600}}
    return Server(folder, name, NEW, model, blocks, plants, env, kv_transfer_config=config, **options)


def ask(side, name, body):
    """A side is a server, and the replica to ask if it has several."""
    instance, *replica = side
    headers = {"data_parallel_rank": str(replica[0])} if replica else {}
    return instance.post(COMPLETIONS, body, Request_Id=name, Tenant=name.partition("-")[0], **headers)


def pull(prefill, decode, name, tokens, stale=None):
    """The router's part. Returns what prefill told decode, and decode's tokens.

    With a `stale` ticket, decode is told to pull that one's full blocks, which prefill still has in its prefix cache.
    """
    ticket = ask(prefill, name, completion(tokens, 1, kv_transfer_params=TO_PREFILL))["kv_transfer_params"]
    for own, other in zip(ticket["remote_block_ids"], stale["remote_block_ids"] if stale else (), strict=False):
        own[:-1] = other[:-1]
    reply = ask(decode, name, completion(tokens, 4, kv_transfer_params=ticket))
    return ticket, reply["choices"][0]["token_ids"]


def pulls(prefill, decode, label, length):
    """Traffic with a prefix hit on decode. Then b is told to pull the blocks that a's last prompt had on prefill."""
    first = prompt(f"{label} first", length)
    _, pulled = pull(prefill, decode, f"a-{label}", first)
    pull(prefill, decode, f"a-{label}-longer", first + prompt(label, 30))
    for number in range(3):  # these fill the pools, so that later requests get used blocks
        pull(prefill, decode, f"c-{label}-{number}", prompt(f"{label} {number}", length))
    ticket, _ = pull(prefill, decode, f"a-{label}-last", prompt(f"{label} a", length))
    pull(prefill, decode, f"b-{label}", prompt(f"{label} b", length), stale=ticket)
    return {
        "pulled": pulled,
        "local": ask(prefill, f"a-{label}-local", completion(first, 4))["choices"][0]["token_ids"],
    }


def both_directions(folder):
    options = {"block_size": 128, "max_model_len": 256, "max_num_batched_tokens": 256}
    options["disable_hybrid_kv_cache_manager"] = False
    one = server(folder, "one", 5600, "NixlConnector", "window", 14, **options)
    two = server(folder, "two", 5700, "NixlPullConnector", "window", 14, tensor_parallel_size=2, **options)
    with serving(one, two):
        return [pulls([one], [two], "split", 140), pulls([two], [one], "gathered", 140)]


def check_only_readers_are_affected(capture):
    assert capture.gaps.empty, capture
    assert set(capture.requests.query("verdict != 'clean'").request) == set(capture.findings.reader), capture


def test_heads_that_are_split_and_gathered_with_a_sliding_window(tmp_path):
    for tokens in isolated(both_directions, tmp_path):
        assert tokens["pulled"] == tokens["local"]
    assert {each["tokens"] for each in Run(tmp_path, "two").noted("external hit")} == {140, 170 - 128}

    both = kvforensics.open(tmp_path / "one", tmp_path / "two")
    # Decode's first step is at position 139, and a window is 24 tokens.
    assert sorted(found(both)) == [
        ("foreign-read", "bad-transfer", f"cmpl-b-{label}", f"cmpl-a-{label}-last", [[first, 128]])
        for label in ("gathered", "split")
        for first in (0, 116)
    ]
    check_only_readers_are_affected(both)
    assert both.requests.groupby("request").response.nunique().eq(1).all()


def latent_replicas(folder):
    options = {"data_parallel_size": 2, "api_server_count": 1, "enable_expert_parallel": True}
    replicas = server(
        folder, "server", 5600, "NixlConnector", "latent", 20, {"stand_ins.latent_attention": {}}, **options
    )
    with serving(replicas):
        return pulls([replicas, 0], [replicas, 1], "latent", 70)


def test_latents_between_data_parallel_replicas(tmp_path):
    tokens = isolated(latent_replicas, tmp_path)
    assert tokens["pulled"] == tokens["local"]
    served = Run(tmp_path, "server")
    assert served.noted() >= {"dummy run", "local hit", "external hit"}
    capture = served.capture
    assert found(capture) == [("foreign-read", "bad-transfer", "cmpl-b-latent", "cmpl-a-latent-last", [[0, 64]])]
    check_only_readers_are_affected(capture)


def pushed_states(folder):
    """The router asks both sides at once. For b, prefill pushes the blocks of the request before."""
    plants = {"stand_ins.delta_nets": {}, "nixl_faults.stale_push": {"reader": "cmpl-b-fault"}}
    options = {"data_parallel_size": 2, "api_server_count": 1}
    replicas = server(folder, "server", 5600, "NixlPushConnector", "delta", 40, plants, **options)
    source = {"remote_engine_id": "server_dp0", "remote_host": "127.0.0.1", "remote_port": 5600, "tp_size": 1}

    def prefill(name, tokens):
        ask([replicas, 0], name, completion(tokens, 1, kv_transfer_params=TO_PREFILL))

    def decode(name, tokens):
        params = {"do_remote_decode": False, "do_remote_prefill": True, "remote_request_id": name} | source
        return ask([replicas, 1], name, completion(tokens, 4, kv_transfer_params=params))["choices"][0]["token_ids"]

    def push(name, tokens):
        with ThreadPoolExecutor(2) as router:
            return list(router.map(lambda side: side(name, tokens), (prefill, decode)))[1]

    with serving(replicas):
        first = prompt("first", 70)
        pushed = push("a-first", first)
        push("a-longer", first + prompt("more", 30))
        push("c-other", prompt("c", 70))
        prefill("a-fault", prompt("a", 70))  # prefill holds its blocks until decode asks for them
        push("b-fault", prompt("b", 70))
        decode("a-fault", prompt("a", 70))
        return {
            "pushed": pushed,
            "local": ask([replicas, 0], "a-local", completion(first, 4))["choices"][0]["token_ids"],
        }


def test_a_push_of_recurrent_state(tmp_path):
    tokens = isolated(pushed_states, tmp_path)
    assert tokens["pushed"] == tokens["local"]
    capture = Run(tmp_path, "server").capture
    # Prefill stops one token short, and the state stands at the last token that it computed.
    assert sorted(found(capture)) == [
        ("foreign-read", "bad-transfer", "cmpl-b-fault", "cmpl-a-fault", positions)
        for positions in ([[0, 69]], [[68, 69]])
    ]
    check_only_readers_are_affected(capture)
