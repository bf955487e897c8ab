"""A prefill's KV leaves for decode only once its last output has.

A connector hands KV on when the request finishes: it puts the block ids in that output, or queues them for its workers.
The output is held anyway, and the queue's entry is kept back here. `failed_transfers` is the workers' part of a stop.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import RequestStatus

from kvforensics.engines.common import wrap
from kvforensics.engines.vllm.connectors import is_nixl
from kvforensics.engines.vllm.guard.failed_transfers import STOPPED_ATTRIBUTE, is_mooncake_transfer, no_blocks
from kvforensics.probe.guard.requests import GuardedRequest

_RAN_TO_ITS_END = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class _Prefill:
    guarded: GuardedRequest
    num_output_tokens: int
    send: Any = None  # its entry for the workers
    checksums: bytes | None = None  # vLLM's own, which go with a send from 0.36.0 on


class Handoff:
    def __init__(self, connector_scheduler: Any, requests: dict[str, Any]) -> None:
        """`requests` is the scheduler's. A finished request stays in it for as long as it keeps its blocks."""
        self._connector = connector_scheduler
        self._requests = requests
        self._prefills: dict[str, _Prefill] = {}  # finished ones whose last output is held, by request id

    @property
    def _sends(self) -> dict[str, Any] | None:
        """The connector's queue for its workers, by request id. None if the output has all that decode needs."""
        raise NotImplementedError

    def _cancel(self, request_id: str, prefill: _Prefill) -> None:
        """Decode's request must fail, and the workers must report the blocks as sent, so that they are freed."""
        raise NotImplementedError

    def free_request(self, request: Any, guarded: GuardedRequest) -> None:
        """Call before the scheduler's `_free_request`."""
        is_prefill = request.kv_transfer_params and request.kv_transfer_params.get("do_remote_decode")
        is_cut_short = is_prefill and guarded.stop_reason and self._sends is not None
        if is_cut_short or (request.kv_transfer_params and request.status in _RAN_TO_ITS_END):
            self._prefills[request.request_id] = _Prefill(guarded, request.num_output_tokens)

    def request_finished(self, original: Callable[..., Any], request: Any, block_ids: Any) -> Any:
        """A connector tells a waiting decode nothing of an abort, so a stopped prefill ends as a whole one does."""
        if request.status in _RAN_TO_ITS_END or request.request_id not in self._prefills or not any(block_ids):
            return original(request, block_ids)
        status = request.status
        request.status = RequestStatus.FINISHED_LENGTH_CAPPED
        try:
            keeps_blocks, _ = original(request, block_ids)
        finally:
            request.status = status
        return keeps_blocks, None

    def build_connector_meta(self, original: Callable[[Any], Any], scheduler_output: Any, /) -> Any:
        """In place of the connector's. The engine keeps stepping while a finished request has blocks."""
        for request_id, prefill in list(self._prefills.items()):
            guarded = prefill.guarded
            is_done = guarded.is_done  # before `stop_reason`, which the guard's thread sets first
            request = self._requests.get(request_id)
            if request is not None and request.is_finished():  # else it kept no blocks, or its lease has run out
                self._keep_send(request_id, prefill, scheduler_output)
                if guarded.stop_reason:
                    self._cancel(request_id, prefill)
                elif is_done:
                    self._release_send(request_id, prefill, scheduler_output)
                else:
                    continue
            del self._prefills[request_id]
        return original(scheduler_output)

    def _keep_send(self, request_id: str, prefill: _Prefill, scheduler_output: Any) -> None:
        if self._sends and request_id in self._sends:
            prefill.send = self._sends.pop(request_id)
            prefill.checksums = (getattr(scheduler_output, "kv_checksums_to_send", None) or {}).get(request_id)

    def _release_send(self, request_id: str, prefill: _Prefill, scheduler_output: Any) -> None:
        if self._sends is None or prefill.send is None:
            return
        self._sends[request_id] = prefill.send
        if prefill.checksums is not None:
            scheduler_output.kv_checksums_to_send[request_id] = prefill.checksums


class NixlHandoff(Handoff):
    def __init__(self, connector_scheduler: Any, requests: dict[str, Any]) -> None:
        super().__init__(connector_scheduler, requests)
        self._stopped_pushes: dict[str, Any] = {}

    @property
    def _sends(self) -> dict[str, Any] | None:
        return getattr(self._connector, "_newly_finished_push_blocks", None)

    def build_connector_meta(self, original: Callable[[Any], Any], scheduler_output: Any, /) -> Any:
        metadata = super().build_connector_meta(original, scheduler_output)
        if self._stopped_pushes:  # apart from the others, as a worker without the guard would push them
            setattr(metadata, STOPPED_ATTRIBUTE, self._stopped_pushes)
            self._stopped_pushes = {}
        return metadata

    def _cancel(self, request_id: str, prefill: _Prefill) -> None:
        if prefill.send is not None:
            self._stopped_pushes[request_id] = prefill.send
        # Once the output has left, decode could pull blocks that another request has been given.
        elif prefill.guarded.released_tokens < prefill.num_output_tokens:
            self._connector._reqs_need_send[request_id] = time.perf_counter()  # the end of its lease


class MooncakeHandoff(Handoff):
    @property
    def _sends(self) -> dict[str, Any]:
        sends: dict[str, Any] = self._connector._reqs_need_send
        return sends

    def _cancel(self, request_id: str, prefill: _Prefill) -> None:
        """Mooncake fails a transfer for which prefill has fewer blocks than decode."""
        if prefill.send is not None:
            request, block_ids = prefill.send
            self._sends[request_id] = request, no_blocks(block_ids)


def is_transfer(connector: Any) -> bool:
    """Whether it moves KV from prefill to decode. It keeps nothing, so a retry gets a new transfer."""
    return is_nixl(connector) or is_mooncake_transfer(connector) or type(connector).__name__ == "MoRIIOConnector"


def hold_sends(connector: Any, requests: dict[str, Any]) -> Handoff | None:
    """None for a connector whose sends cannot be held. `unheld` says why."""
    handoff: Handoff
    if is_nixl(connector):
        handoff = NixlHandoff(connector.connector_scheduler, requests)
    elif is_mooncake_transfer(connector):
        handoff = MooncakeHandoff(connector.connector_scheduler, requests)
    else:
        return None
    wrap(connector, "build_connector_meta", handoff.build_connector_meta)
    wrap(connector.connector_scheduler, "request_finished", handoff.request_finished)
    return handoff
