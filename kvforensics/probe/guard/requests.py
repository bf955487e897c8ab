"""The requests of a guarded engine, and how much of each one's output has left it."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from kvforensics.events.retention import MAX_REQUESTS


@dataclass(eq=False)
class GuardedRequest:
    request_id: str  # as given to `Probe.add_request`
    arrived_after: int  # a fence
    address: Any  # whatever small thing the adapter needs to send this request's client an error
    earlier: "weakref.ref[GuardedRequest] | None"  # the last request that had the same id
    released_tokens: int = 0
    released_fence: int = 0
    is_done: bool = False  # its last output has left
    stop_reason: str = ""


class RequestRegistry:
    """Knows the latest requests, and those that the adapter still refers to."""

    def __init__(self) -> None:
        self._by_id: weakref.WeakValueDictionary[str, GuardedRequest] = weakref.WeakValueDictionary()
        self._latest: deque[GuardedRequest] = deque(maxlen=MAX_REQUESTS)

    def add(self, request_id: str, arrived_after: int, address: Any) -> GuardedRequest:
        earlier = self._by_id.get(request_id)
        request = GuardedRequest(request_id, arrived_after, address, weakref.ref(earlier) if earlier else None)
        self._by_id[request_id] = request
        self._latest.append(request)
        return request

    def find(self, request_id: str, fence: int) -> GuardedRequest | None:
        """The last with this id to arrive before the fence. A retry must not be stopped for its first attempt."""
        request = self._by_id.get(request_id)
        while request and request.arrived_after >= fence and request.earlier and (earlier := request.earlier()):
            request = earlier
        return request
