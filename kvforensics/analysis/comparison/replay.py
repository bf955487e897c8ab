"""Whether AFTER sends BEFORE's requests again. A capture holds no prompts, so they are matched by id and length."""

from collections import Counter, defaultdict

from kvforensics.analysis.comparison.side import ComparedCapture
from kvforensics.analysis.results import Finding
from kvforensics.events.runs import Array

_MAX_REPLAYED_REQUESTS = 20
_RequestKey = tuple[str | None, int]  # id and prompt length


def _keys(before: ComparedCapture, after: ComparedCapture) -> tuple[list[_RequestKey], list[_RequestKey]]:
    """Where clients have tenants, a request without one is a warm-up or health check, and its random id is ignored."""
    have_tenants = all(side.requests["tenant"].notna().any() for side in (before, after))

    def keys_of(side: ComparedCapture) -> list[_RequestKey]:
        table = side.requests
        rows = zip(table["request"], table["tenant"].isna(), table["prompt_tokens"].tolist(), strict=True)
        return [(None if have_tenants and no_tenant else name, length) for name, no_tenant, length in rows]

    return keys_of(before), keys_of(after)


def replays_all(before: ComparedCapture, after: ComparedCapture) -> bool:
    """BEFORE is as small as a reproducer, and all of it is in AFTER. The engine's own requests may be fewer."""
    old, new = _keys(before, after)
    from_clients = Counter(key for key in old if key[0] is not None)
    return from_clients.total() <= _MAX_REPLAYED_REQUESTS and from_clients <= Counter(new) and set(old) <= set(new)


def _possible_orders(side: ComparedCapture, writer: int, reader: int) -> set[str]:
    """When the writer may have run, relative to the reader. Rows are in order of arrival."""
    sequential = "earlier" if writer < reader else "later"
    first, second = sorted((writer, reader))
    _, ended = side.span(first)
    arrived, _ = side.span(second)
    if not arrived or not ended or ended <= arrived:
        return {sequential}
    # A client has its answer, and may send the next request, a moment before the engine records the end.
    return {"concurrent"} if side.prefilled_at[second] < ended else {sequential, "concurrent"}


def replays_findings(before: ComparedCapture, after: ComparedCapture, findings: list[Finding], eligible: Array) -> bool:
    """Each finding's reader is among AFTER's eligible requests, and its writer ran in the same order as in BEFORE."""
    old, new = _keys(before, after)
    new_rows = defaultdict(list)
    for row, key in enumerate(new):
        new_rows[key].append(row)

    def is_replayed(finding: Finding) -> bool:
        reader = before.rows[finding.reader_number]
        writer = before.rows[finding.writer_number or finding.reader_number]
        new_readers = [row for row in new_rows[old[reader]] if eligible[row]]
        if writer == reader:
            return bool(new_readers)
        orders = _possible_orders(before, writer, reader)
        return any(
            new_writer != new_reader and orders & _possible_orders(after, new_writer, new_reader)
            for new_reader in new_readers
            for new_writer in new_rows[old[writer]]
        )

    return all(map(is_replayed, findings))
