"""Which sequence an engine's request is.

Clients choose and reuse ids, so a sequence is known by its state object. The allocators know only the id.
"""

import operator
from typing import Any

from kvforensics.probe.probe import Probe

_STATE = operator.attrgetter("state")


class Requests:
    def __init__(self, probe: Probe, context: str) -> None:
        self._probe, self._context = probe, context
        self._by_state: dict[int, int] = {}
        self._states: dict[int, Any] = {}  # held, so that no id() is used twice
        self._by_name: dict[str, int] = {}
        self._names: dict[int, str] = {}
        self._batch: tuple[list[Any], list[int]] = [], []  # the last, until a state's number changes

    def arrive(self, name: str, prompt_length: int, parent: int = 0, **labels: Any) -> int:
        number = self._probe.arrive(name, prompt_length, self._context, parent, **labels)
        if name in self._by_name:
            self._probe.hazard("request-id-in-use", number)
        self._by_name[name], self._names[number] = number, name
        return number

    def bind(self, number: int, state: Any) -> int:
        if number in self._states or self.knows(state):
            self._batch = [], []
        if number in self._states:
            del self._by_state[id(self._states[number])]
        self._by_state[id(state)], self._states[number] = number, state
        return number

    def knows(self, state: Any) -> bool:
        return id(state) in self._by_state

    def of_state(self, state: Any) -> int:
        if self.knows(state):
            return self._by_state[id(state)]
        # A fork is announced before its state exists.
        number = self._by_name.get(state.request_id)
        if number is None or number in self._states:
            # If its arrival was lost, so were its first claims.
            late = bool(self._probe.source.losses) or None
            number = self.arrive(state.request_id, len(state.initial_tokens), after_gap=late)
        return self.bind(number, state)

    def of_batch(self, scheduled: list[Any]) -> list[int]:
        states, numbers = self._batch
        if len(states) != len(scheduled) or not all(map(operator.is_, map(_STATE, scheduled), states)):
            states = list(map(_STATE, scheduled))
            numbers = [self._by_state.get(id(state)) or self.of_state(state) for state in states]
            self._batch = states, numbers
        return numbers

    def of_name(self, name: str, scheduler: Any) -> int:
        """0 for the engine's own warm-up requests, which never arrive."""
        state = scheduler.active_requests.get(name) or scheduler.waiting_requests.get(name)
        return self._by_state.get(id(state)) or self._by_name.get(name, 0)

    def state(self, number: int) -> Any:
        return self._states.get(number)

    def end(self, number: int, status: str) -> None:
        if number not in self._names:
            return
        name, self._batch = self._names.pop(number), ([], [])
        if self._by_name.get(name) == number:
            del self._by_name[name]
        if number in self._states:
            del self._by_state[id(self._states.pop(number))]
        self._probe.end(number, status)

    def end_all(self) -> None:
        for number in list(self._names):
            self.end(number, "aborted")
