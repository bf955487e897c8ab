"""Deployments of the newest engines in their supported modes, with no fault. Stand-ins replace only GPU code.

Each of `MODES` takes an empty scratch folder. Start what it returns within `isolated`.
"""

from collections.abc import Callable
from pathlib import Path

from tests.engines.audit import models
from tests.engines.audit.launches import VLLM_ADAPTERS, Launch, vllm_server
from tests.engines.vllm import engine as vllm
from tests.engines.vllm.test_stores import CHUNK, LMCACHE, lmcache_environment

VLLM = vllm.NEWEST


def vllm_images(release):
    return vllm_server(release, models.vllm_images(), model_impl="transformers")


def vllm_lmcache(release, in_process=False):
    """0.29.0 has LMCache 0.5.6, and a later release has 0.5.7.post1."""
    env = lmcache_environment()
    connector = LMCACHE
    if release != vllm.OLD:
        env["PYTHONPATH"] = f"{vllm.environment(release)['PYTHONPATH']}:{vllm.RIG / 'lmcache-0.5.7'}"
        # vLLM's own LMCacheConnectorV1 imports a module that this LMCache has moved.
        connector = _from_lmcache("LMCacheConnectorV1Dynamic", "lmcache_connector_v1")
    plants = {"stores.lmcache": {}}
    if not in_process:
        connector = _from_lmcache("LMCacheMPConnector", "lmcache_mp_connector")
        plants = {"stores.lmcache_server": {"chunk": CHUNK}}
    return vllm_server(release, models.vllm_text(), plants, env, kv_transfer_config=connector, **VLLM_ADAPTERS)


def _from_lmcache(name, module):
    return LMCACHE | {"kv_connector": name, "kv_connector_module_path": f"lmcache.integration.vllm.{module}"}


MODES: dict[str, Callable[[Path], Launch]] = {
    "vllm-images": lambda _: vllm_images(VLLM),
    "vllm-0.35.0-images": lambda _: vllm_images(vllm.NEW),
    "vllm-lmcache-server": lambda _: vllm_lmcache(VLLM),
    "vllm-lmcache-in-process": lambda _: vllm_lmcache(VLLM, in_process=True),
    "vllm-0.29.0-lmcache-server": lambda _: vllm_lmcache(vllm.OLD),
    "vllm-0.29.0-lmcache-in-process": lambda _: vllm_lmcache(vllm.OLD, in_process=True),
}
