"""Gives each request a number, and records its arrival and its end.

Clients choose and reuse ids, so a request is identified by its `RequestState`. The allocators know only the id.
"""

from typing import Any

from kvforensics.probe.probe import Probe


class RequestTracker:
    def __init__(self, probe: Probe, context: str) -> None:
        self._probe = probe
        self._context = context
        self._by_state: dict[int, int] = {}  # numbers, by id() of the state
        self._by_request_id: dict[str, int] = {}
        self.states: dict[int, Any] = {}  # by number; keeps them alive, so that no id() is reused
        self._request_ids: dict[int, str] = {}  # by number
        self._last_batch: tuple[list[Any], list[int]] = [], []  # its states and numbers; cleared when a number changes

    def add(self, request_id: str, prompt_length: int, parent: int = 0, **labels: Any) -> int:
        number = self._probe.add_request(str(request_id), prompt_length, self._context, parent, **labels)
        if request_id in self._by_request_id:
            self._probe.hazard("request-id-in-use", number)
        self._by_request_id[request_id] = number
        self._request_ids[number] = request_id
        return number

    def add_state(self, state: Any, parent: int = 0, **labels: Any) -> int:
        return self.bind(self.add(state.request_id, len(state.initial_tokens), parent, **labels), state)

    def bind(self, number: int, state: Any) -> int:
        if number in self.states or self.knows(state):
            self._last_batch = [], []
        if number in self.states:
            del self._by_state[id(self.states[number])]
        self._by_state[id(state)] = number
        self.states[number] = state
        return number

    def knows(self, state: Any) -> bool:
        return id(state) in self._by_state

    def number_of_state(self, state: Any) -> int:
        if self.knows(state):
            return self._by_state[id(state)]
        # A fork is added before its state exists.
        number = self._by_request_id.get(state.request_id)
        if number is not None and number not in self.states:
            return self.bind(number, state)
        # If its arrival was lost, so were its first allocations.
        return self.add_state(state, after_gap=bool(self._probe.source.losses) or None)

    def numbers_of_batch(self, states: list[Any]) -> list[int]:
        """The same list as before, for as long as the batch is the same."""
        last_states, numbers = self._last_batch
        if states != last_states:  # lists compare by identity first, and no two states have the same creation time
            numbers = [self._by_state.get(id(state)) or self.number_of_state(state) for state in states]
            self._last_batch = states, numbers
        return numbers

    def number_of_id(self, request_id: str, scheduler: Any) -> int:
        """0 for the engine's own warm-up requests, which are never added."""
        state = scheduler.active_requests.get(request_id) or scheduler.waiting_requests.get(request_id)
        return self._by_state.get(id(state)) or self._by_request_id.get(request_id, 0)

    def end(self, number: int, status: str) -> None:
        if number not in self._request_ids:
            return
        request_id = self._request_ids.pop(number)
        self._last_batch = [], []
        if self._by_request_id.get(request_id) == number:
            del self._by_request_id[request_id]
        if number in self.states:
            del self._by_state[id(self.states.pop(number))]
        self._probe.end_request(number, status)

    def abort_all(self) -> None:
        for number in list(self._request_ids):
            self.end(number, "aborted")
