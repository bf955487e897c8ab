"""The one index from any id to a response: all its samples, prompts, attempts, ranks and both sides of a transfer."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.ranks import Ranks
from kvforensics.events.model import Record
from kvforensics.events.request_ids import spellings

_BETWEEN_SIDES = 5.0  # seconds


class Responses:
    """A request is one sequence on one server. Each gets a `response`: the number of its response's first request."""

    def __init__(self, parts: Sequence[CheckedStream], ranks: Ranks, requests: list[Record]) -> None:
        self.requests = {each["number"]: each for each in requests}
        self._receivers: dict[int, int] = {}  # by the sending side
        self._aliases: dict[int, list[str]] = {}
        self._transferred: set[int] = set()
        self._remote: set[int] = set()
        labels: dict[int, str] = {}
        for part in parts:
            for number, result in part.results.requests.items():
                lead = ranks.canonical(number + part.offset)
                if result.sender and (sender := ranks.canonical(result.sender + part.offset)) != lead:
                    self._receivers[sender] = lead
                if result.transferred:
                    self._transferred.add(lead)
                if result.info.get("remote"):
                    self._remote.add(lead)
                if "response" in result.info:
                    labels[lead] = result.info["response"]
                if "aliases" in result.info:
                    self._aliases[lead] = result.info["aliases"]
        self.prompts = self._by_prompt()
        self.all = self._by_response(labels)
        self._share_tenants(parts, ranks)

    def _by_prompt(self) -> list[list[Record]]:
        """Each prompt's samples in the order of their arrival, and then their sending sides."""
        grouped: dict[int, list[Record]] = {}
        latest: dict[tuple[str, str | None, int], tuple[int, float]] = {}
        senders = defaultdict(list)
        for each in sorted(self.requests.values(), key=lambda each: each["arrived"] or 0):
            if each["number"] in self._receivers:
                senders[self._receivers[each["number"]]].append(each)
                continue
            # Samples of one prompt share an id and run together. An id that is used again later is another request.
            key = each["request"], each["tenant"], each["prompt_length"]
            first, until = latest.get(key, (0, 0.0))
            # One side of a transfer may have turned it down before the other has heard of it.
            if any(one["status"] == "rejected" and one["pools"] != each["pools"] for one in grouped.get(first, ())):
                deadline = until + _BETWEEN_SIDES
            else:
                deadline = until
            if not each["arrived"] or each["arrived"] > deadline:
                first, until = each["number"], 0.0
            latest[key] = first, max(until, each["ended"] or each["arrived"] or 0)
            grouped.setdefault(first, []).append(each)
        for group in grouped.values():
            # Senders of senders are reached too, as the list grows.
            for each in group:
                group += senders.pop(each["number"], [])
        # Only a damaged capture has requests that send to each other.
        return [*grouped.values(), *senders.values()]

    def _by_response(self, labels: dict[int, str]) -> dict[int, list[Record]]:
        """Prompts that one HTTP request brought are joined by the label that its front end gave them all."""
        joined: dict[Hashable, list[Record]] = defaultdict(list)
        for group in self.prompts:
            label = next((labels[each["number"]] for each in group if each["number"] in labels), None)
            joined[label or group[0]["number"]] += group
        for members in joined.values():
            for each in members:
                each["response"] = members[0]["number"]
        return {members[0]["number"]: members for members in joined.values()}

    def _share_tenants(self, parts: Sequence[CheckedStream], ranks: Ranks) -> None:
        """A tenant's header may reach only one side of a transfer."""
        shared: dict[int, str] = {}
        for members in self.all.values():
            if len(members) > 1 and len(known := {each["tenant"] for each in members} - {None}) == 1:
                [tenant] = known
                shared |= {each["number"]: tenant for each in members if each["tenant"] is None}
        for number, tenant in shared.items():
            self.requests[number]["tenant"] = tenant
        for part in parts if shared else ():
            for number, result in part.results.requests.items():
                if (lead := ranks.canonical(number + part.offset)) in shared:
                    result.info["tenant"] = shared[lead]

    def members(self, number: int) -> list[Record]:
        return self.all[self.requests[number]["response"]]

    def ids(self, request: Record) -> list[str]:
        """Under which the engine or a client knew it."""
        return [request["request"], request["sequence"], *self._aliases.get(request["number"], ())]

    @cached_property
    def _by_id(self) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        """As they were recorded, and as a gateway may have them."""
        exact = defaultdict(list)
        respelled = defaultdict(list)
        for number, request in self.requests.items():
            ids = set(self.ids(request))
            for each in ids:
                exact[each].append(number)
            for each in set(spellings(*ids)) - ids:
                respelled[each].append(number)
        return dict(exact), dict(respelled)

    def named(self, name: str) -> list[Record]:
        """All requests of each response that has this id."""
        exact, respelled = self._by_id
        responses = {self.requests[number]["response"] for number in exact.get(name) or respelled.get(name, [])}
        return sorted((each for one in responses for each in self.all[one]), key=lambda each: each["number"])

    def is_sender(self, number: int) -> bool:
        return number in self._receivers

    def lacks_a_side(self, request: Record) -> bool:
        """Whether its KV came from, or went to, somewhere that the capture does not have."""
        if request["number"] not in self._transferred and request["number"] not in self._remote:
            return False
        sides = {tuple(each["pools"]) for each in self.members(request["number"]) if each["number"] not in self._remote}
        return len(sides) < 2
