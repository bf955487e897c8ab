"""Servers with each kind of cache and attention, and traffic that ends with planted faults."""

from concurrent.futures import ThreadPoolExecutor

from tests.engines.sglang.scenarios import mixed_requests, prompt
from tests.engines.sglang.servers import RIG, Server, ask_both, generation, serving

_TRITON = {"gpu_attention.backend": {}}, "--attention-backend triton"
_DRAFTS = f"--speculative-algorithm STANDALONE --speculative-draft-model-path {RIG}/models/similar"
# By word: what stands in for compiled code, and the server's flags.
FEATURES = {
    "tiny": ({}, ""),
    "latent": ({"stand_ins.latent_attention": {}}, ""),
    "sparse": ({"stand_ins.latent_attention": {}, "stand_ins.indexer": {}}, "--page-size 64 --kv-cache-dtype fp8_e4m3"),
    "window": (_TRITON[0], f"{_TRITON[1]} --swa-full-tokens-ratio 0.6"),
    "recurrent": ({"stand_ins.recurrence": {}} | _TRITON[0], f"{_TRITON[1]} --max-mamba-cache-size 40 --chunked-prefill-size 128"),
    "chain": (
        {"stand_ins.drafts": {}} | _TRITON[0],
        f"{_TRITON[1]} {_DRAFTS} --speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 3",
    ),
    "tree": (
        {"stand_ins.drafts": {}} | _TRITON[0],
        f"{_TRITON[1]} {_DRAFTS} --speculative-num-steps 2 --speculative-eagle-topk 3 --speculative-num-draft-tokens 6",
    ),
    "host": (
        {"stand_ins.host_tier": {}},
        "--enable-hierarchical-cache --hicache-io-backend direct --hicache-mem-layout layer_first --hicache-ratio 3",
    ),
    "graphs": ({"gpu_attention.graphs": {"sizes": [1, 3]}}, ""),
    "late": ({"stand_ins.late_device": {}}, ""),
}
_BACKENDS = ("triton", "fa3", "flashinfer", "trtllm_mha", "flashinfer_mla", "flashmla", "trtllm_mla", "dsa")
for _name in _BACKENDS:
    FEATURES[_name] = {"gpu_attention.backend": {"name": _name, "stale": ["b-copy", "a-copy"]}}, _TRITON[1]


def server(folder, name, release, set_up, faults=None, pool=400, **options):
    """`set_up` is a model, words from FEATURES, and then flags. `prefill:--flag` is for that side only."""
    words, _, more = set_up.partition(" --")
    plants, flags = {}, ["--chunked-prefill-size", 64, "--skip-server-warmup"]
    for word in words.split():
        plants, flags = plants | FEATURES[word][0], flags + FEATURES[word][1].split()
    for flag in f"--{more}".split() if more else ():
        side, _, own = flag.rpartition(":")
        flags += own.split("=") if side in ("", name) else []
    options["env"] = {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "13", "SGLANG_SWA_EVICTION_INTERVAL": "4"} | options.get("env", {})
    return Server(folder, name, release, pool, *flags, model=words.split()[0], plants=plants | (faults or {}), **options)


def traffic(folder, release, set_up, split=False, faults=None, count=24):
    """Mixed requests, the first of them once more, and then the pairs that planted faults act on."""
    pool = 1024 if "sparse" in set_up or "--page-size 64" in set_up else 400
    servers = [server(folder, name, release, set_up, faults, pool) for name in (("prefill", "decode") if split else ("server",))]
    requests = mixed_requests(count)
    again = [body | {"rid": f"{body['rid']}-again"} for body in requests[:6]]
    names = ["a-copy", "b-copy"] * bool(set(set_up.split()) & set(_BACKENDS)) + ["a-fault", "b-fault"] * bool(faults)

    def ask(body):
        return body["rid"], ask_both(*servers, body) if split else servers[0].post("/generate", body)

    with serving(*servers), ThreadPoolExecutor(5) as clients:
        replies = dict(clients.map(ask, requests + again))
        return replies | dict(ask(generation(name, prompt(name, 70), 6)) for name in names)
