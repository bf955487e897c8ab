"""Whose text was read, and by whom."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.results import Finding, Request
from kvforensics.analysis.tenants.prefixes import SharedPrefixes
from kvforensics.analysis.tenants.senders import Senders, SentText, all_senders
from kvforensics.check.results import FOREIGN
from kvforensics.events.runs import Array, expand


@dataclass(frozen=True, eq=False)
class Exposure:
    """One foreign read, and one tenant that had sent some of the text that was read.

    Its requests are listed only on demand, since all findings may have read a prefix that all requests sent.
    """

    finding: str
    tenant: str | None
    writer: Request | None  # if one of its requests computed the KV
    writer_tokens: int  # those disclosed
    texts: list[SentText]  # those disclosed, or else the common ones
    private_tokens: int  # no other tenant had sent them
    shared_tokens: int  # other tenants had sent them too, but not the reader's
    common_tokens: int  # the reader's tenant had sent them too
    reader: str
    reader_tenant: str | None
    first_read: float | None
    last_read: float | None
    contained: bool  # the guard kept all that was computed from this read from every client

    @property
    def wrote(self) -> bool:
        return self.writer is not None

    @property
    def is_disclosure(self) -> bool:
        """False if the reader's tenant had sent it all too."""
        return bool(self.private_tokens or self.shared_tokens)

    def discloses(self, numbers: Collection[int]) -> bool:
        """Whether text of any of these requests was disclosed."""
        if not self.is_disclosure:
            return False
        if self.writer and self.writer.number in numbers:
            return True
        return any(text.tokens_of(number) for text in self.texts for number in numbers)

    def tokens_by_request(self) -> dict[str, int]:
        """How many of each request's tokens were disclosed, the fewest first."""
        return dict(sorted(self._tokens(), key=lambda entry: entry[1])) if self.is_disclosure else {}

    def requests(self) -> list[str]:
        """Those with text disclosed, or else those that had the common text."""
        return list(dict.fromkeys(request for request, _ in self._tokens()))

    def _tokens(self) -> list[tuple[str, int]]:
        """The writer first, then by number."""
        tokens: Counter[int] = Counter()
        requests = {}
        for text in self.texts:
            for number, count in dict(text.counts()).items():
                tokens[number] += count
                requests[number] = text.senders.by_number[number]
        first = []
        if self.writer:
            writer = requests.get(self.writer.sent_to or 0, self.writer)
            del tokens[self.writer.number], tokens[writer.number]
            first = [(writer.request, self.writer_tokens)]
            requests[writer.number] = writer
        # The two sides of a transfer may have different ids. The client saw the receiver's.
        listed = (number for number in sorted(tokens) if requests[number].sent_to not in requests)
        return [*first, *((requests[number].request, tokens[number]) for number in listed)]


def disclosed_requests(exposed: Iterable[Exposure]) -> set[int]:
    """The numbers of all requests whose text these disclosed."""
    disclosures = [exposure for exposure in exposed if exposure.is_disclosure]
    writers = {exposure.writer.number for exposure in disclosures if exposure.writer}
    return writers | all_senders(text for exposure in disclosures for text in exposure.texts)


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
    found = [exposure for exposure in _find_exposures(analysis, own) if exposure.discloses(numbers)]
    reader_tenants = {exposure.reader_tenant for exposure in found} - {None}
    if not reader_tenants:
        return found
    if any(exposure.tenant in (None, exposure.reader_tenant) for exposure in found):
        return exposures(analysis)
    theirs = [request.number for request in analysis.requests if request.tenant in reader_tenants]
    return _find_exposures(analysis, own + analysis.index.records_of_all(theirs))


def distinct_reads(analysis: Analysis, exposed: Iterable[Exposure]) -> list[Exposure]:
    """Each sample of a response has its own finding for the same tokens. Keep the first that was delivered, if any."""
    distinct: dict[tuple[object, ...], Exposure] = {}
    for exposure in exposed:
        finding = analysis.finding(exposure.finding)
        key = finding.response, finding.writer_number, repr(finding.writer_positions), exposure.tenant
        if distinct.setdefault(key, exposure).contained and not exposure.contained:
            distinct[key] = exposure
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
    return [exposure for finding, writer in reads for exposure in _by_tenant(finding, requests[writer], prefixes)]


def _by_tenant(finding: Finding, writer: Request, prefixes: SharedPrefixes) -> Iterator[Exposure]:
    positions = positions_read(finding)
    masks = {writer.tenant: np.ones(len(positions), np.bool_)}  # the positions that each tenant had before the read
    parts: dict[str | None, list[tuple[slice, Senders]]] = defaultdict(list)
    first_numbers = {writer.tenant: 0}
    for part, by_tenant in prefixes.stretches(writer.number, positions):
        for senders in by_tenant:
            tenant = senders.tenant
            parts[tenant].append((part, senders))
            for number, tokens in SentText(finding, positions[part], senders).counts():
                if tenant not in masks:
                    masks[tenant] = np.zeros(len(positions), np.bool_)
                masks[tenant][part][:tokens] = True
                first_numbers[tenant] = min(number, first_numbers.get(tenant, number))
                if tokens == part.stop - part.start:
                    break
    tenant_counts = np.zeros(len(positions), np.int64)
    for tenant, mask in masks.items():
        if tenant is not None:
            tenant_counts += mask
    private = tenant_counts <= 1
    # The reader's tenant learns nothing from text that it and others had sent. Text that only it sent still counts:
    # it may be from another of that tenant's users.
    reader_tenant = finding.reader.tenant
    disclosed = np.ones(len(positions), np.bool_)
    if reader_tenant is not None and reader_tenant in masks:
        disclosed = private | ~masks[reader_tenant]
    for tenant in sorted(masks, key=first_numbers.__getitem__):
        mask = masks[tenant]
        private_tokens = int(np.count_nonzero(mask & private))
        disclosed_tokens = int(np.count_nonzero(mask & disclosed))
        listed = disclosed if disclosed_tokens else mask
        texts = [SentText(finding, positions[part][listed[part]], senders) for part, senders in parts[tenant]]
        yield Exposure(
            finding=finding.id,
            tenant=tenant,
            writer=writer if tenant == writer.tenant else None,
            writer_tokens=disclosed_tokens,
            texts=[text for text in texts if len(text.positions)],
            private_tokens=private_tokens,
            shared_tokens=disclosed_tokens - private_tokens,
            common_tokens=int(np.count_nonzero(mask)) - disclosed_tokens,
            reader=finding.reader.request,
            reader_tenant=reader_tenant,
            first_read=finding.first_read.time,
            last_read=finding.last_read.time,
            contained=finding.contained,
        )
