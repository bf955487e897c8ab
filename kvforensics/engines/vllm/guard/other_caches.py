"""The scheduler's guard of KV that outlives its GPU block: in a store, in host memory, or on a decode instance."""

from collections import ChainMap
from typing import Any

from vllm.v1.engine import FinishReason

from kvforensics.engines.common import wrap
from kvforensics.engines.vllm.connectors import is_nixl, parts_of
from kvforensics.engines.vllm.guard.handoff import NixlHandoff
from kvforensics.engines.vllm.guard.lmcache import SavedChunks
from kvforensics.engines.vllm.guard.mooncake import HeldSaves
from kvforensics.engines.vllm.guard.quarantine import Quarantine
from kvforensics.probe.guard.output_guard import Abort, OutputGuard
from kvforensics.probe.guard.requests import GuardedRequest

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1"
_MOONCAKE_STORE = f"{_CONNECTORS}.mooncake_store.connector"  # 0.29.0's is elsewhere, and saves only with a pass
_LMCACHE = f"{_CONNECTORS}.lmcache_connector"


class OtherCaches:
    """Call its methods on the engine's thread."""

    def __init__(self, scheduler: Any) -> None:
        self._quarantine = Quarantine(scheduler.hash_block_size)
        self._handoffs: list[NixlHandoff] = []
        self._held_saves: list[HeldSaves] = []
        self._saved_chunks: list[SavedChunks] = []
        self._freed: dict[str, GuardedRequest] = {}  # since the last step was scheduled
        for connector in parts_of(scheduler.connector) if scheduler.connector else ():
            if is_nixl(connector):  # it keeps nothing, so a retry gets a new transfer
                self._handoffs.append(NixlHandoff(connector.connector_scheduler, scheduler.requests))
                wrap(connector, "build_connector_meta", self._handoffs[-1].build_connector_meta)
            else:
                self._guard_store(connector, scheduler.requests)

    def _guard_store(self, connector: Any, requests: dict[str, Any]) -> None:
        wrap(connector, "get_num_new_matched_tokens", self._quarantine.get_num_new_matched_tokens)
        if type(connector).__module__ == _MOONCAKE_STORE:
            self._held_saves.append(HeldSaves(connector.connector_scheduler, requests))
            wrap(connector, "build_connector_meta", self._held_saves[-1].build_connector_meta)
        elif type(connector).__module__ == _LMCACHE:
            self._saved_chunks.append(SavedChunks())
            wrap(connector, "build_connector_meta", self._saved_chunks[-1].build_connector_meta)
            wrap(connector, "has_pending_push_work", self._saved_chunks[-1].has_pending_push_work)

    def add_request(self, request: Any) -> None:
        self._quarantine.add_request(request)

    def after_schedule(self, guard: OutputGuard, fence: int, live: dict[str, GuardedRequest]) -> None:
        """`fence` follows the step's forward pass."""
        for saves in self._held_saves:
            saves.after_schedule(guard, fence, ChainMap(live, self._freed))
        self._freed.clear()

    def free_request(self, request: Any, guarded: GuardedRequest) -> None:
        ran_to_its_end = request.get_finished_reason() in (FinishReason.STOP, FinishReason.LENGTH)
        self._quarantine.free_request(request, guarded)
        for handoff in self._handoffs if ran_to_its_end else ():
            handoff.free_request(request, guarded)
        for chunks in self._saved_chunks:
            chunks.free_request(guarded, ran_to_its_end)
        if self._held_saves:  # it may yet save its last block
            self._freed[request.request_id] = guarded

    def abort(self, order: Abort) -> None:
        """Once the request has finished."""
        for chunks in self._saved_chunks:
            chunks.abort(order.request, order.position)
        if order.position is not None:
            self._quarantine.add(order.request, order.position)
