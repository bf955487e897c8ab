"""Deployments of the newest engines in their supported modes, with no fault. Stand-ins replace GPU code.

Each of `MODES` takes an empty scratch folder. Start what it returns within `isolated`.
"""

from collections.abc import Callable
from pathlib import Path

from tests.engines.audit import models
from tests.engines.audit.launches import (
    PAGE,
    POOL,
    SGLANG_ADAPTERS,
    VLLM_ADAPTERS,
    Launch,
    beside,
    sglang_server,
    sglang_sides,
    vllm_behind_router,
    vllm_server,
    vllm_sides,
)
from tests.engines.sglang import servers as sglang
from tests.engines.sglang import stores
from tests.engines.sglang.images import all_models_but
from tests.engines.sglang.set_ups import FEATURES
from tests.engines.vllm import engine as vllm
from tests.engines.vllm import shared_store
from tests.engines.vllm.test_connectors import connector
from tests.engines.vllm.test_features import DRAFT_MODEL, stand_ins
from tests.engines.vllm.test_stores import CHUNK, LMCACHE, lmcache_environment

VLLM = vllm.NEWEST
SGLANG = "1.0.1"
_HOST_BYTES = 8 << 20  # a few times the pool, so that the host evicts too
_SHARED_POOL = 1024  # for a model with two kinds of layer, which each take blocks from it
_SGLANG_FLAGS = "--chunked-prefill-size", 64, "--skip-server-warmup"
_PAGED = "--page-size", PAGE, *SGLANG_ADAPTERS
_STREAMS = {"stand_ins.streams": {}}
_HOST_TIER = "--enable-hierarchical-cache", "--hicache-ratio", 4
# Prefill's first pool is smaller than the context, and its second is larger.
_TWO_PREFILLS = 256, POOL


def _vllm(model="tiny", plants=None, env=None, **options):
    return vllm_server(VLLM, models.vllm_text(model), plants, env, **VLLM_ADAPTERS | options)


def _vllm_with(release, packages):
    return {"PYTHONPATH": f"{vllm.environment(release)['PYTHONPATH']}:{vllm.RIG / packages}"}


def vllm_images(release):
    return vllm_server(release, models.vllm_images(), model_impl="transformers")


def vllm_lmcache(release, in_process=False):
    """0.29.0 has LMCache 0.5.6. 0.36.0 has 0.5.7.post1, which runs only with some names that the rig gives back."""
    env = lmcache_environment()
    config = LMCACHE
    plants = {}
    if release != vllm.OLD:
        env |= _vllm_with(release, "lmcache-0.5.7")
        plants["stores.names_for_lmcache"] = {}
        # vLLM's own LMCacheConnectorV1 imports a module that this LMCache has moved.
        config = _from_lmcache("LMCacheConnectorV1Dynamic", "lmcache_connector_v1")
    if in_process:
        plants["stores.lmcache"] = {}
    else:
        config = _from_lmcache("LMCacheMPConnector", "lmcache_mp_connector")
        plants["stores.lmcache_server"] = {"chunk": CHUNK}
    return vllm_server(release, models.vllm_text(), plants, env, kv_transfer_config=config, **VLLM_ADAPTERS)


def _from_lmcache(name, module):
    return LMCACHE | {"kv_connector": name, "kv_connector_module_path": f"lmcache.integration.vllm.{module}"}


def _vllm_host_memory(stand_in, name):
    return _vllm(plants=stand_ins(stand_in), kv_transfer_config=connector(name, cpu_bytes_to_use=_HOST_BYTES))


def _vllm_drafts(_):
    return _vllm(speculative_config=DRAFT_MODEL | {"model": str(models.vllm_text("similar"))})


def _vllm_audio(_):
    """It takes WAV at 16 kHz. The rig has nothing to resample with."""
    return vllm_server(VLLM, models.vllm_audio(), env=_vllm_with(VLLM, "soundfile"))


def _vllm_mooncake_store(folder):
    plants = {"stores.mooncake": {}, "several_stores.mooncake_master": {"program": str(shared_store.mooncake_master())}}
    env = shared_store.mooncake_environment(folder, VLLM)
    return _vllm(plants=plants, env=env, kv_transfer_config=shared_store.STORE)


def _sglang(*flags, model="tiny", plants=None, env=None):
    plants = _STREAMS | (plants or {})
    return sglang_server(SGLANG, models.sglang_text(model), *_SGLANG_FLAGS, *flags, plants=plants, env=env)


def _sglang_feature(word, *flags, model="tiny"):
    plants, own_flags = FEATURES[word]
    return _sglang(*own_flags.split(), *flags, model=model, plants=plants)


def _sglang_drafts(word):
    return _sglang_feature(word, "--speculative-draft-model-path", models.sglang_text("similar"))


def _storage(folder):
    return {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder / "storage")}


def _sglang_files(folder):
    return _sglang(*_PAGED, *_HOST_TIER, *stores._FILES, plants=stores._HOST_TIER, env=_storage(folder))


def _sglang_lmcache(folder):
    """LMCache 0.5.6, as a server."""
    config = folder / "lmcache.yaml"
    config.write_text("mp_host: 127.0.0.1\nmp_port: 5555\n")
    path = f"{sglang.environment(SGLANG)['PYTHONPATH']}:{sglang.RIG / 'lmcache'}"
    options = f"--host 127.0.0.1 --chunk-size {PAGE} --l1-size-gb 0.05 --eviction-policy LRU --disable-observability"
    options += " --supported-transfer-mode auto"
    env = {"PYTHONPATH": path, "LMCACHE_TRACK_USAGE": "false"}
    engine = _sglang(*_PAGED, "--enable-lmcache", "--lmcache-config-file", config, env=env)
    return beside(folder, engine, [sglang.RIG / "bin/python", "-m", "lmcache.v1.multiprocess.server", *options.split()])


def _sglang_images(_):
    flags = *_SGLANG_FLAGS, "--mm-attention-backend", "sdpa", "--model-impl", "sglang"
    plants = {"media_stand_ins.processor": {"name": "qwen_vl"}}
    return sglang_server(SGLANG, models.sglang_images(), *flags, plants=plants, env=all_models_but("qwen3_vl_moe"))


def _sglang_sides(folder, *flags, plants=None, **options):
    flags = *_SGLANG_FLAGS, *_PAGED, *flags
    return sglang_sides(folder, SGLANG, models.sglang_text(), *flags, plants=_STREAMS | (plants or {}), **options)


def _sglang_nixl(folder):
    options = {"plants": {"transfer_plants.nixl_in_host_memory": {}}, "env": {"UCX_TLS": "tcp,self"}}
    return _sglang_sides(folder, "--disaggregation-transfer-backend", "nixl", prefill_pools=_TWO_PREFILLS, **options)


def _sglang_decode_tier(folder):
    """Decode keeps prefixes in its radix cache and host tier, and saves its answers to files that prefill loads."""
    own = "--disaggregation-decode-enable-radix-cache", "--disaggregation-decode-enable-offload-kvcache"
    options = {"plants": stores._HOST_TIER, "env": _storage(folder), "decode_flags": own}
    return _sglang_sides(folder, *_HOST_TIER, *stores._FILES, **options)


MODES: dict[str, Callable[[Path], Launch]] = {
    "vllm-images": lambda _: vllm_images(VLLM),
    "vllm-0.35.0-images": lambda _: vllm_images(vllm.NEW),
    "vllm-lmcache-server": lambda _: vllm_lmcache(VLLM),
    "vllm-lmcache-in-process": lambda _: vllm_lmcache(VLLM, in_process=True),
    "vllm-0.29.0-lmcache-server": lambda _: vllm_lmcache(vllm.OLD),
    "vllm-0.29.0-lmcache-in-process": lambda _: vllm_lmcache(vllm.OLD, in_process=True),
    "vllm-offloading": lambda _: _vllm_host_memory("offloading", "OffloadingConnector"),
    "vllm-simple-offloading": lambda _: _vllm_host_memory("simple_offloading", "SimpleCPUOffloadConnector"),
    "vllm-plain": lambda _: _vllm(plants=stand_ins("sleep_mode"), enable_sleep_mode=True, enable_prompt_embeds=True),
    "vllm-nixl": lambda folder: vllm_sides(folder, VLLM, models.vllm_text(), **VLLM_ADAPTERS),
    "vllm-mooncake": lambda folder: vllm_behind_router(folder, VLLM, models.vllm_text()),
    "vllm-window": lambda _: _vllm("window", pool=_SHARED_POOL),
    "vllm-recurrent": lambda _: _vllm("recurrent", stand_ins("convolutions"), pool=_SHARED_POOL),
    "vllm-drafts": _vllm_drafts,
    "vllm-embedding": lambda _: _vllm(runner="pooling", convert="embed"),
    "vllm-audio": _vllm_audio,
    "vllm-mooncake-store": _vllm_mooncake_store,
    "sglang-host-tier": lambda _: _sglang(*_PAGED, *_HOST_TIER, plants=stores._HOST_TIER),
    "sglang-files": _sglang_files,
    "sglang-lmcache": _sglang_lmcache,
    "sglang-images": _sglang_images,
    "sglang-plain": lambda _: _sglang(*_PAGED),
    "sglang-mooncake": lambda folder: _sglang_sides(folder, prefill_pools=_TWO_PREFILLS),
    "sglang-nixl": _sglang_nixl,
    "sglang-decode-host-tier": _sglang_decode_tier,
    "sglang-window": lambda _: _sglang_feature("window", "--page-size", 4, model="window"),
    "sglang-recurrent": lambda _: _sglang_feature("recurrent", model="recurrent"),
    "sglang-drafts": lambda _: _sglang_drafts("chain"),
    "sglang-draft-trees": lambda _: _sglang_drafts("tree"),
    "sglang-embedding": lambda _: _sglang(*_PAGED, "--is-embedding"),
}
