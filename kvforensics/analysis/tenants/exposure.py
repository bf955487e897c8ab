"""Whose text was read, and by whom."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.results import Finding, Request
from kvforensics.analysis.tenants.prefixes import SharedPrefixes
from kvforensics.check.results import FOREIGN
from kvforensics.events.runs import Array, expand


@dataclass(frozen=True)
class Exposure:
    """One foreign read, and one tenant that had sent some of the text that was read."""

    finding: str
    tenant: str | None
    requests: list[str]
    request_numbers: list[int]  # those with text disclosed; empty if the reader's tenant had sent it all too
    tokens_by_request: dict[str, int]
    wrote: bool  # one of its requests computed the KV
    private_tokens: int  # no other tenant had sent them
    shared_tokens: int  # other tenants had sent them too, but not the reader's
    common_tokens: int  # the reader's tenant had sent them too
    reader: str
    reader_tenant: str | None
    first_read: float | None
    last_read: float | None


_cache: WeakKeyDictionary[Analysis, list[Exposure]] = WeakKeyDictionary()


def exposures(analysis: Analysis) -> list[Exposure]:
    """This reads the whole capture again, so the result is cached."""
    if analysis not in _cache:
        _cache[analysis] = _find_exposures(analysis, among=None)
    return _cache[analysis]


def exposures_of(analysis: Analysis, numbers: Collection[int]) -> list[Exposure]:
    """The exposures of these requests' text, and perhaps others. Quicker than `exposures`, as it reads fewer events."""
    if analysis in _cache:
        return _cache[analysis]
    own = analysis.index.records_of_all(numbers)
    # With fewer requests in view, less text is found to be common, so this first pass can only find too much.
    found = [exposure for exposure in _find_exposures(analysis, own) if set(numbers) & set(exposure.request_numbers)]
    reader_tenants = {exposure.reader_tenant for exposure in found} - {None}
    if not reader_tenants:
        return found
    if any(exposure.tenant in (None, exposure.reader_tenant) for exposure in found):
        return exposures(analysis)
    theirs = [request.number for request in analysis.requests if request.tenant in reader_tenants]
    return _find_exposures(analysis, own + analysis.index.records_of_all(theirs))


def distinct_reads(analysis: Analysis, exposed: Iterable[Exposure]) -> list[Exposure]:
    """Each sample of a response has its own finding for the same tokens. Keep the first."""
    distinct: dict[tuple[object, ...], Exposure] = {}
    for exposure in exposed:
        finding = analysis.finding(exposure.finding)
        key = finding.response, finding.writer_number, repr(finding.writer_positions), exposure.tenant
        distinct.setdefault(key, exposure)
    return list(distinct.values())


def positions_read(finding: Finding) -> Array:
    """The writer's positions that were read. A recurrent state holds all tokens up to its position."""
    runs = finding.writer_positions
    return np.arange(runs[-1][1]) if finding.recurrent else expand(np.array(runs, np.int64))


def foreign_reads(analysis: Analysis) -> list[tuple[Finding, int]]:
    """Each foreign read with a known writer, and that writer's number."""
    findings = analysis.summary.findings
    return [
        (finding, finding.writer_number) for finding in findings if finding.kind == FOREIGN and finding.writer_number
    ]


def _find_exposures(analysis: Analysis, among: Collection[int] | None) -> list[Exposure]:
    reads = foreign_reads(analysis)
    if not reads:
        return []
    lengths: dict[int, int] = defaultdict(int)
    for finding, writer in reads:
        lengths[writer] = max(lengths[writer], finding.writer_positions[-1][1])
    prefixes = SharedPrefixes(analysis, lengths, among)
    requests = analysis.index.requests
    found: list[Exposure] = []
    for finding, writer in reads:
        sharers = prefixes.sharers(writer, positions_read(finding))
        found += _by_tenant(finding, _known_before_read(finding, sharers, requests), requests)
    return found


def _arrived_after_read(request: Request, finding: Finding) -> bool:
    """Where timestamps are missing or equal, the order of arrival decides."""
    read_at = finding.first_read.time
    if request.number == finding.reader_number:
        return False
    if read_at and request.arrived and request.arrived != read_at:
        return request.arrived > read_at
    return request.number > finding.reader_number


def _known_before_read(finding: Finding, sharers: dict[int, Array], requests: dict[int, Request]) -> dict[int, Array]:
    """Drop text that the reader's tenant sent or generated after the read: it may have learnt it from the read."""
    reader = requests[finding.reader_number]
    read_at = finding.first_read.time or 0
    positions = positions_read(finding)
    kept = {}
    for number, mask in sharers.items():
        request = requests[number]
        same_tenant = reader.tenant is not None and request.tenant == reader.tenant
        if (number == reader.number or same_tenant) and number != finding.writer_number:
            if _arrived_after_read(request, finding):
                continue
            if not request.ended or request.ended >= read_at:
                mask = mask & (positions < request.prompt_length)
        if mask.any():
            kept[number] = mask
    return kept


def _by_tenant(finding: Finding, sharers: dict[int, Array], requests: dict[int, Request]) -> Iterator[Exposure]:
    reader_tenant = finding.reader.tenant
    numbers: dict[str | None, list[int]] = defaultdict(list)
    for number in sorted(sharers, key=lambda number: (number != finding.writer_number, number)):
        numbers[requests[number].tenant].append(number)
    masks = {tenant: np.any([sharers[number] for number in own], axis=0) for tenant, own in numbers.items()}
    tenant_counts = sum(mask.astype(np.int64) for tenant, mask in masks.items() if tenant is not None)
    # The reader's tenant learns nothing from text that it and others had sent. Text that only it sent still counts:
    # it may be from another of that tenant's users.
    if reader_tenant is not None and reader_tenant in masks:
        common = (tenant_counts > 1) & masks[reader_tenant]
    else:
        common = np.zeros_like(next(iter(masks.values())))
    for tenant, mask in masks.items():
        counts = {number: int(np.count_nonzero(sharers[number] & ~common)) for number in numbers[tenant]}
        disclosed = [number for number, count in counts.items() if count]
        yield Exposure(
            finding=finding.id,
            tenant=tenant,
            requests=list(dict.fromkeys(requests[number].request for number in disclosed or numbers[tenant])),
            request_numbers=disclosed,
            tokens_by_request={
                requests[number].request: counts[number] for number in sorted(disclosed, key=counts.__getitem__)
            },
            wrote=finding.writer_number in numbers[tenant],
            private_tokens=int(np.count_nonzero(mask & (tenant_counts <= 1))),
            shared_tokens=int(np.count_nonzero(mask & (tenant_counts > 1) & ~common)),
            common_tokens=int(np.count_nonzero(mask & common)),
            reader=finding.reader.request,
            reader_tenant=reader_tenant,
            first_read=finding.first_read.time,
            last_read=finding.last_read.time,
        )
