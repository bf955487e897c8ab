"""Whether AFTER sends BEFORE's requests again. A capture holds no prompts, so they are known by id and length."""

from collections import Counter, defaultdict

from kvforensics.analysis.comparison.side import Side
from kvforensics.events.model import Record
from kvforensics.events.runs import Array

REPRODUCER_REQUESTS = 20
_EARLIER, _BESIDE, _LATER = "earlier", "beside", "later"

Identity = tuple[str | None, int]


def _identities(before: Side, after: Side) -> tuple[list[Identity], list[Identity]]:
    """Where clients have tenants, the rest is the engine's own: warm-ups and health checks, under random ids."""
    tenanted = all(side.requests["tenant"].notna().any() for side in (before, after))

    def of(side: Side) -> list[Identity]:
        table = side.requests
        rows = zip(table["request"], table["tenant"].isna(), table["prompt_tokens"].tolist(), strict=True)
        return [(None if tenanted and nobodys else name, length) for name, nobodys, length in rows]

    return of(before), of(after)


def is_whole(before: Side, after: Side) -> bool:
    """BEFORE is as small as a reproducer, and all of it is in AFTER. An engine's own requests may be fewer."""
    sent, again = _identities(before, after)
    named = Counter(each for each in sent if each[0] is not None)
    return named.total() <= REPRODUCER_REQUESTS and not named - Counter(again) and set(sent) <= set(again)


def _orders(side: Side, writer: int, reader: int) -> set[str]:
    """When the writer may have run, as seen from the reader. The rows are in order of arrival."""
    apart = _EARLIER if writer < reader else _LATER
    first, second = sorted((writer, reader))
    (_, ended), (arrived, _) = side.span(first), side.span(second)
    if not arrived or not ended or ended <= arrived:
        return {apart}
    # A client has its answer, and may send the next request, a moment before the engine records the end.
    return {_BESIDE} if side.prefilled[second] < ended else {apart, _BESIDE}


def repeats(before: Side, after: Side, findings: list[Record], eligible: Array) -> bool:
    """Each finding's reader is among AFTER's eligible requests, and its writer ran before or beside it as it did."""
    (sent, again), rows = _identities(before, after), defaultdict(list)
    for row, identity in enumerate(again):
        rows[identity].append(row)

    def is_there(finding: Record) -> bool:
        reader = before.row(finding["reader_number"])
        writer = before.row(finding["writer_number"] or finding["reader_number"])
        readers = [row for row in rows[sent[reader]] if eligible[row]]
        if writer == reader:
            return bool(readers)
        orders = _orders(before, writer, reader)
        return any(
            one != other and orders & _orders(after, other, one) for one in readers for other in rows[sent[writer]]
        )

    return all(map(is_there, findings))
