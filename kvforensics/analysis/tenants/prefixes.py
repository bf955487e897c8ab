"""Who else had the text that was exposed. Equal context ids mean equal text from the first token on."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from kvforensics.analysis.loading.carried_kv import CarriedKvReader
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.ranks import Ranks
from kvforensics.check.results import FOREIGN
from kvforensics.events.model import FIRST_DIGEST, UNKNOWN, Event, Kind, decode_columns
from kvforensics.events.runs import Array, covers, expand, grown, stretch_starts, to_runs, union

_WITH_IDS = (Kind.TOKENS, Kind.DECODE, Kind.COLUMN, Kind.CARRIED, Kind.EXPOSED)
_SKIMMED_AT_MOST = 256  # requests; for more, one pass over everything is quicker


def _events(part: CheckedStream, among: Collection[int] | None) -> Iterator[Event]:
    """All that give ids, or at least those of some requests."""
    if among is None or len(among) > _SKIMMED_AT_MOST:
        yield from part.events()
        return
    for request in (each - part.offset for each in sorted(among) if each - part.offset in part.results.requests):
        first, last = part.span(request)
        carried = part.results.requests[request].carried
        kinds, span = (_WITH_IDS, (1, part.stored.length)) if carried else (_WITH_IDS[:2], (first, last))
        yield from part.near(request, kinds, span, with_digests=True)


def context_ids(
    parts: Sequence[CheckedStream], among: Collection[int] | None = None
) -> Iterator[tuple[Array, Array, Array]]:
    """Columns of request, position and id. Requests that a checkpoint left behind are in `earlier_senders`."""
    for part in parts:
        earlier = CarriedKvReader()
        for event in _events(part, among):
            if left := earlier.feed(event):
                yield left.writer + part.offset, left.position, left.context
            elif event.kind == Kind.TOKENS and (size := len(event.digests)):
                yield np.full(size, event.request + part.offset), event.at + np.arange(size), event.digests
            elif event.kind == Kind.DECODE:
                requests, positions = decode_columns(event)[:2]
                yield requests + part.offset, positions, event.digests
            elif event.kind == Kind.EXPOSED:  # of a finding that has outlived its segment
                positions = expand(event.runs)
                for request, size in event.numbers.reshape(2, -1).T.tolist():
                    yield np.full(size, request + part.offset), positions[:size], event.digests[:size]


def _by_request(requests: Array, chosen: Array) -> Iterator[tuple[int, Array]]:
    """Each request among the chosen rows, and its rows. A checkpoint's column has thousands."""
    [rows] = chosen.nonzero()
    if len(rows):
        rows = rows[np.argsort(requests[rows], kind="stable")]
        for its in np.split(rows, stretch_starts(requests[rows])[1:]):
            yield requests.item(its[0]), its


def ids_of(parts: Sequence[CheckedStream], ranks: Ranks, lengths: dict[int, int]) -> dict[int, Array]:
    """By request, at least so many of its context ids, with UNKNOWN where the capture does not have one.

    Where a request's tokens were replaced, these are the ones whose KV another request read.
    """
    read_last = {
        ranks.canonical(finding.writer + part.offset): finding.deepest
        for part in parts
        for finding in part.results.findings.values()
        if finding.kind == FOREIGN and finding.deepest
    }
    ids = {request: np.full(length, UNKNOWN, np.uint64) for request, length in lengths.items()}
    wanted = np.zeros(sum(len(part.results.requests) for part in parts) + 1, np.bool_)
    # One part may only name a request, and another have its ids.
    by_lead = {ranks.canonical(request): request for request in ids}
    asked = {record: by_lead[ranks.canonical(record)] for record in ranks.records_of_all(by_lead)} | {
        each: each for each in ids
    }
    wanted[list(asked)] = True
    for requests, positions, values in context_ids(parts, asked):
        for record, its in _by_request(requests, wanted[requests] & (values >= FIRST_DIGEST)):
            request = asked[record]
            ids[request] = grown(ids[request], int(positions[its].max()) + 1, UNKNOWN)
            position, context = read_last.get(ranks.canonical(request), (0, None))
            if position < len(ids[request]) and ids[request].item(position) == context:
                its = its[(positions[its] > position) | (ids[request][positions[its]] == UNKNOWN)]
            ids[request][positions[its]] = values[its]
    return ids


def places_in(wanted: Array, values: Array) -> Array:
    """Each value's index in the sorted `wanted`, or -1."""
    if not len(wanted):
        return np.full(len(values), -1)
    places = wanted.searchsorted(values).clip(max=len(wanted) - 1)
    return np.where(wanted[places] == values, places, -1)


def not_sent_by_all(contexts: Array, parts: Sequence[CheckedStream]) -> Array:
    """Text that every tenant sent discloses nothing, whoever read it. `contexts` are sorted."""
    tenants = [None, *(part.tenant(number) for part in parts for number in part.results.requests)]
    numbers = {tenant: number for number, tenant in enumerate(dict.fromkeys(tenants))}  # None has 0
    if len(numbers) <= 2:
        return contexts
    by_request = np.array([numbers[each] for each in tenants])
    pairs: set[int] = set()  # of a tenant and an id that it sent
    for requests, _, values in context_ids(parts):
        places = places_in(contexts, values)
        owners = by_request[requests]
        pairs.update((owners * len(contexts) + places)[(places >= 0) & (owners > 0)].tolist())
    senders = np.bincount(np.fromiter(pairs, np.int64) % len(contexts), minlength=len(contexts))
    private: Array = contexts[senders < len(numbers) - 1]
    return private


class Prefixes:
    def __init__(
        self, parts: Sequence[CheckedStream], ranks: Ranks, lengths: dict[int, int], among: Collection[int] | None
    ) -> None:
        """`lengths` says, by writer, how many of its first tokens matter. Holders outside `among` may be missed."""
        self._ids = {writer: ids[: lengths[writer]] for writer, ids in ids_of(parts, ranks, lengths).items()}
        # Each id is numbered by where it first occurs, so that a request's matches are a few runs.
        self._sorted, self._numbers = np.unique(np.concatenate(list(self._ids.values())), return_index=True)
        matches: dict[int, list[Array]] = defaultdict(list)
        for requests, _, values in context_ids(parts, among):
            numbers = self._numbered(values)
            for request, its in _by_request(requests, numbers >= 0):
                matches[ranks.canonical(request)].append(to_runs(numbers[its]))
        self._alike: dict[bytes, list[int]] = defaultdict(list)
        for request, runs in matches.items():
            self._alike[union(*runs).tobytes()].append(request)

    def _numbered(self, ids: Array) -> Array:
        places = np.searchsorted(self._sorted, ids).clip(max=len(self._sorted) - 1)
        return np.where((self._sorted[places] == ids) & (ids >= FIRST_DIGEST), self._numbers[places], -1)

    def holders(self, writer: int, positions: Array) -> dict[int, Array]:
        """By request, which of the writer's positions it had too."""
        numbers = self._numbered(self._ids[writer][positions])
        found: dict[int, Array] = {}
        for runs, requests in self._alike.items():
            if (had := covers(np.frombuffer(runs, np.int64).reshape(-1, 2), numbers)).any():
                found |= dict.fromkeys(requests, had)
        return found | {writer: np.ones(len(positions), np.bool_)}
