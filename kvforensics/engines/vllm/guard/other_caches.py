"""The scheduler's guard of KV that outlives its GPU block: in a store, in host memory, or on a decode instance."""

from typing import Any

from kvforensics.engines.common import wrap
from kvforensics.engines.vllm.connectors import parts_of
from kvforensics.engines.vllm.guard.handoff import Handoff, hold_sends, is_transfer
from kvforensics.engines.vllm.guard.quarantine import Quarantine
from kvforensics.probe.guard.output_guard import Abort
from kvforensics.probe.guard.requests import GuardedRequest


class OtherCaches:
    """Call its methods on the engine's thread."""

    def __init__(self, scheduler: Any) -> None:
        self._quarantine = Quarantine(scheduler.hash_block_size)
        self._handoffs: list[Handoff] = []
        for connector in parts_of(scheduler.connector) if scheduler.connector else ():
            if handoff := hold_sends(connector, scheduler.requests):
                self._handoffs.append(handoff)
            elif not is_transfer(connector):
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
