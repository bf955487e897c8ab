"""Whether a redacted copy, analysed by itself, gives the original's findings."""

from collections.abc import Hashable
from operator import attrgetter

import numpy as np

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.findings.hazards import HAZARDS
from kvforensics.analysis.redaction.copying import StreamCopy
from kvforensics.analysis.results import Finding, Party
from kvforensics.events.runs import union, without

_extent = attrgetter("positions", "writer_positions", "slots", "steps", "row")


class CopyVerifier:
    def __init__(self, original: Analysis, copy: Analysis, stream_copies: list[StreamCopy]) -> None:
        self._original = original
        self._copy = copy
        # From the copy's request numbers and ids back to the original's.
        self._numbers: dict[int | None, int | None] = {None: None}
        self._names: dict[str | None, str | None] = {None: None}
        for stream_copy, new in zip(stream_copies, copy.streams, strict=True):
            old = stream_copy.stream
            for number, old_number in enumerate(stream_copy.kept, 1):
                self._numbers[number + new.offset] = original.index.canonical_of(old, old_number)
                self._names[new.name(number)] = old.name(old_number)

    def finding_ids(self, chosen: list[Finding]) -> dict[str, str] | None:
        """Each finding's id in the copy. None unless the chosen are all there, unchanged, and nothing is new."""
        originals = {
            _key(self._original, old, old.reader_number, old.writer_number): old
            for old in self._original.summary.findings
        }
        copied = {}
        for new in self._copy.summary.findings:
            key = _key(self._copy, new, self._numbers[new.reader_number], self._numbers[new.writer_number])
            old = originals.get(key)
            if old is None or not _is_within(new.positions, old.positions):
                return None
            copied[old.id] = new
        unchanged = all(old.id in copied and self._is_same(old, copied[old.id]) for old in chosen)
        if not unchanged or self._has_new_hazard():
            return None
        return {old_id: new.id for old_id, new in copied.items()}

    def _is_same(self, old: Finding, new: Finding) -> bool:
        roles = [(role, self._names[name], slots) for role, name, slots in _roles(new)]
        return _extent(old) == _extent(new) and roles == _roles(old)

    def _has_new_hazard(self) -> bool:
        known = {
            (each.kind, _name(each.request))
            for hazard in self._original.summary.hazards
            for each in hazard.occurrences()
        }
        return any(
            (each.kind, self._names[_name(each.request)]) not in known
            for hazard in self._copy.summary.hazards
            for each in hazard.occurrences()
            # Hits across tenants may show only in the copy, which stores the tenants of a gateway's log.
            # Hazards of a runtime's own kinds get pseudonyms, so they cannot be compared.
            if hazard.kind != "cross-tenant-hit" and hazard.kind in HAZARDS
        )


def _key(analysis: Analysis, finding: Finding, reader: int | None, writer: int | None) -> Hashable:
    """The reader says which server's pool it is. A name does not: a copy cannot tell the pools of two runs apart."""
    return finding.kind, finding.cause, analysis.index.pool_share(finding.pool).pool_index, reader, writer


def _name(request: Party | None) -> str | None:
    return request.request if request else None


def _roles(finding: Finding) -> list[tuple[str, str | None, list[list[int]]]]:
    """The role, id and slots of each request that the finding names besides its reader and writer."""
    roles = [(line.role, _name(line.by), line.slots) for line in finding.witness]
    roles.append(("left_by", _name(finding.left_by), []))
    if finding.origin:
        roles.append(("origin reader", _name(finding.origin.reader), []))
        roles.append(("origin writer", _name(finding.origin.writer), []))
    return roles


def _is_within(inner: list[list[int]], outer: list[list[int]]) -> bool:
    return not len(without(np.array(inner, np.int64), union(np.array(outer, np.int64))))
