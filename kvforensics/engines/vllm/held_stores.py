"""Which connectors' saves the guard can hold. `doctor` asks too, so this imports nothing of vLLM."""

import enum

from kvforensics.engines.modes import Setup


class Store(enum.Enum):
    EXAMPLE = enum.auto()
    LMCACHE = enum.auto()
    LMCACHE_SERVER = enum.auto()
    MOONCAKE = enum.auto()
    OFFLOADING = enum.auto()


_STORES = {
    "ExampleConnector": Store.EXAMPLE,
    "LMCacheConnectorV1": Store.LMCACHE,
    "LMCacheConnectorV1Dynamic": Store.LMCACHE,
    "LMCacheMPConnector": Store.LMCACHE_SERVER,
    "MooncakeStoreConnector": Store.MOONCAKE,
    "OffloadingConnector": Store.OFFLOADING,
}
_SAVE_NOTHING = (
    "MultiConnector",
    "DecodeBenchConnector",
    "PrefillBenchConnector",
    # Their copies are private to the engine, and end with it.
    "HiSparseConnector",
    "SimpleCPUOffloadConnector",
    # From prefill to decode.
    "MooncakeConnector",
    "MooncakePullConnector",
    "MoRIIOConnector",
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
)
_SPECS_THROUGH_HOST_MEMORY = ("", "CPUOffloadingSpec", "TieringOffloadingSpec")
_LMCACHE_SERVER_OPTIONS = ("lmcache.mp.lazy_offload", "lmcache.mp.transfer_intermediate_tensors")


def _known_name(connector: Setup) -> str:
    """Empty for a plug-in, which may save in other ways than the class whose name it has."""
    module = connector.value("kv_connector_module_path")
    return connector.value("kv_connector") if not module or module.startswith(("vllm.", "lmcache.")) else ""


def why_saves_unheld(connector: Setup) -> str | None:
    """The cause and the next step, or None. The set-up has one connector's config and its extra config."""
    store = _STORES.get(_known_name(connector))
    cause = f"{connector.value('kv_connector')} can save KV before it is checked"
    if store is None and _known_name(connector) not in _SAVE_NOTHING:
        return f"{cause}; use OffloadingConnector, MooncakeStoreConnector or a connector of the lmcache package"
    if store is Store.OFFLOADING and (spec := connector.value("spec_name")) not in _SPECS_THROUGH_HOST_MEMORY:
        return f"with {spec}, {cause}; use TieringOffloadingSpec"
    if store is Store.LMCACHE_SERVER and (option := next(filter(connector.on, _LMCACHE_SERVER_OPTIONS), None)):
        return f"with {option}, {cause}; leave that option out"
    return None


def held_store(connector: Setup) -> Store | None:
    """None if it saves nothing, or its saves cannot be held."""
    return None if why_saves_unheld(connector) else _STORES.get(_known_name(connector))
