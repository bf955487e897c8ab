"""Which sequence an engine's request is, and when it has ended."""

import weakref
from collections import deque
from typing import Any

from kvforensics.engines.sglang.weights import Weights
from kvforensics.probe.probe import Probe


class Requests:
    """A request keeps its number after its end: with overlap scheduling, one more step may run for it."""

    def __init__(self, probe: Probe, weights: Weights) -> None:
        self._probe, self._weights = probe, weights
        self._numbers: dict[int, int] = {}  # by id(), until the request is collected
        self._collected: deque[int] = deque()
        self.live: dict[int, str] = {}  # the status that each gets if it is never heard of again

    def knows(self, request: Any) -> bool:
        return id(request) in self._numbers

    def number(self, request: Any) -> int:
        return self._numbers.get(id(request)) or self._arrive(request)

    def _arrive(self, request: Any) -> int:
        adapter = request.lora_id or ""
        salt = f"{getattr(request, 'cache_salt', None) or ''}|{(request.extra_key or '').removesuffix(adapter)}"
        context = self._weights.context(request)
        opaque = context is None or _is_opaque(request)
        labels: dict[str, Any] = {"salt": None if salt == "|" else salt, "opaque": opaque or None}
        number = self._probe.arrive(str(request.rid), len(request.origin_input_ids), context, **labels)
        self._numbers[id(request)], self.live[number] = number, "aborted"
        weakref.finalize(request, self._note_collected, id(request))
        return number

    def _note_collected(self, key: int) -> None:
        """May run on any thread, in the middle of anything."""
        self._collected.append(self._numbers.pop(key))

    def end(self, number: int, finished: bool = False) -> None:
        if status := self.live.pop(number, None):
            self._probe.end(number, "finished" if finished and status != "rejected" else status)

    def end_dropped(self) -> None:
        """The engine drops a waiting request in many places, and tells nobody."""
        while self._collected:
            self.end(self._collected.popleft())


def tokens_of(request: Any) -> list[int]:
    return [*request.origin_input_ids, *request.output_ids]


def _is_opaque(request: Any) -> bool:
    """Whether more than its tokens decides its KV."""
    return any(
        getattr(request, name, None) is not None
        for name in ("multimodal_inputs", "input_embeds", "positional_embed_overrides")
    )
