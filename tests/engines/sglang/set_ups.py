"""Servers with each kind of cache and attention, named by a few words."""

import itertools

from tests.engines.sglang.servers import RIG, Server

_TRITON = {"gpu_attention.backend": {}}, "--attention-backend triton"
_DRAFTS = f"--speculative-algorithm STANDALONE --speculative-draft-model-path {RIG}/models/similar"
# By word: what stands in for compiled code, and the server's flags.
FEATURES = {
    "tiny": ({}, ""),
    "latent": ({"stand_ins.latent_attention": {}}, ""),
    "sparse": ({"stand_ins.latent_attention": {}, "stand_ins.indexer": {}}, "--page-size 64 --kv-cache-dtype fp8_e4m3"),
    "window": (_TRITON[0], f"{_TRITON[1]} --swa-full-tokens-ratio 0.6"),
    "recurrent": (
        {"stand_ins.recurrence": {}} | _TRITON[0],
        f"{_TRITON[1]} --max-mamba-cache-size 40 --chunked-prefill-size 128 --mamba-track-interval 64",
    ),
    "chain": (
        {"stand_ins.drafts": {}} | _TRITON[0],
        f"{_TRITON[1]} {_DRAFTS} --speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 3",
    ),
    "tree": (
        {"stand_ins.drafts": {}} | _TRITON[0],
        f"{_TRITON[1]} {_DRAFTS} --speculative-num-steps 2 --speculative-eagle-topk 3 --speculative-num-draft-tokens 6",
    ),
    "eagle": (
        {},
        f"--speculative-algorithm EAGLE --speculative-draft-model-path {RIG}/models/eagle"
        " --speculative-draft-load-format dummy",
    ),
    "host": (
        {"stand_ins.host_tier": {}},
        "--enable-hierarchical-cache --hicache-io-backend direct --hicache-mem-layout layer_first --hicache-ratio 3",
    ),
    "graphs": ({"gpu_attention.graphs": {"sizes": [2, 3]}}, ""),
    "prefill_graphs": ({"gpu_attention.prefill_graphs": {"sizes": [16, 32, 64]}}, ""),
    "shifted": ({"shifted_positions": {}}, ""),
    "even": ({"gpu_attention.even_padding": {}}, ""),
    "padding": _TRITON,  # data-parallel attention needs a backend that can pad
    "unknown": ({"gpu_attention.unknown_backend": {}}, ""),
    "hidden": ({"gpu_attention.hidden_prefill_tables": {}} | _TRITON[0], _TRITON[1]),
    "late": ({"stand_ins.late_device": {}}, ""),
}
BACKENDS = ("triton", "fa3", "flashinfer", "trtllm_mha", "flashinfer_mla", "flashmla", "trtllm_mla", "dsa")
for _name in BACKENDS:
    FEATURES[_name] = {"gpu_attention.backend": {"name": _name, "stale": ["b-copy", "a-copy"]}}, _TRITON[1]


def set_up_server(folder, name, release, set_up, faults=None, pool=400, **options):
    """`set_up` is a model, words from FEATURES, and then flags. `prefill:--flag` is for that side only."""
    words = set_up.split()
    plants = {}
    flags = ["--chunked-prefill-size", 64, "--skip-server-warmup"]
    for word in itertools.takewhile(FEATURES.__contains__, set_up.split()):
        plants = plants | FEATURES[word][0]
        flags = flags + FEATURES[words.pop(0)][1].split()
    for side, _, flag in (word.rpartition(":") for word in words):
        flags += flag.split("=") if side in ("", name) else []
    options["env"] = {
        "SGLANG_TEST_RETRACT": "1",
        "SGLANG_TEST_RETRACT_INTERVAL": "13",
        "SGLANG_SWA_EVICTION_INTERVAL": "4",
    } | options.get("env", {})
    return Server(
        folder, name, release, pool, *flags, model=set_up.split()[0], plants=plants | (faults or {}), **options
    )
