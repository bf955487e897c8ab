"""The scheduler's guard of KV that outlives its GPU block: in a store, in host memory, or on a decode instance."""

from typing import Any

from kvforensics.engines.common import wrap
from kvforensics.engines.vllm.connectors import is_nixl, parts_of
from kvforensics.engines.vllm.guard.handoff import NixlHandoff
from kvforensics.engines.vllm.guard.quarantine import Quarantine
from kvforensics.probe.guard.output_guard import Abort
from kvforensics.probe.guard.requests import GuardedRequest


class OtherCaches:
    """Call its methods on the engine's thread."""

    def __init__(self, scheduler: Any) -> None:
        self._quarantine = Quarantine(scheduler.hash_block_size)
        self._handoffs: list[NixlHandoff] = []
        for connector in parts_of(scheduler.connector) if scheduler.connector else ():
            if is_nixl(connector):  # it keeps nothing, so a retry gets a new transfer
                self._handoffs.append(NixlHandoff(connector.connector_scheduler, scheduler.requests))
                wrap(connector, "build_connector_meta", self._handoffs[-1].build_connector_meta)
            else:
                wrap(connector, "get_num_new_matched_tokens", self._quarantine.get_num_new_matched_tokens)

    def add_request(self, request: Any) -> None:
        self._quarantine.add_request(request)

    def free_request(self, request: Any, guarded: GuardedRequest) -> None:
        self._quarantine.free_request(request, guarded)
        for handoff in self._handoffs:
            handoff.free_request(request, guarded)

    def abort(self, order: Abort) -> None:
        """Once the request has finished."""
        if order.position is not None:
            self._quarantine.add(order.request, order.position)
