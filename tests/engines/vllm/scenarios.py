"""What is asked of `vllm serve`. Each function is run by `isolated`, and returns what clients got."""

import json
import random
import secrets
import shlex
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.engines.vllm.engine import NEW, RIG, Server, captured, environment, serving
from tests.engines.vllm.traffic import prompt
from tests.live.scraping import scrape
from tests.support import cli, wait_for

COMPLETIONS = "/v1/completions"


def completion(tokens, new, **more):
    return {"prompt": tokens, "max_tokens": new, "temperature": 0, "ignore_eos": True, "return_token_ids": True, **more}


def words(tokens):
    return " ".join(f"w{token}" for token in tokens)


def mixed_requests(count):
    """As (path, body). Every tenth is streamed, and its client hangs up."""
    chance = random.Random(0)
    prefixes = [prompt(index, length) for index, length in enumerate((0, 0, 17, 40, 70))]
    tokens = []
    for index in range(count):
        if not tokens or chance.random() > 0.15:
            tokens = chance.choice(prefixes) + prompt(f"own {index}", chance.randint(1, 40))
        body = completion(
            tokens, chance.randint(1, 24), **{"cache_salt": chance.choice("xy")} if chance.random() < 0.2 else {}
        )
        if index % 10 == 0:
            body |= {"max_tokens": 80, "stream": True}
        elif index % 20 == 1:
            body |= {"n": 3, "temperature": 1, "seed": index}
        elif index % 20 == 2:
            body["prompt"] = [tokens, prompt(f"second {index}", 20)]
        elif index % 40 == 3:
            body |= {"use_beam_search": True, "n": 2, "max_tokens": 3, "return_token_ids": False}
        elif index % 10 == 4:
            yield "/v1/chat/completions", {"messages": [{"role": "user", "content": words(body.pop("prompt"))}], **body}
            continue
        yield COMPLETIONS, body


def _ask(server, index, path, body):
    """The id that the client saw, its tenant and, unless it hung up, its answers."""
    tenant = "abcde"[index % 5]
    if not body.get("stream"):
        reply = server.post(path, body, Tenant=tenant)
        answers = [choice["token_ids"] or choice["text"] for choice in reply["choices"]]
        return {"id": reply["id"], "tenant": tenant, "answers": answers}
    with server.open(path, body, Tenant=tenant) as stream:
        return {"id": json.loads(stream.readline().removeprefix(b"data: "))["id"], "tenant": tenant, "answers": None}


def _ask_all(server, count):
    with ThreadPoolExecutor(10) as clients:
        replies = list(clients.map(lambda each: _ask(server, each[0], *each[1]), enumerate(mixed_requests(count))))
    wait_for(server.is_idle)
    return replies


def mixed(folder, name, count, options):
    server = Server(folder, name, NEW, **options)
    with serving(server):
        return _ask_all(server, count)


def in_flight(folder):
    """A stale cache entry under a flight recorder. The alert, the metrics and the export come while it serves."""
    told = Path(folder, "told")
    drain = Path(folder, "drain.sh")
    drain.write_text(f"#!/bin/sh\ncat >> {shlex.quote(str(told))}\n")
    drain.chmod(0o700)
    flags = ["--keep", "10GB", "--metrics", 9400, "--on-finding", drain]
    plants = {"faults.entries_outlive_blocks": {}}
    server = Server(folder, "flight", NEW, blocks=7, plants=plants, capture=flags, max_model_len=96)
    asked = {"acme": (prompt(1, 40), 4), "beta": (prompt(2, 95), 1), "cedar": (prompt(1, 40), 4)}
    with serving(server):
        replies = {tenant: server.post(COMPLETIONS, completion(*its), Tenant=tenant) for tenant, its in asked.items()}
        alert = json.loads(wait_for(lambda: told.exists() and told.read_text()))
        counted = wait_for(lambda: scrape(9400)("findings_total"), 10)
        exported = cli("export", Path(folder, "flight"), "--since", "30m", "-o", Path(folder, "incident"))
        assert exported.returncode == 0, exported.stderr
    return {"replies": replies, "alert": alert, "counted": counted}


def prefill_and_decode(folder, release, model, prompts):
    """Two instances and real NIXL. This function does the router's part."""

    def server(name, role, port):
        connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": port, "UCX_TLS": "tcp,self"}
        plants = {"faults.short_transfer": {}}
        return Server(folder, name, release, model, 60, plants, env, kv_transfer_config=connector)

    prefill = server("prefill", "kv_producer", "5600")
    decode = server("decode", "kv_consumer", "5700")
    replies = {}
    with serving(prefill, decode):
        for name, tokens in prompts.items():
            headers = {"Request_Id": name, "Tenant": name.partition("-")[0]}
            first = completion(tokens, 1, kv_transfer_params={"do_remote_decode": True, "do_remote_prefill": False})
            ticket = prefill.post(COMPLETIONS, first, **headers)["kv_transfer_params"]
            reply = decode.post(COMPLETIONS, completion(tokens, 6, kv_transfer_params=ticket), **headers)
            replies[name] = reply["choices"][0]["token_ids"]
    return replies


def ray_pods(folder, count):
    """Two Ray nodes with a worker each, and the server. Each of the three has its own `capture`."""
    # Given 127.0.0.1, Ray would look for another address.
    settings = {
        "RAY_ADDRESS": "127.0.0.2:6379",
        "RAY_TMPDIR": f"/tmp/ray-{secrets.token_hex(3)}",
    }
    settings |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    plants = {"stand_ins.late_device": {}}  # Ray ends its workers with a kill

    def node(name, address, *flags):
        command = [
            *captured(folder, name),
            RIG / "bin/ray",
            "start",
            "--block",
            "--num-cpus=0",
            "--num-gpus=0",
            '--resources={"HPU": 1}',
            *flags,
        ]
        command += ["--object-store-memory=80000000", "--disable-usage-stats", f"--node-ip-address={address}"]
        log = Path(folder, f"{name}.log")
        with log.open("w") as output:
            env = environment(NEW, plants=plants) | settings | {"PYTHONUNBUFFERED": "1"}
            process = subprocess.Popen(list(map(str, command)), env=env, stdout=output, stderr=output)
        wait_for(lambda: process.poll() is not None or "Ray runtime started" in log.read_text())
        assert process.poll() is None, log.read_text()
        return process

    try:
        nodes = [
            node("pod-1", "127.0.0.2", "--head", "--include-dashboard=false"),
            node("pod-2", "127.0.0.3", "--address=127.0.0.2:6379"),
        ]
        server = Server(folder, "server", NEW, env=settings, tensor_parallel_size=2, distributed_executor_backend="ray")
        with serving(server):
            replies = _ask_all(server, count)
        for process in reversed(nodes):
            process.send_signal(signal.SIGTERM)
            process.wait(120)
        return replies
    finally:
        shutil.rmtree(settings["RAY_TMPDIR"], ignore_errors=True)
