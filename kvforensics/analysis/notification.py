"""Whom to notify: one row a tenant."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from kvforensics.analysis.exposure import doubts
from kvforensics.analysis.wording import counted
from kvforensics.check.results import CORRUPT_READ, FOREIGN, TAINTED
from kvforensics.events.model import Record

EXPOSED, POSSIBLY, RULED_OUT, UNOBSERVED, UNATTRIBUTED = STATUSES = (
    *("exposed", "possibly exposed", "ruled out"),
    *("unobserved", "unattributed"),
)


def _grouped(records: Iterable[Record], key: Callable[[Record], str | None]) -> dict[str | None, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[key(record)].append(record)
    return groups


def tenants(requests: list[Record], summary: Record, exposed: list[Record], logged: Iterable[str]) -> list[Record]:
    """The notification table. `logged` are the tenants that a gateway's log has."""
    own, read = _grouped(requests, lambda each: each["tenant"]), _grouped(exposed, lambda each: each["tenant"])
    findings = _grouped(summary["findings"], lambda each: each["reader"]["tenant"])
    reasons = doubts(summary)
    if nameless := {name for each in read.get(None, ()) if each["request_numbers"] for name in each["requests"]}:
        reasons.append(f"the KV of {counted(len(nameless), 'request')} of no known tenant was read")
    unknown_bytes = sum(each["token_count"] for each in summary["findings"] if each["kind"] == CORRUPT_READ)
    rows = []
    for tenant in sorted({*own, *logged, *[None] * bool(unknown_bytes)}, key=lambda each: (each is None, each)):
        disclosures = [each for each in read[tenant] if each["request_numbers"]]
        if tenant is None:
            status, why = UNATTRIBUTED, "requests whose tenant is not known, and bytes whose writer is not"
        elif disclosures:
            status, why = EXPOSED, "another request read some of its prompts or answers"
        elif not own[tenant]:
            status, why = UNOBSERVED, "none of its requests is in the capture"
        else:
            status = POSSIBLY if reasons else RULED_OUT
            why = "; ".join(reasons) or "every read in the capture is accounted for, and none disclosed its text"
        readers = {
            kind: {each["reader"]["request"] for each in findings[tenant] if each["kind"] == kind}
            for kind in (FOREIGN, TAINTED)
        }
        rows.append(
            {
                "tenant": tenant,
                "status": status,
                "requests": len({each["request"] for each in own[tenant]}),
                "requests_exposed": len({name for each in disclosures for name in each["requests"]}),
                **{
                    kind: sum(each[kind] for each in read[tenant])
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
            }
        )
    return sorted(rows, key=lambda row: STATUSES.index(row["status"]))
