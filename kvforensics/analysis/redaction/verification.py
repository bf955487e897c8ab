"""Whether a copy, analysed by itself, says what the original does."""

from collections.abc import Hashable

import numpy as np

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.redaction.copying import StreamCopy
from kvforensics.analysis.views.wording import HAZARDS
from kvforensics.events.model import Record
from kvforensics.events.runs import union, without

_MEASURES = ("positions", "writer_positions", "slots", "steps", "row")


class CopyVerifier:
    def __init__(self, original: Capture, copy: Capture, parts: list[StreamCopy]) -> None:
        self._original, self._copy = original, copy
        # From the copy's numbers and names back to the original's.
        self._numbers: dict[int | None, int | None] = {None: None}
        self._names: dict[str | None, str | None] = {None: None}
        self._pools: dict[str | None, str | None] = {None: None}
        for written, new in zip(parts, copy._parts, strict=True):
            old = written.part
            for number, old_number in enumerate(np.flatnonzero(written.numbers).tolist(), 1):
                self._numbers[number + new.offset] = original._ranks.canonical(old_number + old.offset)
                self._names[new.name(number)] = old.name(old_number)
            self._pools |= {name: old.pool_names[number] for number, name in new.pool_names.items()}

    def ids(self, chosen: list[Record]) -> dict[str, str] | None:
        """Each finding's id in the copy. None unless the chosen are all there, unchanged, and nothing is new."""
        originals = {
            self._identity(each, each["pool"], each["reader_number"], each["writer_number"]): each
            for each in self._original._summary["findings"]
        }
        pairs = {}
        for new in self._copy._summary["findings"]:
            parties = (self._numbers[new[role]] for role in ("reader_number", "writer_number"))
            old = originals.get(self._identity(new, self._pools[new["pool"]], *parties))
            if old is None or not _within(new["positions"], old["positions"]):
                return None
            pairs[old["id"]] = new
        same = all(old["id"] in pairs and self._same(old, pairs[old["id"]]) for old in chosen)
        return {name: new["id"] for name, new in pairs.items()} if same and not self._has_new_hazard() else None

    def _identity(self, finding: Record, pool: str | None, *parties: int | None) -> Hashable:
        return finding["kind"], finding["cause"], self._original._ranks.pool_key(pool), *parties

    def _same(self, old: Record, new: Record) -> bool:
        roles = [(role, self._names[name], slots) for role, name, slots in _roles(new)]
        return all(old[key] == new[key] for key in _MEASURES) and roles == _roles(old)

    def _has_new_hazard(self) -> bool:
        known = {(each["kind"], _name(each["request"])) for each in self._original._summary["hazards"]}
        return any(
            (each["kind"], self._names[_name(each["request"])]) not in known
            for each in self._copy._summary["hazards"]
            # Hits across tenants may show only now that a log's tenants are on record. Unlisted kinds are renamed.
            if each["kind"] != "cross-tenant-hit" and each["kind"] in HAZARDS
        )


def _name(who: Record | None) -> str | None:
    return who["request"] if who else None


def _roles(finding: Record) -> list[tuple[str, str | None, list[list[int]]]]:
    origin = finding["origin"] or {}
    others = {"left_by": finding["left_by"], "origin reader": origin.get("reader"), "origin": origin.get("writer")}
    witness = [(line["role"], _name(line["by"]), line["slots"]) for line in finding["witness"]]
    return witness + [(role, _name(who), []) for role, who in others.items()]


def _within(inner: list[list[int]], outer: list[list[int]]) -> bool:
    return not len(without(np.array(inner, np.int64), union(np.array(outer, np.int64))))
