"""Which requests share a prefix with a request whose KV was read."""

from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.context_ids import context_ids, indices_in
from kvforensics.check.results import FOREIGN
from kvforensics.events.model import FIRST_DIGEST, UNKNOWN
from kvforensics.events.runs import Array, covers, grown, stretch_starts, to_runs, union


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
        requests_by_runs: dict[bytes, list[int]] = defaultdict(list)
        for request, runs in matches.items():
            requests_by_runs[union(*runs).tobytes()].append(request)
        self._groups = [(np.frombuffer(runs, np.int64).reshape(-1, 2), own) for runs, own in requests_by_runs.items()]
        # Each writer's ids take one stretch of labels. A finding need only look at the groups in its stretches.
        self._stretch_stops = np.cumsum([len(ids) for ids in self._ids.values()])
        self._groups_by_stretch: dict[int, set[int]] = defaultdict(set)
        for group, (label_runs, _) in enumerate(self._groups):
            for first, last in self._stretches_of(label_runs - [0, 1]).tolist():
                for stretch in range(first, last + 1):
                    self._groups_by_stretch[stretch].add(group)

    def _stretches_of(self, labels: Array) -> Array:
        return self._stretch_stops.searchsorted(labels, side="right")

    def _labels_of(self, ids: Array) -> Array:
        indices = indices_in(self._sorted_ids, ids)
        return np.where((indices >= 0) & (ids >= FIRST_DIGEST), self._labels[indices], -1)

    def sharers(self, writer: int, positions: Array) -> dict[int, Array]:
        """For each request that had the writer's text at any of these positions, a mask over them."""
        labels = self._labels_of(self._ids[writer][positions])
        masks: dict[int, Array] = {}
        stretches = np.unique(self._stretches_of(labels[labels >= 0])).tolist()
        for group in sorted({group for stretch in stretches for group in self._groups_by_stretch[stretch]}):
            runs, requests = self._groups[group]
            mask = covers(runs, labels)
            if mask.any():
                masks |= dict.fromkeys(requests, mask)
        masks[writer] = np.ones(len(positions), np.bool_)
        return masks
