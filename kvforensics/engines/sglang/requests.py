"""Which sequence an engine's request is, and when it has ended."""

import functools
import weakref
from collections import deque
from collections.abc import Container
from typing import Any

import numpy as np

from kvforensics.engines.sglang import contents
from kvforensics.engines.sglang.weights import Weights
from kvforensics.probe.probe import Probe


class Roster:
    """A batch's requests. It mostly runs many steps, and a pass over them costs more than all else in one."""

    def __init__(self, requests: list[Any], numbers: list[int], live: Container[int]) -> None:
        self.requests, self.numbers, self.array = list(requests), numbers, np.array(numbers, np.int64)
        self.ended = [number for number in numbers if number not in live]

    @functools.cached_property
    def table_rows(self) -> list[int]:
        return [request.kv.req_pool_idx or 0 for request in self.requests]


class Requests:
    """A request keeps its number after its end: with overlap scheduling, one more step may run for it."""

    def __init__(self, probe: Probe, weights: Weights) -> None:
        self._probe, self._weights = probe, weights
        self._numbers: dict[int, int] = {}  # by id(), until the request is collected
        self._collected: deque[int] = deque()
        self._roster: Roster | None = None
        self.live: dict[int, str] = {}  # the status that each gets if it is never heard of again
        self.late: weakref.WeakSet[Any] = weakref.WeakSet()  # those that came before this session, or during a gap

    def knows(self, request: Any) -> bool:
        return id(request) in self._numbers

    def number(self, request: Any) -> int:
        return self._numbers.get(id(request)) or self._arrive(request, late=self._may_have_missed())

    def _may_have_missed(self) -> bool:
        return self._probe.source.warm or bool(self._probe.source.losses)

    def roster(self, requests: list[Any]) -> Roster:
        if self._roster is None or self._roster.requests != requests:
            self._roster = Roster(requests, [self.number(request) for request in requests], self.live)
        return self._roster

    def drop_roster(self) -> None:
        """When a request gets or gives up a row of the table. The roster would also keep it from being collected."""
        self._roster = None

    def arriving(self, request: Any) -> int:
        """Where new requests come in. Retracted ones pass there too."""
        if self.knows(request) or request.output_ids or request.kv.holds_kv:
            return self.number(request)
        return self._arrive(request, late=False)

    def _arrive(self, request: Any, late: bool) -> int:
        adapter = request.lora_id or ""
        salt = f"{getattr(request, 'cache_salt', None) or ''}|{(request.extra_key or '').removesuffix(adapter)}"
        context = self._weights.context(request)
        embeddings = contents.of(request)
        opaque = context is None or embeddings is None
        labels: dict[str, Any] = {"salt": None if salt == "|" else salt, "opaque": opaque or None}
        labels["after_gap"] = late or None
        labels["contents"] = embeddings or None
        number = self._probe.arrive(str(request.rid), len(request.origin_input_ids), context, **labels)
        self._numbers[id(request)], self.live[number] = number, "aborted"
        weakref.finalize(request, _note_collected, self._numbers, self._collected, id(request))
        if late:
            self.late.add(request)
            if request.finished_reason is not None:
                self.end(number, has_finished(request))
        return number

    def end(self, number: int, finished: bool = False) -> None:
        if status := self.live.pop(number, None):
            self.drop_roster()
            self._probe.end(number, "finished" if finished and status != "rejected" else status)

    def end_dropped(self) -> None:
        """The engine drops a waiting request in many places, and tells nobody."""
        while self._collected:
            self.end(self._collected.popleft())


def _note_collected(numbers: dict[int, int], collected: deque[int], key: int) -> None:
    """May run on any thread, in the middle of anything. It keeps no ended session alive."""
    collected.append(numbers.pop(key))


def has_finished(request: Any) -> bool:
    return type(request.finished_reason).__name__ != "FINISH_ABORT"


def tokens_of(request: Any) -> list[int]:
    return [*request.origin_input_ids, *request.output_ids]
