"""The requests of a guarded engine, and how much of each one's output has left it."""

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kvforensics.events.guard import Doubt, short_id
from kvforensics.events.retention import MAX_REQUESTS

_MAX_RIVALS = 16  # a runtime may use one id for ever, and never say that a request is done


class _Attempts(list["weakref.ref[GuardedRequest]"]):
    """The requests that have one id, in order of arrival."""


@dataclass(eq=False)
class GuardedRequest:
    request_id: str  # as given to `Probe.add_request`
    arrived_after: int  # a fence
    address: Any  # whatever small thing the adapter needs to send this request's client an error
    attempts: _Attempts  # keeps the registry's entry alive
    released_tokens: int = 0
    released_fence: int = 0
    is_done: bool = False  # its last output has left
    stop_reason: str = ""
    doubt: Doubt | None = None


class RequestRegistry:
    """Knows the latest requests, and those that the adapter still refers to."""

    def __init__(self) -> None:
        self._by_id: weakref.WeakValueDictionary[str, _Attempts] = weakref.WeakValueDictionary()
        self._latest: deque[GuardedRequest] = deque(maxlen=MAX_REQUESTS)

    def add(self, request_id: str, arrived_after: int, address: Any) -> GuardedRequest:
        attempts = self._by_id.setdefault(short_id(request_id), _Attempts())
        request = GuardedRequest(request_id, arrived_after, address, attempts)
        while attempts and attempts[0]() is None:
            del attempts[0]
        attempts.append(weakref.ref(request))
        self._latest.append(request)
        return request

    def _latest_first(self, request_id: str) -> Iterator[GuardedRequest]:
        return filter(None, (attempt() for attempt in reversed(self._by_id.get(short_id(request_id), ()))))

    def find(self, request_id: str, fence: int) -> GuardedRequest | None:
        """The last with this id to arrive before the fence. A retry must not be stopped for its first attempt."""
        request = None
        for request in self._latest_first(request_id):
            if request.arrived_after < fence:
                break
        return request

    def rivals(self, request: GuardedRequest) -> list[GuardedRequest]:
        """Earlier requests with its id that may have run beside it. An order cannot tell them from it."""
        earlier = (other for other in self._latest_first(request.request_id) if other is not request)
        earlier = (other for other in earlier if other.arrived_after <= request.arrived_after)
        return [
            other
            for other in itertools.islice(earlier, _MAX_RIVALS)
            if other.released_fence > request.arrived_after
            or not (other.is_done or other.stop_reason or request.is_done)
        ]
