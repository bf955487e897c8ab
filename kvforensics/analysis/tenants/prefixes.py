"""Which requests share a prefix with a request whose KV was read."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.context_ids import context_ids, indices_in
from kvforensics.analysis.results import Request
from kvforensics.analysis.tenants.senders import Senders
from kvforensics.check.results import FOREIGN
from kvforensics.events.model import FIRST_DIGEST, UNKNOWN
from kvforensics.events.runs import NO_RUNS, Array, expand, grown, stretch_starts, to_runs, union


def _rows_by_request(requests: Array, mask: Array) -> Iterator[tuple[int, Array]]:
    """Group the masked rows by request. One batch from a checkpoint can have thousands of requests."""
    [rows] = mask.nonzero()
    if len(rows):
        rows = rows[np.argsort(requests[rows], kind="stable")]
        for group in np.split(rows, stretch_starts(requests[rows])[1:]):
            yield requests.item(group[0]), group


def context_ids_of(analysis: Analysis, min_lengths: dict[int, int]) -> dict[int, Array]:
    """These requests' context ids by position, with UNKNOWN where the capture has none.

    If a request's tokens were replaced, this gives the version whose KV another request read.
    """
    index = analysis.index
    deepest_read = {
        index.canonical_of(stream, finding.writer): finding.deepest
        for stream in analysis.streams
        for finding in stream.results.findings.values()
        if finding.kind == FOREIGN and finding.deepest
    }
    ids = {request: np.full(length, UNKNOWN, np.uint64) for request, length in min_lengths.items()}
    # One stream may only name a request while another has its ids, so all its records are searched.
    request_of = {record: request for request in ids for record in index.records(request)}
    request_of |= {request: request for request in ids}
    wanted = np.zeros(sum(len(stream.results.requests) for stream in analysis.streams) + 1, np.bool_)
    wanted[list(request_of)] = True
    for records, positions, values in context_ids(analysis.streams, request_of):
        for record, rows in _rows_by_request(records, wanted[records] & (values >= FIRST_DIGEST)):
            request = request_of[record]
            ids[request] = grown(ids[request], int(positions[rows].max()) + 1, UNKNOWN)
            known = ids[request]
            position, context = deepest_read.get(index.canonical(request), (0, None))
            if position < len(known) and known.item(position) == context:
                rows = rows[(positions[rows] > position) | (known[positions[rows]] == UNKNOWN)]
            known[positions[rows]] = values[rows]
    return ids


class SharedPrefixes:
    def __init__(self, analysis: Analysis, lengths: dict[int, int], among: Collection[int] | None) -> None:
        """`lengths` is the prefix length to match for each writer. Requests outside `among` may be missed."""
        self._ids = {writer: ids[: lengths[writer]] for writer, ids in context_ids_of(analysis, lengths).items()}
        # An id is labelled by where it first occurs, so the labels that a request matches form a few runs.
        self._sorted_ids, self._labels = np.unique(np.concatenate(list(self._ids.values())), return_index=True)
        matches: dict[int, list[Array]] = defaultdict(list)
        for requests, _, ids in context_ids(analysis.streams, among):
            labels = self._labels_of(ids)
            for request, rows in _rows_by_request(requests, labels >= 0):
                matches[analysis.index.canonical(request)].append(to_runs(labels[rows]))
        # The ends of those runs cut the labels into stretches, each of which a request has whole or not at all.
        runs_of = {request: union(*runs) for request, runs in matches.items()}
        self._bounds = np.unique(np.concatenate([NO_RUNS, *runs_of.values()]))
        self._requests_of: dict[int, list[Request]] = defaultdict(list)  # by stretch
        for request, runs in runs_of.items():
            for stretch in expand(self._bounds.searchsorted(runs, "right")).tolist():
                self._requests_of[stretch].append(analysis.index.requests[request])
        self._senders: dict[int, list[Senders]] = {}

    def _labels_of(self, ids: Array) -> Array:
        indices = indices_in(self._sorted_ids, ids)
        return np.where((indices >= 0) & (ids >= FIRST_DIGEST), self._labels[indices], -1)

    def stretches(self, writer: int, positions: Array) -> Iterator[tuple[slice, list[Senders]]]:
        """Cut these positions of the writer's into parts that the same requests had. Those come by tenant."""
        stretches = self._bounds.searchsorted(self._labels_of(self._ids[writer][positions]), "right")
        for start, stop in itertools.pairwise([*stretch_starts(stretches).tolist(), len(positions)]):
            yield slice(start, stop), self._senders_of(stretches.item(start))

    def _senders_of(self, stretch: int) -> list[Senders]:
        if stretch not in self._senders:
            by_tenant = defaultdict(list)
            for request in self._requests_of[stretch]:
                by_tenant[request.tenant].append(request)
            self._senders[stretch] = [Senders(tenant, requests) for tenant, requests in by_tenant.items()]
        return self._senders[stretch]
