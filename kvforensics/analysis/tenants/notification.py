"""Whom to notify: one row a tenant."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from kvforensics.analysis.coverage.clearing import UNCOMPARED, Clearance, Clearing
from kvforensics.analysis.tenants.earlier_senders import PossibleSenders
from kvforensics.analysis.views.wording import counted
from kvforensics.check.results import CORRUPT_READ, FOREIGN, TAINTED
from kvforensics.events.credentials import key_id_in
from kvforensics.events.model import Record
from kvforensics.store.spans import in_words

EXPOSED, POSSIBLY_EXPOSED, RULED_OUT, UNOBSERVED, UNATTRIBUTED = STATUSES = (
    *("exposed", "possibly exposed", "ruled out"),
    *("unobserved", "unattributed"),
)
_MAX_DOUBTS = 4
_WORDS_FOR_NO_TENANT = ("null", "none", "nil", "n/a", "nan", "undefined", "unknown")


def _grouped(records: Iterable[Record], key: Callable[[Record], str | None]) -> dict[str | None, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups


def _why_ruled_out(clearance: Clearance) -> str:
    why = "every read that could have met its KV is accounted for, and none disclosed its text"
    if clearance.uncompared:
        why = f"every read that could have met its KV is accounted for, and none did; {UNCOMPARED}"
    if clearance.spans:
        why += f"; this holds {in_words(clearance.spans)}"
    if clearance.earlier:
        why += f"; {clearance.earlier:,} of its requests began earlier, and that time is not covered"
    if clearance.elsewhere:
        why += "; this is of the servers that recorded its requests, and another was not observed all that time"
    return why


def _doubt_behind_stand_ins(rows: list[Record]) -> None:
    """A credential that the log joins to no name, or a log's word for no tenant, may be any named tenant's."""
    open_rows = [row["tenant"] for row in rows if row["status"] in (EXPOSED, POSSIBLY_EXPOSED)]
    has_placeholder = any(name.lower() in _WORDS_FOR_NO_TENANT for name in open_rows)
    has_credential = any(map(key_id_in, open_rows))
    for row in rows:
        if row["status"] == RULED_OUT and (has_placeholder or (has_credential and not key_id_in(row["tenant"]))):
            why = "a request that was or may have been read has no tenant's name, and could be one of its own"
            row.update(status=POSSIBLY_EXPOSED, why=why, observed=[])


def distinct_reads(exposed: Iterable[Record], findings: dict[str, Record]) -> list[Record]:
    """A response's samples each read the same tokens, in findings of their own."""
    distinct: dict[tuple[object, ...], Record] = {}
    for each in exposed:
        finding = findings[each["finding"]]
        key = finding["response"], finding["writer_number"], repr(finding["writer_positions"]), each["tenant"]
        distinct.setdefault(key, each)
    return list(distinct.values())


def tenants(
    requests: list[Record],
    summary: Record,
    clearing: Clearing,
    exposed: list[Record],
    earlier: PossibleSenders,
    logged: Iterable[str],
) -> list[Record]:
    """The notification table. `logged` are the tenants that only a gateway's log has."""
    own, read = _grouped(requests, lambda each: each["tenant"]), _grouped(exposed, lambda each: each["tenant"])
    findings = _grouped(summary["findings"], lambda each: each["reader"]["tenant"])
    responses = {each["number"]: each["response"] for each in requests}
    by_id = {each["id"]: each for each in summary["findings"]}
    for_everyone = []
    if nameless := {name for each in read.get(None, ()) if each["request_numbers"] for name in each["requests"]}:
        for_everyone.append(f"the KV of {counted(len(nameless), 'request')} of no known tenant was read")
    unknown_bytes = sum(each["token_count"] for each in summary["findings"] if each["kind"] == CORRUPT_READ)
    exposed_keys = {key_id_in(each["tenant"]) for each in exposed if each["tenant"] and each["request_numbers"]}
    rows = []
    for tenant in sorted(
        {*own, *logged, *read, *earlier.tenants, *[None] * bool(unknown_bytes)}, key=lambda each: (each is None, each)
    ):
        disclosures = [each for each in read[tenant] if each["request_numbers"]]
        clearance = clearing.of_tenant(own[tenant]) if tenant is not None and own[tenant] else Clearance([], [])
        doubts = [*clearance.doubts[:_MAX_DOUBTS], *for_everyone]
        if not disclosures and (tenant in earlier.tenants or (earlier.anyone and own[tenant])):
            doubts.append("it may have sent text that was read, or could have been, in a request that is not here")
        if tenant and (key := key_id_in(tenant)) and exposed_keys - {key, None}:
            doubts.append("it may be a credential that was exposed, and digested under another key there")
        if tenant is None:
            status, why = UNATTRIBUTED, "requests whose tenant is not known, and bytes whose writer is not"
        elif disclosures:
            status, why = EXPOSED, "another request read some of its prompts or answers"
        elif not own[tenant] and tenant not in earlier.tenants:
            status, why = UNOBSERVED, "none of its requests is in the capture"
        elif doubts:
            status, why = POSSIBLY_EXPOSED, "; ".join(doubts)
        else:
            status, why = RULED_OUT, _why_ruled_out(clearance)
        if status == EXPOSED and doubts:
            why += f", and more may have been read: {'; '.join(doubts)}"
        counted_once = distinct_reads(read[tenant], by_id)
        readers = {
            kind: {each["response"] for each in findings[tenant] if each["kind"] == kind} for kind in (FOREIGN, TAINTED)
        }
        rows.append(
            {
                "tenant": tenant,
                "status": status,
                "requests": len({each["response"] for each in own[tenant]}),
                "requests_exposed": len(
                    {responses[number] for each in disclosures for number in each["request_numbers"]}
                ),
                **{
                    kind: sum(each[kind] for each in counted_once)
                    for kind in ("private_tokens", "shared_tokens", "common_tokens")
                },
                "unknown_tokens": unknown_bytes * (tenant is None),
                "read_by": sorted(
                    {each["reader_tenant"] for each in disclosures}, key=lambda each: (each is None, each)
                ),
                "first_read": min((each["first_read"] for each in disclosures if each["first_read"]), default=None),
                "last_read": max((each["last_read"] for each in disclosures if each["last_read"]), default=None),
                "requests_reading_others": len(readers[FOREIGN]),
                "requests_served_tainted": len(readers[TAINTED]),
                "why": why,
                "observed": [list(span) for span in clearance.spans] if status == RULED_OUT else [],
            }
        )
    _doubt_behind_stand_ins(rows)
    return sorted(rows, key=lambda row: STATUSES.index(row["status"]))
