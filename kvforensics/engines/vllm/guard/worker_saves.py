"""A worker's part in a held save: once it is checked, the connector makes it apart from any forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed.kv_transfer import get_kv_transfer_group

from kvforensics.engines.common import wrap
from kvforensics.engines.vllm.connectors import parts_of
from kvforensics.engines.vllm.held_stores import Store
from kvforensics.probe.guard.errors import surviving_errors

SAVES_ATTRIBUTE = "_kvforensics_saves"  # on a step's connector metadata: more of its type, with the checked saves


class _Saver:
    def __init__(self, connector: Any) -> None:
        self._connector = connector
        wrap(connector, "bind_connector_metadata", self._bind_connector_metadata)

    def _bind_connector_metadata(self, original: Callable[[Any], None], metadata: Any, /) -> None:
        if (saves := vars(metadata).pop(SAVES_ATTRIBUTE, None)) is not None:
            self.save(saves)
        original(metadata)

    def save(self, metadata: Any) -> None:
        self._connector.bind_connector_metadata(metadata)
        with surviving_errors("save checked KV to a store"), torch.inference_mode():
            self._save(metadata)
        self._connector.clear_connector_metadata()

    def _save(self, metadata: Any) -> None:
        self._connector.wait_for_save()


class _LayerSaver(_Saver):
    """For a connector that each attention layer calls. It gets the calls of the last forward pass again."""

    def __init__(self, connector: Any) -> None:
        super().__init__(connector)
        self._layers: dict[str, tuple[Any, ...]] = {}
        self._save_layer = connector.save_kv_layer
        wrap(connector, "save_kv_layer", self._save_kv_layer)

    def _save_kv_layer(self, original: Callable[..., None], name: str, /, *args: Any, **kwargs: Any) -> None:
        self._layers[name] = args
        original(name, *args, **kwargs)

    def _save(self, metadata: Any) -> None:
        for name, args in self._layers.items():
            self._save_layer(name, *args)
        super()._save(metadata)


class _LMCacheSaver(_LayerSaver):
    """In the engine's own steps it is a `kv_consumer`, as a `kv_producer` saves whatever the metadata says."""

    def __init__(self, connector: Any) -> None:
        super().__init__(connector)
        self._adapter = connector._lmcache_engine
        self._role = self._adapter.kv_role
        self._adapter.kv_role = "kv_consumer"

    def _save(self, metadata: Any) -> None:
        self._adapter.kv_role = self._role
        self._adapter.current_layer = 0
        try:
            super()._save(metadata)
        finally:
            self._adapter.kv_role = "kv_consumer"


class _LMCacheServerSaver(_Saver):
    """Each save has a request id of its own. The connector reports a save's end once that request has finished."""

    def __init__(self, connector: Any) -> None:
        super().__init__(connector)
        self._save_ids: set[str] = set()
        wrap(connector, "get_finished", self._get_finished)

    def _save(self, metadata: Any) -> None:
        self._save_ids.update(entry.request_id for entry in metadata.requests)
        super()._save(metadata)

    def _get_finished(self, original: Callable[[set[str]], Any], finished_req_ids: set[str], /) -> Any:
        finished = self._save_ids.union(finished_req_ids)
        self._save_ids.clear()
        return original(finished)


_SAVERS: dict[Store, type[_Saver]] = {
    Store.EXAMPLE: _LayerSaver,
    Store.LMCACHE: _LMCacheSaver,
    Store.LMCACHE_SERVER: _LMCacheServerSaver,
    Store.MOONCAKE: _Saver,
}

# For `collective_rpc`. A connector is known by its index within a MultiConnector.


def start_saver(worker: Any, index: int, store: Store) -> None:
    if saver_class := _SAVERS.get(store):
        connector = parts_of(get_kv_transfer_group())[index]
        connector._kvforensics_saver = saver_class(connector)


def save_now(worker: Any, index: int, metadata: Any) -> None:
    parts_of(get_kv_transfer_group())[index]._kvforensics_saver.save(metadata)
