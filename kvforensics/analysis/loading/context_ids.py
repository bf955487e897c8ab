"""Reading the context ids of requests. Two requests have the same id at a position if their text is equal up to it."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from kvforensics.analysis.loading.carried_kv import CarriedKvReader
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.events.model import Event, Kind, decode_columns
from kvforensics.events.runs import Array, expand

_LIVE_KINDS = (Kind.TOKENS, Kind.DECODE)
_CHECKPOINT_KINDS = (Kind.COLUMN, Kind.CARRIED, Kind.EXPOSED, Kind.REGAINED, Kind.SAVED)
_OF_ONE_REQUEST = (Kind.TOKENS, Kind.REGAINED, Kind.SAVED)
_EVENTS_A_SEEK = 1000  # a pass over this many events takes about as long as seeking one request
_MAX_REQUESTS_TO_SEEK = 256  # for more, one pass over all events is quicker


def _events(stream: CheckedStream, among: Collection[int] | None) -> Iterator[Event]:
    if among is None or len(among) > min(_MAX_REQUESTS_TO_SEEK, 4 + stream.stored.length // _EVENTS_A_SEEK):
        yield from stream.events()
        return
    for number in sorted(among):
        local = number - stream.offset
        request = stream.results.requests.get(local)
        if request and request.carried:
            whole = (1, stream.stored.length)
            yield from stream.near(local, _LIVE_KINDS + _CHECKPOINT_KINDS, whole, with_digests=True)
        elif request:
            yield from stream.near(local, _LIVE_KINDS, with_digests=True)


def context_ids(
    streams: Sequence[CheckedStream], among: Collection[int] | None = None
) -> Iterator[tuple[Array, Array, Array]]:
    """Batches of (request numbers, positions, ids). With `among`, other requests may be skipped."""
    for stream in streams:
        carried_kv = CarriedKvReader()
        for event in _events(stream, among):
            if carried := carried_kv.feed(event):
                yield carried.writer + stream.offset, carried.position, carried.context
            elif (
                event.kind in (Kind.TOKENS, Kind.REGAINED, Kind.SAVED)
                and event.request
                and (size := len(event.digests))
            ):
                yield np.full(size, event.request + stream.offset), event.at + np.arange(size), event.digests
            elif event.kind == Kind.DECODE:
                requests, positions = decode_columns(event)[:2]
                yield requests + stream.offset, positions, event.digests
            elif event.kind == Kind.EXPOSED:  # saved with a finding whose segment was deleted
                positions = expand(event.runs)
                for request, size in event.numbers.reshape(2, -1).T.tolist():
                    yield np.full(size, request + stream.offset), positions[:size], event.digests[:size]


def indices_in(sorted_ids: Array, ids: Array) -> Array:
    """Each id's index in `sorted_ids`, or -1."""
    if not len(sorted_ids):
        return np.full(len(ids), -1)
    indices = sorted_ids.searchsorted(ids).clip(max=len(sorted_ids) - 1)
    return np.where(sorted_ids[indices] == ids, indices, -1)


def private_contexts(sorted_ids: Array, streams: Sequence[CheckedStream]) -> Array:
    """The ids that not every tenant sent. Text that all of them sent discloses nothing, whoever read it."""
    tenants = [None, *(stream.tenant(local) for stream in streams for local in stream.results.requests)]
    tenant_numbers = {tenant: number for number, tenant in enumerate(dict.fromkeys(tenants))}  # None is 0
    tenant_count = len(tenant_numbers) - 1
    if tenant_count < 2:
        return sorted_ids
    tenant_of_request = np.array([tenant_numbers[tenant] for tenant in tenants])
    pairs: set[int] = set()  # (tenant, index of an id that it sent), packed into one integer
    for requests, _, ids in context_ids(streams):
        indices = indices_in(sorted_ids, ids)
        senders = tenant_of_request[requests]
        pairs.update((senders * len(sorted_ids) + indices)[(indices >= 0) & (senders > 0)].tolist())
    sender_counts = np.bincount(np.fromiter(pairs, np.int64) % len(sorted_ids), minlength=len(sorted_ids))
    private: Array = sorted_ids[sender_counts < tenant_count]
    return private
