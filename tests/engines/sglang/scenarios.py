"""What is asked of the servers. Each function is run by `servers.isolated`, and returns what clients got."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.engines.sglang.servers import Server, ask_both, generation, routed, serving
from tests.engines.sglang.set_ups import set_up_server
from tests.support import wait_for


def prompt(seed, length):
    return random.Random(seed).choices(range(10, 2000), k=length)


# The last but one is too long for the prefill pool. The last is innocent, and may land on its own old bytes.
INCIDENT = {
    "acme-1": prompt("a", 150),
    "cedar-1": prompt("c", 203),
    "delta-1": prompt("d", 90),
    "beta-1": prompt("b", 300),
    "acme-2": prompt("a", 150),
}


def incident(folder, release, page, *capture):
    """With pages of 64, the model has GLM-5.3's architecture and cache. With pages of 1, the clocks differ."""

    def server(name, pool):
        log = {"log_bytes": {"path": f"{folder}/{name}.kv"}}
        if (page, name) == (1, "prefill"):
            log["skewed_clock"] = {"seconds": 3600}
        if page == 64:
            set_up = "sparse dsa --chunked-prefill-size=512"
            return set_up_server(folder, name, release, set_up, log, pool, capture=capture)
        return Server(folder, name, release, pool, "--page-size", page, plants=log, capture=capture)

    prefill = server("prefill", 256)
    decode = server("decode", 512)
    with serving(prefill, decode):
        replies = {}
        for name, tokens in INCIDENT.items():
            tokens = tokens[:170] if (page, name) == (64, "cedar-1") else tokens  # prefill keeps a page spare
            replies[name] = ask_both(prefill, decode, generation(name, tokens, 6))
            replies[f"health after {name}"] = decode.post("/health_generate")
        return replies


LATE_WRITE = {"acme-1": prompt("a", 60), "beta-1": prompt("b", 50)}


def late_write(folder, deferred, *capture, model="tiny", prompts=LATE_WRITE):
    """acme's transfer is held back and its request aborted. beta gets its slots, and then the transfer lands.

    Returns the events of beta's stream. Under the guard, decode's collector has the others as peers.
    """
    flag = Path(folder, "held")
    env = {"SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE": str(int(deferred))}
    listeners = {"prefill-1": "127.0.0.1:32001", "prefill-2": "127.0.0.1:32011"}
    links = {name: [f"--listen={address}"] for name, address in listeners.items()}
    links["decode"] = [f"--peer={address}" for address in listeners.values()]

    def server(name, pool, **plants):
        plants["log_bytes"] = {"path": f"{folder}/{name.partition('-')[0]}.kv"}
        options = {"capture": [*capture, *(links[name] if "--guard" in capture else ())], "env": env, "model": model}
        return Server(folder, name, "0.5.19", pool, "--skip-server-warmup", plants=plants, **options)

    slow = server("prefill-1", 1024, held_transfers={"flag": str(flag)})
    quick = server("prefill-2", 1024)
    decode = server("decode", 96, slow_steps={"seconds": 0.1})
    answering = threading.Event()

    def follow(body):
        events = []
        for line in decode.open("/generate", body):
            if line.startswith(b"data: {"):
                events.append(json.loads(line.removeprefix(b"data: ")))
            if len(events) == 4:
                answering.set()
        return events

    with serving(slow, quick, decode), ThreadPoolExecutor(4) as clients:
        first = routed(slow, generation("acme-1", prompts["acme-1"], 4))
        clients.submit(slow.post, "/generate", first)
        aborted = clients.submit(decode.post, "/generate", first)
        wait_for(flag.exists)
        decode.post("/abort_request", {"rid": "acme-1"})
        aborted.result()
        second = routed(quick, generation("beta-1", prompts["beta-1"], 30, stream=True))
        clients.submit(quick.post, "/generate", second)
        reply = clients.submit(follow, second)
        # With deferred release, beta cannot start until the transfer has landed.
        answering.wait(8 if deferred else 120)
        flag.unlink()
        return reply.result()


def mixed_requests(count):
    chance = random.Random(0)
    prefixes = [prompt(index, length) for index, length in enumerate((0, 0, 17, 40, 70))]
    requests = []
    for index in range(count):
        repeat = requests and chance.random() < 0.15
        tokens = (
            requests[-1]["input_ids"]
            if repeat
            else chance.choice(prefixes) + prompt(f"own {index}", chance.randint(1, 60))
        )
        salt = {"cache_salt": chance.choice("xy")} if chance.random() < 0.2 else {}
        requests.append(generation(f"{chance.choice('abcde')}-{index:03}", tokens, chance.randint(1, 40), **salt))
    return requests


def mixed(folder, release, count, recorded, split, *flags):
    """Shared prefixes, salts, chunked prefill, a full pool with retraction, and every tenth request aborted."""
    common = {
        "capture": () if recorded else None,
        "env": {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "23"},
    }
    roles = ("prefill", "decode") if split else ("server",)
    servers = [Server(folder, role, release, 400, "--chunked-prefill-size", 48, *flags, **common) for role in roles]

    def ask(body):
        if body["rid"].endswith("0"):
            body["sampling_params"]["max_new_tokens"] = 200  # so that its abort may come at any stage
        with ThreadPoolExecutor(1) as client:
            reply = (
                client.submit(ask_both, *servers, body) if split else client.submit(servers[0].post, "/generate", body)
            )
            if body["rid"].endswith("0"):
                time.sleep(random.Random(body["rid"]).random() * 2)
                for server in servers:
                    server.post("/abort_request", {"rid": body["rid"]})
            return body["rid"], reply.result()

    with serving(*servers), ThreadPoolExecutor(10) as clients:
        return dict(clients.map(ask, mixed_requests(count)))


def beside_the_canary(folder, settings):
    """Each fault has its own pair of requests. Returns the faults of which SGLang's canary complained."""
    pairs = [["b-entry", "a-entry", 5, 6], ["b-row", "a-row", 0, 30], ["b-salt", "a-salt", 0, 30]]
    plants = {"stale_entries": {"pairs": pairs}, "slow_steps": {"seconds": 0.05}}
    plants |= {"wrong_hit": {"reader": "b-hit", "tokens": prompt("a-hit", 12)}}
    plants |= {"double_free": {"request": "b-free", "position": 7}, "stand_ins.streams": {}}
    options = {"plants": plants, "capture": ["--tensors", "findings"], "env": settings}
    server = Server(folder, "server", "1.0.1", 1024, "--kv-canary", "log", **options)

    def one_after_the_other(fault):
        for name in (f"a-{fault}", f"b-{fault}"):
            same = {"input_ids": prompt("same", 30), "cache_salt": name} if fault == "salt" else {}
            server.post("/generate", generation(name, prompt(name, 30), 4) | same)

    def together(fault):
        with server.open("/generate", generation("b-free", prompt("b-free", 30), 40, stream=True)) as running:
            for _ in range(8):
                running.readline()
            server.post("/generate", generation("a-free", prompt("a-free", 30), 2))
            running.read()

    complaints = []
    with serving(server):
        for fault in ("none", "entry", "row", "hit", "salt", "free"):
            before = server.log.read_text().count("violation detected")
            (together if fault == "free" else one_after_the_other)(fault)
            server.post("/generate", generation(f"after-{fault}", prompt(fault, 4), 4))  # the canary reports late
            if server.log.read_text().count("violation detected") > before:
                complaints.append(fault)
    return complaints
