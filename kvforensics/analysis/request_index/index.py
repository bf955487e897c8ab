"""The one index from any id or number to a request, its records and its response.

- A *record* is what one rank has of a request in one stream. Its number is its stream's offset plus its own.
- A *request* is one sequence on one server. Its *canonical* number is that of its first record.
- A *response* is all that one client call caused: its prompts, their samples, and both sides of their transfers.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

from kvforensics.analysis.loading.attribution import Attribution
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.ranks import PoolShare, RankMatcher, locate
from kvforensics.analysis.request_index.records import merge_over_ranks, merge_over_time, requests_in
from kvforensics.analysis.request_index.responses import group_by_prompt, group_by_response, join_remote_copies
from kvforensics.analysis.results import Request
from kvforensics.check.results import RequestResult
from kvforensics.errors import BadInput
from kvforensics.events.request_ids import spellings
from kvforensics.text import similar


class RequestIndex:
    def __init__(self, streams: Sequence[CheckedStream], attribution: Attribution | None = None) -> None:
        self._streams = streams
        self._ranks = RankMatcher(streams)
        self.missing_ranks = self._ranks.missing_ranks()
        self._records: dict[int, list[int]] = defaultdict(list)
        for record, canonical in sorted(self._ranks.canonical.items()):
            self._records[canonical].append(record)
        if attribution:
            attribution.label()
        self.requests = self._merge_records()  # by canonical number

        self._receivers: dict[int, int] = {}  # by sender
        self._other_sides: dict[int, set[int]] = defaultdict(set)
        self._aliases: dict[int, list[str]] = {}
        self._transferred: set[int] = set()
        self._remote: set[int] = set()  # only named here; they ran on a node that has its own capture
        self._only_remembered: set[int] = set()  # from before a checkpoint, or from another node
        response_labels: dict[int, str] = {}
        for stream in streams:
            for local, result in stream.results.requests.items():
                number = self.canonical(local + stream.offset)
                self._add_details(stream, local, number, result)
                if "response" in result.info:
                    response_labels[number] = result.info["response"]

        for sender, receiver in self._receivers.items():
            self.requests[sender].sent_to = receiver
        self.prompts = join_remote_copies(group_by_prompt(self.requests.values(), self._receivers), self._remote)
        self.responses = group_by_response(self.prompts, response_labels)
        for response, members in self.responses.items():
            for request in members:
                request.response = response
            if len(members) > 1:
                self._share_tenant(members)

    def _merge_records(self) -> dict[int, Request]:
        merged: dict[int, Request] = {}
        groups: dict[int, dict[int, list[Request]]] = defaultdict(lambda: defaultdict(list))  # by request and rank
        for stream in self._streams:
            for record in requests_in(stream):
                number = self.canonical(record.number)
                merged.setdefault(number, record)
                if number in self._records:
                    groups[number][self._ranks.repeats.get(record.number, record.number)].append(record)
        for number, by_rank in groups.items():
            records = [merge_over_time(records) for records in by_rank.values()]
            rank_missing = len(records) < self._ranks.rank_counts.get(number, 1)
            merged[number] = merge_over_ranks(records, rank_missing)
        return merged

    def _add_details(self, stream: CheckedStream, local: int, number: int, result: RequestResult) -> None:
        if result.sender and (sender := self.canonical_of(stream, result.sender)) != number:
            self._receivers[sender] = number
            self._other_sides[sender].add(number)
            self._other_sides[number].add(sender)
        if result.transferred:
            self._transferred.add(number)
        if result.info.get("remote"):
            self._remote.add(number)
        if result.carried and not result.reads:
            self._only_remembered.add(local + stream.offset)
        if "aliases" in result.info:
            self._aliases[number] = result.info["aliases"]

    def _share_tenant(self, members: list[Request]) -> None:
        """A tenant's header may reach only one side of a transfer."""
        tenants = {request.tenant for request in members} - {None}
        if len(tenants) != 1:
            return
        [tenant] = tenants
        for request in members:
            if request.tenant is None:
                request.tenant = tenant
                for stream, local in self.on_each_rank(request.number):
                    stream.results.requests[local].info["tenant"] = tenant

    # Records and pools

    def canonical(self, record: int) -> int:
        return self._ranks.canonical.get(record, record)

    def canonical_of(self, stream: CheckedStream, local: int) -> int:
        """For a number that the stream's checker used. 0 is nobody, and stays 0."""
        return self.canonical(local + stream.offset) if local else 0

    def records(self, number: int) -> list[int]:
        """The request's numbers in all streams and on all ranks."""
        return list(self._records.get(self.canonical(number), [number]))

    def records_of_all(self, numbers: Iterable[int]) -> list[int]:
        wanted = set(numbers)
        return sorted(wanted.union(record for number in wanted for record in self._records.get(number, ())))

    def on_each_rank(self, number: int) -> list[tuple[CheckedStream, int]]:
        """Each of the request's records, as a stream and its number there."""
        return [locate(self._streams, record) for record in self.records(number)]

    def sides(self, number: int) -> list[tuple[CheckedStream, int]]:
        """Like `on_each_rank`, with the records that sent the request its KV first."""
        records = self.on_each_rank(number)
        senders = dict.fromkeys((stream, stream.results.requests[local].sender) for stream, local in records)
        return [(stream, local) for stream, local in (*senders, *records) if local]

    def pool_key(self, name: str | None) -> Hashable:
        """Equal for one pool in all streams, and for its shares on all ranks."""
        return self._ranks.pool_keys.get(name or "", name)

    def pool_share(self, name: str) -> PoolShare:
        return self._ranks.pool_shares[name]

    # Transfers and responses

    def is_sender(self, number: int) -> bool:
        return number in self._receivers

    def other_sides(self, number: int) -> set[int]:
        """The requests at the other end of its transfers, in both directions."""
        return set(self._other_sides.get(number, ()))

    def members(self, number: int) -> list[Request]:
        """All requests of its response."""
        return self.responses[self.requests[number].response]

    def lacks_a_side(self, request: Request) -> bool:
        """Whether its KV came from, or went to, somewhere that the capture does not have."""
        if request.number not in self._transferred and request.number not in self._remote:
            return False
        recorded = (member for member in self.members(request.number) if member.number not in self._remote)
        return len({tuple(member.pools) for member in recorded}) < 2

    # Ids

    def ids(self, request: Request) -> list[str]:
        """All ids under which the engine or a client knew it."""
        return [request.request, request.sequence, *self._aliases.get(request.number, ())]

    def response_ids(self, response: int) -> list[str]:
        return [name for request in self.responses[response] for name in self.ids(request)]

    @cached_property
    def _numbers_by_id(self) -> dict[str, list[int]]:
        """An id as it was recorded wins over the same id as a gateway may have spelt another."""
        exact = defaultdict(list)
        respelled = defaultdict(list)
        for number, request in self.requests.items():
            ids = set(self.ids(request))
            for request_id in ids:
                exact[request_id].append(number)
            for request_id in set(spellings(*ids)) - ids:
                respelled[request_id].append(number)
        return {**respelled, **exact}

    def named(self, request_id: str) -> list[Request]:
        """All requests of each response that has this id."""
        responses = {self.requests[number].response for number in self._numbers_by_id.get(request_id, ())}
        members = (request for response in responses for request in self.responses[response])
        return sorted(members, key=lambda request: request.number)

    def resolve(self, request: str | int) -> int:
        """The number of the one request that a user means by an id or a number."""
        candidates = [self._prefer_receivers(numbers) for numbers in self._candidates(request) if numbers]
        for numbers in candidates:
            if len(numbers) == 1:
                return int(numbers[0])
        if candidates:
            numbers = candidates[0]
            raise BadInput(
                f"{len(numbers)} requests have the id {request!r}; give one of their numbers: {numbers[:10]}"
            )
        nearest = (
            similar(request, (each.request for each in self.requests.values())) if isinstance(request, str) else []
        )
        hint = f" (the nearest: {', '.join(map(repr, nearest))})" if nearest else ""
        raise BadInput(
            f"there is no request {request!r}{hint}; `.requests` lists their ids, and their numbers as its index"
        )

    def _candidates(self, request: str | int) -> list[list[int]]:
        """Those with this id from their client, and those with it from the engine; failing both, its response."""
        if not isinstance(request, str):
            return [[request]] if request in self.requests else []
        named = self.named(request)
        by_client_id = [member.number for member in named if member.request == request]
        by_engine_id = [member.number for member in named if member.sequence == request]
        if by_client_id or by_engine_id:
            return [by_client_id, by_engine_id]
        return [[member.number for member in named]]

    def _prefer_receivers(self, numbers: list[int]) -> list[int]:
        """A request that crossed a transfer is known by its receiving side, and by a full record if it has one."""
        preferred = [number for number in numbers if not self.is_sender(number) and number not in self._only_remembered]
        return preferred or numbers
