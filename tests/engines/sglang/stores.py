"""Traffic through stores outside the engine. Each scenario is run by `servers.isolated`, and returns the replies."""

import json
import shutil
import subprocess
from pathlib import Path

from kvforensics.probe.guard.output_guard import ERROR_MESSAGE
from tests.engines.sglang.images import all_models_but
from tests.engines.sglang.scenarios import prompt
from tests.engines.sglang.servers import RIG, Server, ask_both, environment, generation, serving
from tests.support import wait_for

_HOST_TIER = {"external_caches.host_tier_kernels": {}}
_DIRECT_COPIES = "--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"
_FILES = (
    *("--hicache-storage-backend", "file", "--hicache-storage-prefetch-policy", "wait_complete"),
    *("--hicache-storage-backend-extra-config", '{"prefetch_threshold": 16}'),
)
_ADAPTERS = f"--enable-lora --lora-backend torch_native --lora-paths red={RIG}/models/red blue={RIG}/models/blue"


class _Client:
    """Prompts have 70 tokens, and are told apart by a seed."""

    def __init__(self, engine):
        self.engine = engine
        self.replies = {}

    def ask(self, name, seed, length=70, **more):
        self.replies[name] = self.engine.post("/generate", generation(name, prompt(seed, length), 4, **more))
        if ERROR_MESSAGE in str(self.replies[name]) and not name.endswith("-retry"):
            self.flush()  # so that only the store can still have the wrong KV
            self.ask(f"{name}-retry", seed, length, **more)

    def flush(self):
        wait_for(lambda: self.engine.post("/flush_cache")["status"] == 200)


def _with_files(folder, name, release, *flags, plants=_HOST_TIER, pool=1024, **options):
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": f"{folder}/storage"}
    flags = "--skip-server-warmup", "--enable-hierarchical-cache", *_FILES, *flags
    return Server(folder, name, release, pool, *flags, plants=plants, env=env, **options)


def _pages(folder):
    return set(Path(folder, "storage").rglob("*.bin"))


def host_tier(folder):
    """Qwen3 on two ranks. Three prompts are pushed off the device and asked for again, and b-fault is given a's."""
    flags = "--tp-size 2 --page-size 64 --enable-hierarchical-cache --hicache-write-policy write_through"
    flags += " --hicache-io-backend kernel --hicache-ratio 4 --skip-server-warmup"
    plants = _HOST_TIER | {"wrong_load": {"in_kernel": False}, "stand_ins.late_device": {}}
    env = all_models_but("qwen3")
    client = _Client(
        Server(folder, "server", "1.0.1", 512, *flags.split(), model=f"{folder}/model", plants=plants, env=env)
    )
    with serving(client.engine):
        for name in ("a-fault", "b-first", "c-first"):
            client.ask(name, name[0])
        client.ask("c-hit", "c")
        for name in ("d-1", "d-2", "d-3"):
            client.ask(name, name, 250)
        client.ask("c-loaded", "c")
        client.ask("b-fault", "b")
    return client.replies


def restarted(folder):
    """One server saves a page for each of four prompts. b's file is replaced by a's, and the next server loads them."""
    first = _Client(_with_files(folder, "first", "1.0.1", "--page-size", 64))
    files = {}
    with serving(first.engine):
        for seed in "abcd":
            first.ask(f"{seed}-saved", seed)
            wait_for(lambda: _pages(folder) - set(files.values()))
            [files[seed]] = _pages(folder) - set(files.values())
        first.flush()
        first.ask("c-reloaded", "c")
    shutil.copy(files["a"], files["b"])
    flags = "--page-size", 64, "--hicache-host-memory-mode", "buffer_only"
    second = _Client(_with_files(folder, "second", "1.0.1", *flags, plants=_HOST_TIER | {"stand_ins.late_device": {}}))
    with serving(second.engine):
        for name in ("c-loaded", "c-hit", "b-loaded", "d-loaded"):
            second.ask(name, name[0])
    return first.replies | second.replies


def wrong_tiers(folder, *capture):
    """b-fault is loaded from a's host slots. Then the files of e's and f's first pages become a's.

    Returns the replies, and how many pages the request that read e's added to the storage.
    """
    flags = "--page-size", 64, "--hicache-ratio", 4
    plants = _HOST_TIER | {"wrong_load": {"in_kernel": False}}
    client = _Client(_with_files(folder, "server", "1.0.1", *flags, plants=plants, pool=512, capture=capture))
    files = {}

    def push_off_the_device(seed):
        for index in range(3):
            client.ask(f"d-{seed}-{index}", f"{seed} {index}", 200)

    def ask_once(name, tokens):
        client.replies[name] = client.engine.post("/generate", generation(name, tokens, 4))

    with serving(client.engine):
        for seed in "acef":
            before = _pages(folder)
            client.ask(f"{seed}-saved", seed)
            client.flush()  # which waits for the writes
            [files[seed]] = _pages(folder) - before
        client.ask("a-fault", "other")
        client.ask("b-first", "b")
        push_off_the_device("b")
        client.ask("b-fault", "b")
        for seed in "ef":
            shutil.copy(files["a"], files[seed])
        client.flush()
        before = _pages(folder)
        ask_once("e-longer", prompt("e", 200))
        client.flush()
        saved = len(_pages(folder) - before)
        ask_once("e-longer-retry", prompt("e", 200))
        ask_once("f-loaded", prompt("f", 70))
        push_off_the_device("f")  # which leaves the wrong page in the host tier
        ask_once("f-loaded-retry", prompt("f", 70))
        client.ask("c-loaded", "c")
    return client.replies, saved


def _one_prompt_under_two_adapters(client, until_saved):
    with serving(client.engine):
        client.ask("a-red", "same", lora_path="red")
        until_saved()
        for name, adapter in (("a-again", "red"), ("b-blue", "blue")):
            client.flush()
            client.ask(f"c-before-{adapter}", adapter)  # so that the load changes what its slots hold
            client.flush()
            client.ask(name, "same", lora_path=adapter)
    return client.replies


def adapters_in_files(folder, release, *capture):
    flags = "--page-size", 64, *_DIRECT_COPIES, *_ADAPTERS.split()
    engine = _with_files(folder, "server", release, *flags, plants={"stand_ins.host_tier": {}}, capture=capture)
    return _one_prompt_under_two_adapters(_Client(engine), lambda: wait_for(lambda: _pages(folder)))


def adapters_in_flexkv(folder, *capture):
    flags = "--skip-server-warmup", "--enable-flexkv", *_ADAPTERS.split()
    options = {"plants": {"external_caches.flexkv": {}}, "capture": capture, "env": {"RIG_SAVES": f"{folder}/saves"}}
    engine = Server(folder, "server", "1.0.1", 1024, *flags, **options)
    return _one_prompt_under_two_adapters(_Client(engine), lambda: None)


def lmcache(folder, *capture):
    """The real LMCache, whose server has a CPU mode. b's prompt is looked up under a's tokens.

    Under the guard, e then reads d's slots in the step that fills its fifth chunk. An unguarded server goes on from it.
    """
    path = f"{environment('1.0.1')['PYTHONPATH']}:{RIG / 'lmcache'}"
    env = {"PYTHONPATH": path, "LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
    config = Path(folder, "lmcache.yaml")
    config.write_text("mp_host: 127.0.0.1\nmp_port: 5555\n")
    options = "--host 127.0.0.1 --chunk-size 16 --l1-size-gb 0.05 --eviction-policy LRU --disable-observability"
    options += " --supported-transfer-mode auto"
    command = [RIG / "bin/python", "-m", "lmcache.v1.multiprocess.server", *options.split()]
    flags = "--skip-server-warmup", "--page-size", 16, "--enable-lmcache", "--lmcache-config-file", config
    plants = {"stand_ins.streams": {}, "external_caches.wrong_lookup": {"reader": "b-fault", "tokens": prompt("a", 70)}}
    plants["stale_entries"] = {"pairs": [["e-stale", "d-hit", 4, 8]]}
    with Path(folder, "lmcache.log").open("w") as log:
        store = subprocess.Popen(command, env=environment("1.0.1") | env, stdout=log, stderr=log)
    client = _Client(Server(folder, "server", "1.0.1", 1024, *flags, plants=plants, env=env, capture=capture))
    with serving(client.engine):
        for name in ("a-first", "c-first", "d-filler", "c-loaded", "b-fault"):
            client.flush()
            client.ask(name, name[0])
        client.ask("d-loaded", "d")
        client.ask("d-hit", "d")
        if capture:
            client.ask("f-healthy", "f", 79)
            client.ask("e-stale", "e", 79)
            client.flush()  # which waits for the saves
    if capture:
        other = Server(folder, "other", "1.0.1", 1024, *flags, plants={"stand_ins.streams": {}}, env=env, capture=None)
        prompts = {"b-elsewhere": prompt("b", 70)}
        for name in ("e-stale-retry", "f-healthy"):
            prompts[f"{name[0]}-elsewhere"] = prompt(name[0], 79) + client.replies[name]["output_ids"]
        with serving(other):
            client.replies |= {name: other.post("/generate", generation(name, prompts[name], 4)) for name in prompts}
    store.kill()
    return client.replies


def linked(folder, *capture):
    """b's prompt is loaded again and again, each time into the slots that a new prompt of a's has just left."""
    config = json.dumps({"linker": "Linker", "linker_module_path": "external_caches"})
    flags = "--enable-unified-cache-external-linker --unified-cache-external-linker-backend dynamic --page-size 16"
    flags = *flags.split(), "--unified-cache-external-linker-config", config, "--skip-server-warmup"
    plants = {"stand_ins.streams": {}, "stand_ins.late_device": {}}
    env = {"RIG_SAVES": f"{folder}/saves"}
    client = _Client(Server(folder, "server", "1.0.1", 1024, *flags, plants=plants, capture=capture, env=env))
    with serving(client.engine):
        client.ask("a-oldest", "oldest")
        client.ask("b-first", "b")
        for outcome in ("loaded", "short", "late", "wrong", "failed"):
            client.flush()
            client.ask(f"a-before-{outcome}", outcome)
            client.flush()
            client.ask(f"b-{outcome}", "b")
            if outcome == "loaded":
                client.ask("b-hit", "b")
    return client.replies


def decode_tier(folder):
    """Decode keeps prefixes in its host tier, and saves its own tokens to files, from which prefill loads them."""
    shared = "--page-size", 16, "--hicache-ratio", 4
    prefill = _with_files(folder, "prefill", "1.0.1", *shared)
    flags = "--disaggregation-decode-enable-radix-cache", "--disaggregation-decode-enable-offload-kvcache"
    plants = _HOST_TIER | {"wrong_load": {"in_kernel": False}}
    decode = _with_files(folder, "decode", "1.0.1", *shared, *flags, plants=plants, pool=400)
    replies = {}

    def ask(name, tokens, new=4):
        replies[name] = ask_both(prefill, decode, generation(name, tokens, new))
        return tokens + replies[name]["output_ids"]

    with serving(prefill, decode):
        ask("a-fault", prompt("a", 70))
        ask("b-first", prompt("b", 70))
        history = ask("c-turn-1", prompt("c", 70), 45)
        wait_for(lambda: len(_pages(folder)) >= 2 * (70 // 16) + len(history) // 16)
        ask("c-turn-2", history + prompt("next", 5))
        for name in ("d-1", "d-2"):
            ask(name, prompt(name, 300))
        ask("c-loaded", prompt("c", 70))
        ask("b-fault", prompt("b", 70))
    return replies


def decode_offloads(folder, *capture):
    """Decode has no radix cache. Each request's first step fills a page, which it saves; in that step b reads a's KV.

    Returns decode's replies, and the number of pages in the storage.
    """
    shared = "--page-size", 16, "--hicache-ratio", 4
    prefill = _with_files(folder, "prefill", "1.0.1", *shared, capture=capture)
    flags = "--skip-server-warmup", "--disaggregation-decode-enable-offload-kvcache", *_FILES, *shared
    plants = _HOST_TIER | {"stale_entries": {"pairs": [["b-fault", "a-fault", 4, 8]]}}
    env = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": f"{folder}/storage"}
    decode = Server(folder, "decode", "1.0.1", 1024, *flags, plants=plants, env=env, capture=capture)
    with serving(prefill, decode):
        names = "a-fault", "b-fault", "c-turn-1"
        replies = {name: ask_both(prefill, decode, generation(name, prompt(name[0], 79), 4)) for name in names}
        wait_for(lambda: len(_pages(folder)) >= 5 + 4 + 5)
        history = prompt("c", 79) + replies["c-turn-1"]["output_ids"]
        replies["c-turn-2"] = ask_both(prefill, decode, generation("c-turn-2", history, 4))
    return replies, len(_pages(folder))
