"""Whom to notify: one status for each tenant."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.coverage.clearing import STORED, UNCOMPARED, Clearance
from kvforensics.analysis.loading.attribution import Attribution
from kvforensics.analysis.results import JsonFields
from kvforensics.analysis.tenants.earlier_senders import PossibleSenders, senders_of_exposed, senders_of_unobserved
from kvforensics.analysis.tenants.exposure import Exposure, disclosed_requests, distinct_reads, exposures, foreign_reads
from kvforensics.check.results import CORRUPT_READ, FOREIGN, TAINTED
from kvforensics.events.credentials import key_id_in
from kvforensics.events.model import Record
from kvforensics.gateway.columns import normalize
from kvforensics.store.spans import Span, in_words
from kvforensics.text import counted

EXPOSED = "exposed"
POSSIBLY_EXPOSED = "possibly exposed"
CONTAINED = "contained"
RULED_OUT = "ruled out"
UNOBSERVED = "unobserved"
UNATTRIBUTED = "unattributed"
STATUSES = (EXPOSED, POSSIBLY_EXPOSED, CONTAINED, RULED_OUT, UNOBSERVED, UNATTRIBUTED)

_MAX_DOUBTS = 4
_READ_AND_CONTAINED = "another request read some of its prompts or answers, and the guard stopped it in time"
# What gateways, templates and spreadsheets write for a tenant that they do not know, without case and punctuation.
_PLACEHOLDER = re.compile(
    r"|null|none|nil|na|nan|undefined|unknown|anon|anonymous|unauthenticated|notset|unset|novalue|empty|blank|missing"
    r"|default|defaultuserid|ref|value|objectobject"
)
_T = TypeVar("_T")


@dataclass
class TenantStatus(JsonFields):
    tenant: str | None
    status: str
    requests: int
    requests_exposed: int
    private_tokens: int
    shared_tokens: int
    common_tokens: int
    unknown_tokens: int
    read_by: list[str | None]
    first_read: float | None
    last_read: float | None
    requests_reading_others: int
    requests_served_tainted: int
    why: str
    observed: list[Span]  # the times for which it is ruled out, or contained
    requests_contained: int  # read only by contained responses, and not among `requests_exposed`
    requests_served_wrong: int  # answers that were computed from wrong KV, and that the guard did not contain

    @property
    def both_facts(self) -> str:
        """The status is of the tenant's own data. By itself, "ruled out" would be read as unharmed."""
        if not self.requests_served_wrong or self.tenant is None:
            return self.status
        return f"{self.status}, {'but' if self.status in (RULED_OUT, CONTAINED) else 'and'} served wrong KV"

    @property
    def must_be_told(self) -> bool:
        return self.tenant is not None and (
            self.status in (EXPOSED, POSSIBLY_EXPOSED) or self.requests_served_wrong > 0
        )

    def cast_doubt(self, why: str) -> None:
        """Turn `ruled out` or `contained` into `possibly exposed`."""
        if self.status in (RULED_OUT, CONTAINED):
            self.why = why if self.status == RULED_OUT else f"{_READ_AND_CONTAINED}, but {why}"
            self.status = POSSIBLY_EXPOSED
            self.observed = []

    def to_dict(self) -> Record:
        return super().to_dict() | {"observed": [list(span) for span in self.observed]}


_cache: WeakKeyDictionary[Analysis, list[TenantStatus]] = WeakKeyDictionary()


def tenant_statuses(analysis: Analysis) -> list[TenantStatus]:
    """The most urgent come first. The result is cached."""
    if analysis not in _cache:
        earlier = senders_of_exposed(analysis) | senders_of_unobserved(analysis)
        _cache[analysis] = _statuses(analysis, exposures(analysis), earlier)
    return _cache[analysis]


def untraced_statuses(analysis: Analysis) -> list[TenantStatus]:
    """A quick `tenant_statuses` for very many findings. It ignores shared prefixes, so it rules nobody out."""
    exposed = []
    for finding, number in foreign_reads(analysis):
        writer = analysis.index.requests[number]
        exposure = Exposure(
            finding=finding.id,
            tenant=writer.tenant,
            writer=writer,
            writer_tokens=finding.token_count,
            texts=[],
            private_tokens=finding.token_count,
            shared_tokens=0,
            common_tokens=0,
            reader=finding.reader.request,
            reader_tenant=finding.reader.tenant,
            first_read=finding.first_read.time,
            last_read=finding.last_read.time,
            contained=finding.contained,
        )
        exposed.append(exposure)
    rows = _statuses(analysis, exposed, PossibleSenders())
    for row in rows:
        row.cast_doubt("the findings are too many to trace here who else had sent the same text")
    return rows


def _statuses(analysis: Analysis, exposed: list[Exposure], earlier: PossibleSenders) -> list[TenantStatus]:
    evidence = _TenantEvidence(analysis, exposed, earlier)
    rows = [evidence.status(tenant) for tenant in _sorted_names(evidence.tenants())]
    _doubt_if_unnamed_at_risk(rows)
    _doubt_if_namesake_at_risk(rows)
    if analysis.attribution:
        _doubt_if_log_disagrees(rows, analysis.attribution)
    return sorted(rows, key=lambda row: STATUSES.index(row.status))


class _TenantEvidence:
    """A capture's requests, exposures and findings, grouped by tenant."""

    def __init__(self, analysis: Analysis, exposed: list[Exposure], earlier: PossibleSenders) -> None:
        findings = analysis.summary.findings
        disclosures = [exposure for exposure in exposed if exposure.is_disclosure]
        self._analysis = analysis
        self._earlier = earlier
        self._requests = _group(analysis.requests, lambda request: request.tenant)
        self._exposures = _group(distinct_reads(analysis, exposed), lambda exposure: exposure.tenant)
        self._disclosures = _group(disclosures, lambda exposure: exposure.tenant)
        self._findings = _group(findings, lambda finding: finding.reader.tenant)
        self._unknown_tokens = sum(finding.token_count for finding in findings if finding.kind == CORRUPT_READ)
        self._exposed_key_ids = {key_id_in(exposure.tenant) for exposure in disclosures if exposure.tenant}
        unnamed = disclosed_requests(self._disclosures[None])
        self._unjoined_senders: set[str] = set()
        if attribution := analysis.attribution:
            arrivals = {analysis.index.requests[number].arrived for number in unnamed}
            self._unjoined_senders = attribution.possible_senders(arrivals)
        self._read_without_tenant = {analysis.index.requests[number].request for number in unnamed}

    def tenants(self) -> set[str | None]:
        tenants = {*self._requests, *self._exposures, *self._earlier.tenants}
        if self._analysis.attribution:
            tenants |= self._analysis.attribution.tenants
        if self._unknown_tokens:
            tenants.add(None)
        return tenants

    def status(self, tenant: str | None) -> TenantStatus:
        status, why, observed = self._decide(tenant)
        disclosures = self._disclosures[tenant]
        reads = self._exposures[tenant]
        requests = self._analysis.index.requests
        delivered = [exposure for exposure in disclosures if not exposure.contained]
        contained = [exposure for exposure in disclosures if exposure.contained]
        exposed = {requests[number].response for number in disclosed_requests(delivered)}
        return TenantStatus(
            tenant=tenant,
            status=status,
            requests=len({request.response for request in self._requests[tenant]}),
            requests_exposed=len(exposed),
            private_tokens=sum(exposure.private_tokens for exposure in reads),
            shared_tokens=sum(exposure.shared_tokens for exposure in reads),
            common_tokens=sum(exposure.common_tokens for exposure in reads),
            unknown_tokens=self._unknown_tokens if tenant is None else 0,
            read_by=_sorted_names({exposure.reader_tenant for exposure in disclosures}),
            first_read=min((exposure.first_read for exposure in disclosures if exposure.first_read), default=None),
            last_read=max((exposure.last_read for exposure in disclosures if exposure.last_read), default=None),
            requests_reading_others=self._responses_with(tenant, FOREIGN),
            requests_served_tainted=self._responses_with(tenant, TAINTED),
            why=why,
            observed=observed,
            requests_contained=len({requests[number].response for number in disclosed_requests(contained)} - exposed),
            requests_served_wrong=len({each.response for each in self._findings[tenant] if not each.contained}),
        )

    def _responses_with(self, tenant: str | None, kind: str) -> int:
        return len({finding.response for finding in self._findings[tenant] if finding.kind == kind})

    def _decide(self, tenant: str | None) -> tuple[str, str, list[Span]]:
        """The status, its reason, and the times for which the tenant is ruled out or contained."""
        if tenant is None:
            return UNATTRIBUTED, "requests whose tenant is not known, and bytes whose writer is not", []
        requests = self._requests[tenant]
        clearance = self._analysis.clearing.of_tenant(requests) if requests else Clearance([], [])
        doubts = "; ".join(self._doubts(tenant, clearance))
        if self._is_exposed(tenant):
            more = f", and more may have been read: {doubts}" if doubts else ""
            return EXPOSED, f"another request read some of its prompts or answers{more}", []
        if self._disclosures[tenant] and doubts:
            return POSSIBLY_EXPOSED, f"{_READ_AND_CONTAINED}, but more may have been read: {doubts}", []
        if self._disclosures[tenant]:
            why = f"{_READ_AND_CONTAINED}: nothing computed from them reached a client"
            return CONTAINED, why + _limits(clearance), list(clearance.spans)
        if not requests and tenant not in self._earlier.tenants and tenant not in self._unjoined_senders:
            unknown = "no request in the capture is known to be its own, but some have no tenant"
            return UNOBSERVED, unknown if self._requests[None] else "none of its requests is in the capture", []
        if doubts:
            return POSSIBLY_EXPOSED, doubts, []
        return RULED_OUT, _why_ruled_out(clearance), list(clearance.spans)

    def _is_exposed(self, tenant: str) -> bool:
        return not all(exposure.contained for exposure in self._disclosures[tenant])

    def _doubts(self, tenant: str, clearance: Clearance) -> list[str]:
        doubts = list(clearance.doubts[:_MAX_DOUBTS])
        if self._read_without_tenant:
            doubts.append(f"the KV of {counted(len(self._read_without_tenant), 'request')} of no known tenant was read")
        may_be_sender = tenant in self._earlier.tenants or (self._earlier.anyone and self._requests[tenant])
        if may_be_sender and not self._is_exposed(tenant):
            doubts.append("it may have sent text that was read, or could have been, in a request that is not here")
        if clearance.uncompared and self._disclosures[tenant] and not self._is_exposed(tenant):
            doubts.append(UNCOMPARED)
        key_id = key_id_in(tenant)
        if key_id and self._exposed_key_ids - {key_id, None}:
            doubts.append("it may be a credential that was exposed, and digested under another key there")
        return doubts


def _group(items: Iterable[_T], tenant_of: Callable[[_T], str | None]) -> dict[str | None, list[_T]]:
    groups = defaultdict(list)
    for item in items:
        groups[tenant_of(item)].append(item)
    return groups


def _sorted_names(tenants: Iterable[str | None]) -> list[str | None]:
    return sorted(tenants, key=lambda tenant: (tenant is None, tenant))


def _why_ruled_out(clearance: Clearance) -> str:
    why = "every read that could have met its KV is accounted for, and none disclosed its text"
    if clearance.uncompared:
        why = f"every read that could have met its KV is accounted for, and none did; {UNCOMPARED}"
    return why + _limits(clearance)


def _limits(clearance: Clearance) -> str:
    why = ""
    if clearance.spans:
        why += f"; this holds {in_words(clearance.spans)}"
    if clearance.earlier:
        why += f"; {clearance.earlier:,} of its requests began earlier, and that time is not covered"
    if clearance.elsewhere:
        why += "; this is of the servers that recorded its requests, and another was not observed all that time"
    if clearance.stored:
        why += f"; {STORED}"
    return why


def _at_risk(rows: list[TenantStatus]) -> dict[str, set[str]]:
    """For each status that clears a tenant, the tenants whose requests must not be its own."""
    harmed = {row.tenant for row in rows if row.tenant and row.status in (EXPOSED, POSSIBLY_EXPOSED)}
    contained = {row.tenant for row in rows if row.tenant and row.status == CONTAINED}
    return {CONTAINED: harmed, RULED_OUT: harmed | contained}


def _doubt_if_unnamed_at_risk(rows: list[TenantStatus]) -> None:
    """A credential's digest, or a placeholder such as "null", may really be any of the named tenants."""
    why = "a request that was or may have been read has no tenant's name, and could be one of its own"
    for status, at_risk in _at_risk(rows).items():
        has_placeholder = any(_PLACEHOLDER.fullmatch(normalize(tenant)) for tenant in at_risk)
        has_credential = any(map(key_id_in, at_risk))
        for row in rows:
            if row.status == status and (has_placeholder or (has_credential and not key_id_in(row.tenant or ""))):
                row.cast_doubt(why)


def _doubt_if_namesake_at_risk(rows: list[TenantStatus]) -> None:
    """`ACME` and `acme` may be two tenants, or one."""

    def folded(tenant: str) -> str:
        return unicodedata.normalize("NFKC", tenant).casefold()

    at_risk = {status: set(map(folded, tenants)) for status, tenants in _at_risk(rows).items()}
    for row in rows:
        if row.tenant and folded(row.tenant) in at_risk.get(row.status, ()):
            row.cast_doubt("a request that was or may have been read has its name, spelled in another way")


def _doubt_if_log_disagrees(rows: list[TenantStatus], attribution: Attribution) -> None:
    """The capture's tenant counts. But if the log is right, a tenant has requests that are in another's row."""
    at_risk = _at_risk(rows)
    for row in rows:
        if row.tenant and at_risk.get(row.status, set()) & attribution.also_logged_as(row.tenant):
            row.cast_doubt("the gateway's log gives it requests of another tenant, whose KV was or may have been read")
