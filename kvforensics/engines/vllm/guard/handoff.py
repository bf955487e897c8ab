"""A prefill's KV leaves over NIXL only once its last output has.

A pull needs the block ids in that output. A push does not, so it is kept back here.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvforensics.probe.guard.requests import GuardedRequest


@dataclass
class _Prefill:
    guarded: GuardedRequest
    num_output_tokens: int
    push: Any = None  # its entry for the workers
    checksums: bytes | None = None  # vLLM's own, which go with a push from 0.36.0 on


class NixlHandoff:
    def __init__(self, connector_scheduler: Any, requests: dict[str, Any]) -> None:
        """`requests` is the scheduler's. A finished request stays in it for as long as it keeps its blocks."""
        self._connector = connector_scheduler
        self._requests = requests
        self._prefills: dict[str, _Prefill] = {}  # finished ones whose last output is held, by request id

    def free_request(self, request: Any, guarded: GuardedRequest) -> None:
        """For one that ran to its end. NIXL leases no blocks for any other."""
        if request.kv_transfer_params:
            self._prefills[request.request_id] = _Prefill(guarded, request.num_output_tokens)

    def build_connector_meta(self, original: Callable[[Any], Any], scheduler_output: Any, /) -> Any:
        """In place of the connector's. The engine keeps stepping while a finished request has blocks."""
        for request_id, prefill in list(self._prefills.items()):
            self._keep_push(request_id, prefill, scheduler_output)
            guarded = prefill.guarded
            is_done = guarded.is_done  # before `stop_reason`, which the guard's thread sets first
            request = self._requests.get(request_id)
            if request is None or not request.is_finished():  # it kept no blocks, or its lease has run out
                pass
            elif guarded.stop_reason:
                self._end_lease(request_id, prefill)
            elif is_done:
                self._release_push(request_id, prefill, scheduler_output)
            else:
                continue
            del self._prefills[request_id]
        return original(scheduler_output)

    def _keep_push(self, request_id: str, prefill: _Prefill, scheduler_output: Any) -> None:
        if request_id in getattr(self._connector, "_newly_finished_push_blocks", ()):
            prefill.push = self._connector._newly_finished_push_blocks.pop(request_id)
            prefill.checksums = (getattr(scheduler_output, "kv_checksums_to_send", None) or {}).get(request_id)

    def _release_push(self, request_id: str, prefill: _Prefill, scheduler_output: Any) -> None:
        if prefill.push is None:
            return
        self._connector._newly_finished_push_blocks[request_id] = prefill.push
        if prefill.checksums is not None:
            scheduler_output.kv_checksums_to_send[request_id] = prefill.checksums

    def _end_lease(self, request_id: str, prefill: _Prefill) -> None:
        """The workers then report the blocks as sent, and the scheduler frees them."""
        may_be_pulled = prefill.push is None and prefill.guarded.released_tokens >= prefill.num_output_tokens
        if not may_be_pulled:  # else decode could read blocks that another request has been given
            self._connector._reqs_need_send[request_id] = time.perf_counter()
