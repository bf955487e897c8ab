"""Traffic for each of `set_ups`. Each function is run by `servers.isolated`, and returns what clients got."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.engines.sglang.scenarios import mixed_requests, prompt
from tests.engines.sglang.servers import RIG, Server, ask_both, generation, serving
from tests.engines.sglang.set_ups import BACKENDS, set_up_server
from tests.support import wait_for


def _ask(servers, body):
    return body["rid"], ask_both(*servers, body) if len(servers) == 2 else servers[0].post("/generate", body)


def traffic(folder, release, set_up, faults=None, count=16, split=False):
    """Mixed requests, some of them twice; a conversation; and the pairs that planted faults act on."""
    pool = 1024 if "sparse" in set_up or "--page-size 64" in set_up else 400
    roles = ("prefill", "decode") if split else ("server",)
    servers = [set_up_server(folder, role, release, set_up, faults, pool) for role in roles]
    requests = mixed_requests(count)
    requests += [body | {"rid": f"{body['rid']}-again"} for body in requests[: count // 4]]
    with serving(*servers), ThreadPoolExecutor(5) as clients:
        replies = dict(clients.map(partial(_ask, servers), requests))
        # Each turn finds the last one's KV or state in the cache.
        history = prompt("chat", 115)
        for name in ("a-turn-1", "a-turn-2"):
            replies |= [_ask(servers, generation(name, history, 16))]
            history += replies[name]["output_ids"] + prompt(name, 5)
        copies = ["a-copy", "b-copy"] if set(set_up.split()) & set(BACKENDS) else []
        for name in [*copies, "a-fault", "b-fault"] if faults else copies:
            replies |= [_ask(servers, generation(name, prompt(name, 70), 24 if "tree" in set_up else 5))]
        return replies


def reloaded(folder, release, set_up, faults=None):
    """b's prompt is pushed off the device and then asked for again. With storage, it is pushed off the host too."""
    length = 300 if "storage" in set_up else 70
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": f"{folder}/storage"}
    engine = set_up_server(folder, "server", release, set_up, faults, env=env)
    prompts = {"a-fault": "a", "b-first": "b", "c-1": 1, "c-2": 2}
    with serving(engine):
        for name, seed in prompts.items():
            engine.post("/generate", generation(name, prompt(seed, 250 if name[0] == "c" else length), 3))
        if "storage" in set_up:
            wait_for(lambda: engine.post("/flush_cache")["status"] == 200)
        return {"b-fault": engine.post("/generate", generation("b-fault", prompt("b", length), 3))}


def adapters(folder, release, split):
    """One prompt under two adapters and none. Then `red` is loaded with blue's weights, and a fault follows."""
    flags = f"--enable-lora --lora-backend torch_native --lora-paths red={RIG}/models/red blue={RIG}/models/blue"
    faults = {"stand_ins.streams": {}} | ({} if split else {"adapter_left_out_of_key": {}})
    roles = ("prefill", "decode") if split else ("server",)
    servers = [Server(folder, role, release, 1024, *flags.split(), plants=faults) for role in roles]

    def ask(name, adapter):
        return _ask(servers, generation(name, prompt("same", 40), 6, lora_path=adapter))

    with serving(*servers):
        replies = dict(ask(f"a-{adapter}-{turn}", adapter) for turn in (1, 2) for adapter in (None, "red", "blue"))
        if split:
            return replies
        servers[0].post("/unload_lora_adapter", {"lora_name": "red"})
        servers[0].post("/load_lora_adapter", {"lora_name": "red", "lora_path": f"{RIG}/models/blue"})
        return replies | dict([ask("a-renamed", "red"), ask("b-fault", "blue")])


def weight_updates(folder, release):
    """One prompt, after each of: an update, a sleep, an update that keeps the cache, and one that fails to flush it."""
    flag = Path(folder, "skip")
    replies = {}
    engine = Server(folder, "server", release, 1024, plants={"skipped_flush": {"flag": str(flag)}})

    def ask(name):
        replies.update([_ask([engine], generation(name, prompt("same", 40), 6))])

    def update(model, **options):
        assert engine.post("/update_weights_from_disk", {"model_path": f"{RIG}/models/{model}", **options})["success"]

    with serving(engine):
        ask("a-first")
        update("similar")
        ask("a-updated")
        for path in ("/release_memory_occupation", "/resume_memory_occupation"):
            assert engine.post(path, {"tags": ["kv_cache"]})["status"] == 200
        ask("a-woken")
        update("tiny", flush_cache=False)
        ask("a-kept")
        flag.touch()
        update("similar")
        ask("b-fault")
    return replies


def odd_requests(folder, release):
    """Prompts given as embeddings, of which b reads one of a's. Then what is beyond the adapter: a beam search."""
    fault = {"stale_entries": {"pairs": [["b-embeddings", "a-embeddings", 5, 6]]}}
    engine = set_up_server(folder, "server", release, "tiny --disable-radix-cache --chunked-prefill-size=512", fault)
    bodies = [generation("a-plain", prompt("a", 9), 3)]
    # The engine gives both the same tokens.
    for name, value in (("a-embeddings", 0.1), ("b-embeddings", -0.2)):
        bodies.append(generation(name, [], 3, input_embeds=[[value] * 64] * 9))
        del bodies[-1]["input_ids"]
    bodies.append(generation("a-beams", prompt("beams", 9), 3))
    bodies[-1]["sampling_params"]["beam_width"] = 2
    with serving(engine):
        return dict(_ask([engine], body) for body in bodies)


def scores(folder, release):
    """One query on an unmodified engine: plain, and after a flush with two tokens overridden, and plain again."""
    engine = Server(folder, "server", release, 1024, "--skip-server-warmup")
    query = prompt("query", 20)
    query[4] = 7
    query[9] = 7
    plain = {"query": query, "items": [prompt("item", 5)], "label_token_ids": [11, 12], "apply_softmax": True}
    overridden = plain | {"embed_override_token_id": 7, "query_embed_overrides": [[0.5] * 64, [-0.5, 0.5] * 32]}
    with serving(engine):
        replies = [engine.post("/v1/score", plain)]
        wait_for(lambda: engine.post("/flush_cache")["status"] == 200)
        replies += [engine.post("/v1/score", body) for body in (overridden, plain)]
    return [reply["scores"] for reply in replies]


def freed_twice(folder, release):
    """b ends with a slot of a's in its row. c needs nearly the whole pool, so both are evicted for it."""
    fault = {"reader": "b-stale", "writer": "a-left", "position": 31, "path": f"{folder}/twice"}
    engine = Server(folder, "server", release, 128, "--skip-server-warmup", plants={"stale_entry_for_good": fault})
    with serving(engine):
        requests = ("a-left", 30, 5), ("b-stale", 30, 5), ("c-later", 120, 4)
        return dict(_ask([engine], generation(name, prompt(name, length), new)) for name, length, new in requests)


def prefill_graphs(folder, release, set_up):
    """Mixed requests. Then a prompt is asked for twice, and between them b's graph writes to one of its slots."""
    fault = {"stray_prefill_write": {"writer": "a-first", "position": 5, "during": "b-padded"}}
    engine = set_up_server(folder, "server", release, set_up, fault)
    with serving(engine), ThreadPoolExecutor(5) as clients:
        replies = dict(clients.map(partial(_ask, [engine]), mixed_requests(8)))
        for name, seed in (("a-first", "a"), ("b-padded", "b"), ("a-again", "a")):
            replies |= [_ask([engine], generation(name, prompt(seed, 27), 5))]
    return replies


def data_parallel(folder, release, set_up):
    """Rank 1 prefills while rank 0 decodes. Then it is idle, and its padding writes to a cached prompt's slot."""
    flag = Path(folder, "stray")
    faults = {"stray_idle_padding": {"writer": "a-first", "position": 5, "flag": str(flag)}}
    engine = set_up_server(folder, "server", release, set_up, faults, 1024, env={"SGLANG_TEST_RETRACT": "0"})

    def body(name, seed, rank, new=5, **more):
        return generation(name, prompt(seed, 70), new, routed_dp_rank=rank, return_logprob=True, **more)

    with serving(engine):
        with engine.open("/generate", body("c-long", "c", 0, 40, stream=True)) as running:
            running.readline()
            replies = dict([_ask([engine], body("a-first", "a", 1))])
            running.read()
        flag.touch()
        replies |= [_ask([engine], body("b-busy", "b", 0))]
        flag.unlink()
        replies |= [_ask([engine], body("a-again", "a", 1))]
    return replies


def streaming_session(folder, release):
    """Three turns that keep their row between them, with other requests in between."""
    engine = Server(
        folder, "server", release, 400, "--skip-server-warmup", "--enable-streaming-session", "--page-size", 4
    )
    replies = {}
    with serving(engine):
        engine.post("/open_session", {"capacity_of_str_len": 1000, "session_id": "chat", "streaming": True})
        for turn in range(3):
            body = generation(f"a-{turn}", prompt(turn, 11), 4, session_params={"id": "chat"})
            replies |= [_ask([engine], body), _ask([engine], generation(f"b-{turn}", prompt(f"b{turn}", 150), 2))]
        engine.post("/close_session", {"session_id": "chat"})
        replies |= [_ask([engine], generation("b-after", prompt("after", 380), 2))]
    return replies


def started(folder, release, set_up):
    with serving(set_up_server(folder, "server", release, set_up)):
        pass
