"""Who may have sent disclosed text in requests that the capture no longer has."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.ranks import Ranks
from kvforensics.analysis.tenants.exposure import positions_read
from kvforensics.analysis.tenants.prefixes import ids_of, not_sent_by_all, places_in
from kvforensics.events.model import FIRST_DIGEST, Event, Kind, Record
from kvforensics.events.runs import Array
from kvforensics.events.senders import SenderTree
from kvforensics.store.layout import HEAPS

TenantOf = Callable[[Record], str | None]  # from a request's ids, by a gateway's log


@dataclass(frozen=True)
class PossibleSenders:
    tenants: frozenset[str] = frozenset()
    anyone: bool = False  # some of those requests have no known tenant, or nothing was kept of them

    def __or__(self, other: "PossibleSenders") -> "PossibleSenders":
        return PossibleSenders(self.tenants | other.tenants, self.anyone or other.anyone)


def possible_senders(
    parts: Sequence[CheckedStream], findings: list[Record], exposures: list[Record], tenant_of: TenantOf | None = None
) -> PossibleSenders:
    """Those whom these findings would expose if the capture had all of its run's requests."""
    by_id = {each["id"]: each for each in findings}
    questions = set()
    for exposure in exposures:
        finding = by_id[exposure["finding"]]
        reader = exposure["reader_tenant"]
        # Text that the reader's tenant wrote is common to it and whoever else sent it.
        if not exposure["wrote"] or (reader is not None and reader == exposure["tenant"]):
            continue
        positions = positions_read(finding)
        # Whoever had any of the disclosed text had its first position too.
        if len(disclosed := positions[exposure["common_tokens"] :]):
            questions.add(_Question(finding["writer_number"], int(disclosed[0]), reader))
    return _answer(parts, questions, tenant_of)


def senders_of_unseen(
    parts: Sequence[CheckedStream], writers: Collection[int], contexts: Array, tenant_of: TenantOf | None = None
) -> PossibleSenders:
    """Those who may have sent the text of KV that could have been read unseen, given its writers and context ids."""
    begins_late = any(part.results.since or part.results.capture.get("same_key_as") for part in parts)
    if not writers or not len(contexts) or not begins_late:
        return PossibleSenders()
    ranks = Ranks(parts)
    private = not_sent_by_all(np.unique(contexts), parts)
    questions = []
    for writer, ids in ids_of(parts, ranks, dict.fromkeys(map(ranks.canonical, writers), 0)).items():
        if len(positions := np.flatnonzero(places_in(private, ids) >= 0)):
            questions.append(_Question(writer, positions.item(0), reader_tenant=None))
    return _answer(parts, questions, tenant_of)


@dataclass(frozen=True)
class _Question:
    writer: int
    position: int
    reader_tenant: str | None


def _answer(
    parts: Sequence[CheckedStream], questions: Collection[_Question], tenant_of: TenantOf | None
) -> PossibleSenders:
    if not questions:
        return PossibleSenders()
    trees = [(part, tree) for part in parts for tree in _trees(part)]
    ranks = Ranks(parts)
    writers = ranks.records_of_all(each.writer for each in questions)
    found: set[str | None] = {None} if _some_left_no_trace(parts, writers) else set()
    if trees:
        ids = _writers_ids(parts, ranks, trees, questions)
        for tree in (tree for _, tree in trees if tree.texts.length.any()):
            tenants = np.array([_tenant(each, tenant_of) for each in tree.senders], object)
            for each in questions:
                possible = set(tenants[tree.may_have_sent(ids[each.writer][: each.position + 1])])
                found |= possible - ({each.reader_tenant} - {None})
    return PossibleSenders(frozenset(each for each in found if each is not None), anyone=None in found)


def _tenant(sender: Record, tenant_of: TenantOf | None) -> str | None:
    tenant: str | None = sender.get("tenant")
    if tenant is None and tenant_of and sender.get("name"):
        return tenant_of(sender)
    return tenant


def _trees(part: CheckedStream) -> list[SenderTree]:
    if not part.results.since and not part.has_only_findings:
        return []
    return [SenderTree.from_event(each) for each in _events(part, Kind.SENDERS)]


def _some_left_no_trace(parts: Sequence[CheckedStream], writers: Collection[int]) -> bool:
    """Whether requests that may matter are neither in the capture nor in a checkpoint's table of senders."""
    recorded = [part for part in parts if not part.has_only_findings]
    infos = [segment.info for part in recorded for segment in part.stored.segments]
    latest: dict[str | None, int] = defaultdict(int)  # by run, the last of its segments
    for info in infos:
        latest[info.get("run")] = max(latest[info.get("run")], info.get("segment") or 0)
    # Under one key, another run's requests would match too.
    if any(info.get("same_key_as") and info["same_key_as"] not in latest for info in infos):
        return True
    for part in parts:
        if part in recorded:
            kinds = [each.kind for each in _events(part, Kind.CHECKPOINT, Kind.SENDERS)] if part.results.since else []
            if kinds.count(Kind.SENDERS) < kinds.count(Kind.CHECKPOINT):
                return True
        elif any(writer - part.offset in part.results.requests for writer in writers):
            found_in = max((each.info.get("segment") or 0 for each in _events(part, Kind.FINDING)), default=0)
            if latest.get(part.results.capture.get("run"), 0) <= found_in:
                return True
    return False


def _events(part: CheckedStream, *kinds: Kind) -> Iterator[Event]:
    return part.stored.skim(kinds, 1, part.stored.length, HEAPS)


def _writers_ids(
    parts: Sequence[CheckedStream],
    ranks: Ranks,
    trees: list[tuple[CheckedStream, SenderTree]],
    questions: Collection[_Question],
) -> dict[int, Array]:
    """A checkpoint has only the ids that are still in a pool. Its samples add some of the rest."""
    lengths: dict[int, int] = defaultdict(int)
    for each in questions:
        lengths[each.writer] = max(lengths[each.writer], each.position + 1)
    ids = ids_of(parts, ranks, lengths)
    for part, tree in trees:
        for writer in (tree.texts.request[tree.texts.request > 0] + part.offset).tolist():
            if (contexts := ids.get(writer, ids.get(ranks.canonical(writer)))) is None:
                continue
            for position, context in tree.sampled(writer - part.offset).items():
                if position < len(contexts) and contexts[position] < FIRST_DIGEST:
                    contexts[position] = context
    return ids
