"""`--guard` between prefill and decode, over real NIXL and Mooncake. A lease lasts longer than a client waits."""

import itertools
from pathlib import Path

import pytest

from tests.engines.isolation import isolated
from tests.engines.vllm.engine import NEW, NEWEST, Run, Server, environment, serving
from tests.engines.vllm.guarded import GUARD, STRICT
from tests.engines.vllm.guarded_router import Answer, ask, receive, send
from tests.engines.vllm.scenarios import completion
from tests.engines.vllm.shared_store import STORE, start_mooncake
from tests.engines.vllm.test_nixl import TO_PREFILL, server
from tests.engines.vllm.traffic import prompt

pytestmark = [pytest.mark.engine, pytest.mark.vllm]

WRONG_HIT = {"faults.wrong_hit": {"reader": "cmpl-tainted-0", "writer": "cmpl-writer-0"}}
WHOLE_POOL = completion(prompt("whole pool", 185), 1)  # it is served only if no finished request keeps its blocks


def text(name):
    return prompt(name.partition("-")[0], 70)


def control(name):
    """No cache has KV under its salt."""
    return completion(text(name), 4, cache_salt="control")


def check_answers(answers, errors, right):
    answers = {name: Answer(*answer) for name, answer in answers.items()}
    assert [name for name, answer in answers.items() if answer.status != 200] == errors
    assert all(answers[name].is_error for name in errors)
    for name in right:
        assert answers[name].tokens == answers[f"{name.partition('-')[0]}-control"].tokens, name


def pulls_and_a_shared_store(folder):
    env = start_mooncake(Path(folder)) | {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_TLS": "tcp,self"}

    def start(name, role, port, plants, peer):
        nixl = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        nixl["kv_connector_extra_config"] = {"kv_lease_duration": 600}
        config = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        config["kv_connector_extra_config"] = {"connectors": [nixl, STORE]}
        own_env = env | {"VLLM_NIXL_SIDE_CHANNEL_PORT": port}
        plants = plants | {"stores.mooncake": {}}
        return Server(folder, name, NEW, "tiny", 14, plants, own_env, [*GUARD, peer], kv_transfer_config=config)

    prefill = start("prefill", "kv_producer", "5600", WRONG_HIT, "--listen=127.0.0.1:9401")
    decode = start("decode", "kv_consumer", "5700", {"faults.short_transfer": {}}, "--peer=127.0.0.1:9401")
    answers = {}

    def pull(name, tokens, stale=None):
        """With a `stale` ticket, decode is told to pull that one's full blocks."""
        answers[name] = ask(prefill, completion(tokens, 1, kv_transfer_params=TO_PREFILL), Request_Id=name)
        if ticket := answers[name].body.get("kv_transfer_params"):
            if stale:
                ticket["remote_block_ids"][0][:-1] = stale["remote_block_ids"][0][:-1]
            answers[name] = ask(decode, completion(tokens, 4, kv_transfer_params=ticket), Request_Id=name)
        return ticket

    with serving(prefill, decode):
        ask(prefill, completion(text("writer"), 1), Request_Id="writer")
        pull("tainted", text("tainted"))
        answers["whole pool"] = ask(prefill, WHOLE_POOL)
        for name in ("tainted-alone", "writer-alone"):  # decode's collector knows no writer of what is in the store
            answers[name] = ask(decode, completion(text(name), 4), Request_Id=name)
        pull("tainted-retry", text("tainted"))
        pull("stale", text("stale"), stale=pull("healthy", text("healthy")))
        pull("stale-retry", text("stale"))
        pull("short", text("cut"))
        pull("cut-retry", text("cut"))
        for name in ("writer", "tainted", "healthy", "stale", "cut"):
            answers[f"{name}-control"] = ask(prefill, control(name))
    return answers


def test_pulls_between_two_collectors_beside_mooncake_s_store(tmp_path):
    answers = isolated(pulls_and_a_shared_store, tmp_path)
    right = ["tainted-alone", "writer-alone", "tainted-retry", "healthy", "stale-retry", "cut-retry"]
    check_answers(answers, ["tainted", "stale", "short"], right)
    loaders = {each["request"] for each in Run(tmp_path, "decode").noted("external hit")}
    assert "cmpl-writer-alone-0" in loaders
    assert "cmpl-tainted-alone-0" not in loaders


def pushes(folder):
    plants = WRONG_HIT | {"nixl_faults.stale_push": {"reader": "cmpl-stale-0"}}
    options = {"data_parallel_size": 2, "api_server_count": 1, "capture": STRICT}
    replicas = server(folder, "server", 5600, "NixlPushConnector", "tiny", 14, plants, **options)
    source = {"remote_engine_id": "server_dp0", "remote_host": "127.0.0.1", "remote_port": 5600, "tp_size": 1}
    answers = {}

    def on_prefill(body, **headers):
        return ask(replicas, body, data_parallel_rank="0", **headers)

    def start(name):
        """The router asks both sides at once. Returns decode's connection."""
        params = {"do_remote_decode": False, "do_remote_prefill": True, "remote_request_id": name} | source
        body = completion(text(name), 4, kv_transfer_params=params)
        connection = send(replicas, body, Request_Id=name, data_parallel_rank="1")
        answers[name] = on_prefill(completion(text(name), 1, kv_transfer_params=TO_PREFILL), Request_Id=name)
        return connection

    with serving(replicas):
        for name in ("healthy", "stale", "stale-retry"):
            answers[name] = receive(start(name))
        on_prefill(completion(text("writer"), 1), Request_Id="writer")
        answers["tainted-decode"] = receive(start("tainted"))
        answers["whole pool"] = on_prefill(WHOLE_POOL)
        answers["tainted-retry"] = receive(start("tainted-retry"))
        for name in ("healthy", "stale", "tainted"):
            answers[f"{name}-control"] = on_prefill(control(name))
        answers["decode's whole pool"] = ask(replicas, WHOLE_POOL, data_parallel_rank="1")
    return answers


def test_pushes_under_one_collector_and_the_strict_guard(tmp_path):
    answers = isolated(pushes, tmp_path)
    check_answers(answers, ["stale", "tainted", "tainted-decode"], ["healthy", "stale-retry", "tainted-retry"])


def mooncake_transfers(folder, release, connector):
    """Decode's collector knows nothing of prefill, so its guard would let tainted KV through as unverified."""
    env = start_mooncake(Path(folder)) | {"VLLM_MOONCAKE_BOOTSTRAP_PORT": "8998"}
    env["PYTHONPATH"] = f"{environment(release)['PYTHONPATH']}:{folder}/site"

    def start(name, role, plants, **options):
        config = {"kv_connector": connector, "kv_role": role, "engine_id": name}
        config["kv_connector_extra_config"] = {"mooncake_protocol": "tcp"}
        plants = plants | {"transfers.mooncake": {}}
        return Server(folder, name, release, "tiny", 14, plants, env, GUARD, kv_transfer_config=config, **options)

    # A short prompt has finished when its stop comes. A long one is stopped between two of its steps.
    prefill = start("prefill", "kv_producer", WRONG_HIT, max_num_batched_tokens=16)
    decode = start("decode", "kv_consumer", {})
    source = {"remote_engine_id": "prefill", "remote_bootstrap_addr": "http://127.0.0.1:8998"}
    transfer_ids = map(str, itertools.count())
    answers = {}

    def transfer(name, tokens, request_id=None):
        """The router asks both sides at once."""
        ticket = {"transfer_id": next(transfer_ids)}
        body = completion(tokens, 4, kv_transfer_params={"do_remote_prefill": True} | source | ticket)
        connection = send(decode, body, Request_Id=name)
        body = completion(tokens, 1, kv_transfer_params={"do_remote_decode": True} | ticket)
        answers[f"{name}-prefill"] = ask(prefill, body, Request_Id=request_id or name)
        answers[name] = receive(connection)

    prompts = {"healthy": text("healthy"), "short": prompt("short", 30), "long": prompt("long", 170)}
    with serving(prefill, decode):
        transfer("healthy", prompts["healthy"])
        for name in ("short", "long"):
            ask(prefill, completion(text("writer"), 1), Request_Id="writer")
            transfer(name, prompts[name], request_id="tainted")
            transfer(f"{name}-retry", prompts[name])
        for name, side in {"prefill": prefill, "decode": decode}.items():
            answers[f"{name}'s whole pool"] = ask(side, WHOLE_POOL)
        for name, tokens in prompts.items():
            answers[f"{name}-control"] = ask(decode, completion(tokens, 4, cache_salt="control"))
    return answers


@pytest.mark.parametrize(("release", "connector"), [(NEWEST, "MooncakeConnector"), (NEWEST, "MooncakePullConnector")])
def test_mooncake_sends_nothing_of_a_stopped_prefill(tmp_path, release, connector):
    answers = isolated(mooncake_transfers, tmp_path, release, connector)
    check_answers(answers, ["short-prefill", "short", "long-prefill", "long"], ["healthy", "short-retry", "long-retry"])
    offered = [each["request"] for each in Run(tmp_path, "prefill").noted("offered")]
    assert offered == ["cmpl-healthy-0", "cmpl-short-retry-0", "cmpl-long-retry-0"]
