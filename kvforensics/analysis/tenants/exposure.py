"""Whose text was read, and by whom."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from kvforensics.analysis.loading.checked_stream import CheckedStream
from kvforensics.analysis.request_index.ranks import Ranks
from kvforensics.analysis.tenants.prefixes import Prefixes
from kvforensics.check.results import FOREIGN
from kvforensics.events.model import Record
from kvforensics.events.runs import Array, expand


def positions_read(finding: Record) -> Array:
    """A recurrent state stands for all tokens up to its own."""
    runs = finding["writer_positions"]
    return np.arange(runs[-1][1]) if finding["recurrent"] else expand(np.array(runs, np.int64))


def exposures(
    parts: Sequence[CheckedStream],
    ranks: Ranks,
    requests: list[Record],
    summary: Record,
    among: Collection[int] | None = None,
) -> list[Record]:
    """A record for each foreign read and each tenant that had sent some of what was read. One tenant may be None."""
    findings = [each for each in summary["findings"] if each["kind"] == FOREIGN and each["writer"]]
    lengths: dict[int, int] = defaultdict(int)
    for each in findings:
        lengths[each["writer_number"]] = max(lengths[each["writer_number"]], each["writer_positions"][-1][1])
    if not findings:
        return []
    prefixes, by_number = Prefixes(parts, ranks, lengths, among), {each["number"]: each for each in requests}
    return [
        record
        for each in findings
        for record in _by_tenant(each, prefixes.holders(each["writer_number"], positions_read(each)), by_number)
    ]


def exposures_of(
    numbers: Collection[int], parts: Sequence[CheckedStream], ranks: Ranks, requests: list[Record], summary: Record
) -> list[Record]:
    """Enough of `exposures` to tell in which these requests' text was disclosed, from few others' events if it can."""
    own = ranks.records_of_all(numbers)
    # With fewer requests in view, less text is found to be common, so this can only show too much.
    exposed = [
        each for each in exposures(parts, ranks, requests, summary, own) if {*numbers} & {*each["request_numbers"]}
    ]
    readers = {each["reader_tenant"] for each in exposed} - {None}
    if not readers:
        return exposed
    if any(each["tenant"] in (None, each["reader_tenant"]) for each in exposed):
        return exposures(parts, ranks, requests, summary)
    theirs = [each["number"] for each in requests if each["tenant"] in readers]
    return exposures(parts, ranks, requests, summary, [*own, *ranks.records_of_all(theirs)])


def _came_after(request: Record, finding: Record) -> bool:
    """After the first wrong read. Where times do not tell, the order of arrival does."""
    read_at = finding["first_read"]["time"]
    if request["number"] == finding["reader_number"]:
        return False
    if read_at and request["arrived"] and request["arrived"] != read_at:
        return bool(request["arrived"] > read_at)
    return bool(request["number"] > finding["reader_number"])


def _as_of_the_read(finding: Record, holders: dict[int, Array], requests: dict[int, Record]) -> dict[int, Array]:
    """What the reader's tenant sends or is answered afterwards, it may have learnt from this very read."""
    reader = requests[finding["reader_number"]]
    read_at = finding["first_read"]["time"] or 0
    positions = positions_read(finding)
    kept = {}
    for number, had in holders.items():
        request = requests[number]
        is_readers = number == reader["number"] or (
            reader["tenant"] is not None and request["tenant"] == reader["tenant"]
        )
        if is_readers and number != finding["writer_number"]:
            if _came_after(request, finding):
                continue
            if not request["ended"] or request["ended"] >= read_at:
                had = had & (positions < request["prompt_length"])
        if had.any():
            kept[number] = had
    return kept


def _by_tenant(finding: Record, holders: dict[int, Array], requests: dict[int, Record]) -> Iterator[Record]:
    reader = finding["reader"]["tenant"]
    holders = _as_of_the_read(finding, holders, requests)
    numbers: dict[str | None, list[int]] = defaultdict(list)
    for number in sorted(holders, key=lambda number: (number != finding["writer_number"], number)):
        numbers[requests[number]["tenant"]].append(number)
    had = {tenant: np.any([holders[number] for number in its], axis=0) for tenant, its in numbers.items()}
    senders = sum(positions.astype(np.int64) for tenant, positions in had.items() if tenant is not None)
    # What the reader's tenant had sent too tells it nothing. Text that only it sent may be another of its users'.
    common = (senders > 1) & (
        had[reader] if reader is not None and reader in had else np.zeros_like(holders[finding["writer_number"]])
    )
    for tenant, positions in had.items():
        counts = {number: int(np.count_nonzero(holders[number] & ~common)) for number in numbers[tenant]}
        disclosed = [number for number, count in counts.items() if count]
        yield {
            "finding": finding["id"],
            "tenant": tenant,
            "requests": list(dict.fromkeys(requests[number]["request"] for number in disclosed or numbers[tenant])),
            "request_numbers": disclosed,
            "tokens_by_request": {
                requests[number]["request"]: counts[number] for number in sorted(disclosed, key=counts.__getitem__)
            },
            "wrote": finding["writer_number"] in numbers[tenant],
            "private_tokens": int(np.count_nonzero(positions & (senders <= 1))),
            "shared_tokens": int(np.count_nonzero(positions & (senders > 1) & ~common)),
            "common_tokens": int(np.count_nonzero(positions & common)),
            "reader": finding["reader"]["request"],
            "reader_tenant": reader,
            "first_read": finding["first_read"]["time"],
            "last_read": finding["last_read"]["time"],
        }
