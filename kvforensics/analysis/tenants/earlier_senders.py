"""Which tenants may have sent exposed text in requests that the capture no longer has.

Each checkpoint stores a `SenderTree`, which keeps samples of who sent which prefixes before it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.loading.context_ids import indices_in, private_contexts
from kvforensics.analysis.tenants.exposure import exposures, positions_read
from kvforensics.analysis.tenants.prefixes import context_ids_of
from kvforensics.events.model import FIRST_DIGEST, Event, Kind, Record
from kvforensics.events.runs import Array
from kvforensics.events.senders import SenderTree
from kvforensics.store.layout import HEAPS


@dataclass(frozen=True)
class PossibleSenders:
    tenants: frozenset[str] = frozenset()
    anyone: bool = False  # some of those requests have no known tenant, or nothing was kept of them

    def __or__(self, other: "PossibleSenders") -> "PossibleSenders":
        return PossibleSenders(self.tenants | other.tenants, self.anyone or other.anyone)


@dataclass(frozen=True)
class _ExposedPrefix:
    """A writer's text up to its first exposed position. Whoever sent any of the exposed text sent this too."""

    writer: int
    position: int
    reader_tenant: str | None


def senders_of_exposed(analysis: Analysis) -> PossibleSenders:
    """The tenants that the findings could expose if the capture had all requests of its run."""
    prefixes = set()
    for exposure in exposures(analysis):
        finding = analysis.finding(exposure.finding)
        # Text that the reader's own tenant wrote is common to it and to whoever else sent it.
        read_by_own_tenant = exposure.tenant is not None and exposure.tenant == exposure.reader_tenant
        if exposure.wrote and finding.writer_number and not read_by_own_tenant:
            disclosed = positions_read(finding)[exposure.common_tokens :]
            if len(disclosed):
                prefixes.add(_ExposedPrefix(finding.writer_number, disclosed.item(0), exposure.reader_tenant))
    # Any request that went unrecorded may have computed the same text into those slots, and left the same bytes.
    regained = not _writers_of_regained_kv(analysis).isdisjoint(prefix.writer for prefix in prefixes)
    return _senders_of(analysis, prefixes) | PossibleSenders(anyone=regained)


def _writers_of_regained_kv(analysis: Analysis) -> set[int]:
    """Those whose KV was wrongly read after a later recording had regained it."""
    return {
        analysis.index.canonical_of(stream, finding.writer)
        for stream in analysis.streams
        for finding in stream.results.findings.values()
        if finding.writer and "run" in stream.results.requests[finding.writer].info
    }


def senders_of_unobserved(analysis: Analysis) -> PossibleSenders:
    """The tenants that may have sent the text of KV which was in a pool during a gap."""
    writers, contexts = analysis.doubts.kv_in_doubt()
    streams = analysis.streams
    begins_late = any(stream.results.since or stream.results.capture.get("same_key_as") for stream in streams)
    if not writers or not len(contexts) or not begins_late:
        return PossibleSenders()
    private = private_contexts(np.unique(contexts), streams)
    prefixes = []
    for writer, ids in context_ids_of(analysis, dict.fromkeys(map(analysis.index.canonical, writers), 0)).items():
        positions = np.flatnonzero(indices_in(private, ids) >= 0)
        if len(positions):
            prefixes.append(_ExposedPrefix(writer, positions.item(0), reader_tenant=None))
    return _senders_of(analysis, prefixes)


def _senders_of(analysis: Analysis, prefixes: Collection[_ExposedPrefix]) -> PossibleSenders:
    if not prefixes:
        return PossibleSenders()
    senders: set[str | None] = set()
    if _lacks_earlier_senders(analysis.streams, analysis.index.records_of_all(prefix.writer for prefix in prefixes)):
        senders.add(None)
    trees = [
        (stream, SenderTree.from_event(event))
        for stream in analysis.streams
        if stream.results.since or stream.has_only_findings
        for event in _events(stream, Kind.SENDERS)
    ]
    ids = _writers_ids(analysis, trees, prefixes) if trees else {}
    for _, tree in trees:
        if not tree.texts.length.any():
            continue
        tenants = np.array([_tenant(analysis, sender) for sender in tree.senders], object)
        for prefix in prefixes:
            possible = set(tenants[tree.may_have_sent(ids[prefix.writer][: prefix.position + 1])])
            if prefix.reader_tenant is not None:
                possible.discard(prefix.reader_tenant)
            senders |= possible
    return PossibleSenders(frozenset(tenant for tenant in senders if tenant is not None), anyone=None in senders)


def _tenant(analysis: Analysis, sender: Record) -> str | None:
    tenant: str | None = sender.get("tenant")
    if tenant is None and analysis.attribution and sender.get("name"):
        return analysis.attribution.tenant_of(sender)
    return tenant


def _segment_infos(streams: Sequence[CheckedStream]) -> list[Record]:
    return [segment.info for stream in streams if not stream.has_only_findings for segment in stream.stored.segments]


def _last_segments(streams: Sequence[CheckedStream]) -> dict[str | None, int]:
    """By run, the highest ordinal among its segments."""
    last_segment: dict[str | None, int] = {}
    for info in _segment_infos(streams):
        last_segment[info.get("run")] = max(last_segment.get(info.get("run"), 0), info.get("segment") or 0)
    return last_segment


def lacks_an_earlier_run(streams: Sequence[CheckedStream]) -> bool:
    """Whether a run with the same digest key is missing, whose requests could match too."""
    runs = _last_segments(streams)
    return any(info.get("same_key_as") and info["same_key_as"] not in runs for info in _segment_infos(streams))


def _lacks_earlier_senders(streams: Sequence[CheckedStream], writers: Collection[int]) -> bool:
    """Whether requests that may matter are neither in the capture nor in a checkpoint's tree of senders."""
    if lacks_an_earlier_run(streams):
        return True
    last_segment = _last_segments(streams)
    for stream in streams:
        if stream.has_only_findings:
            if any(writer - stream.offset in stream.results.requests for writer in writers):
                found_in = max((event.info.get("segment") or 0 for event in _events(stream, Kind.FINDING)), default=0)
                if last_segment.get(stream.results.capture.get("run"), 0) <= found_in:
                    return True
        elif stream.results.since:
            kinds = [event.kind for event in _events(stream, Kind.CHECKPOINT, Kind.SENDERS)]
            if kinds.count(Kind.SENDERS) < kinds.count(Kind.CHECKPOINT):
                return True
    return False


def _events(stream: CheckedStream, *kinds: Kind) -> Iterator[Event]:
    return stream.stored.skim(kinds, 1, stream.stored.length, HEAPS)


def _writers_ids(
    analysis: Analysis, trees: list[tuple[CheckedStream, SenderTree]], prefixes: Collection[_ExposedPrefix]
) -> dict[int, Array]:
    """A checkpoint has only the context ids that are still in a pool. The trees' samples fill in some others."""
    lengths: dict[int, int] = defaultdict(int)
    for prefix in prefixes:
        lengths[prefix.writer] = max(lengths[prefix.writer], prefix.position + 1)
    ids = context_ids_of(analysis, lengths)
    for stream, tree in trees:
        for local in tree.texts.request[tree.texts.request > 0].tolist():
            contexts = ids.get(analysis.index.canonical_of(stream, local))
            if contexts is None:
                continue
            for position, context in tree.sampled(local).items():
                if position < len(contexts) and contexts[position] < FIRST_DIGEST:
                    contexts[position] = context
    return ids
