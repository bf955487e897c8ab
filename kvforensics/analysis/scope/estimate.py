"""How far an incident went: a trigger, applied to the weeks of a gateway's log."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.alignment import Alignment
from kvforensics.analysis.loading.attribution import Attribution
from kvforensics.analysis.loading.tenant_names import TenantNames
from kvforensics.analysis.results import Party
from kvforensics.analysis.scope import reach
from kvforensics.analysis.scope.trigger import TriggerResult
from kvforensics.check.results import FOREIGN
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.events.request_ids import spellings
from kvforensics.events.runs import Array
from kvforensics.gateway import values
from kvforensics.gateway.log import GatewayLog
from kvforensics.gateway.where import select
from kvforensics.store.spans import Span
from kvforensics.text import counted

_RESPONSE_COLUMNS = {
    "gateway_id": "string",
    "request": "string",
    "tenant": "string",
    "time": "datetime64[us, UTC]",
    "prompt_tokens": "Int64",
}


@dataclass(frozen=True)
class ScopeQuery:
    trigger: TriggerResult | None  # None without a capture
    where: str | None = None  # the user's own condition, which comes before the trigger
    only: str = "true"  # the condition for rows that reached this deployment
    restarts: list[float] = field(default_factory=list)
    pool_size: int | None = None
    time_zone: str | None = None

    def __post_init__(self) -> None:
        if self.where is None and not (self.trigger and self.trigger.affected):
            lack = "as the capture has no affected request," if self.trigger else "without a capture"
            example = '--where "prompt_tokens > 100000"'
            raise BadInput(f"{lack} there is no trigger; say which requests to suspect: {example}")
        if self.pool_size is not None and self.pool_size < 1:
            raise BadInput(f"the pool size is a number of slots, not {self.pool_size}")

    @property
    def conditions(self) -> tuple[str, str]:
        """For likely responses, and for possible ones."""
        if self.where is not None:
            return self.where, self.where
        assert self.trigger
        return self.trigger.where or "false", self.trigger.widest


@dataclass(frozen=True, repr=False, eq=False)
class ScopeEstimate:
    """What a capture proves and what a log suggests, in separate tables."""

    trigger: TriggerResult | None
    where: str
    widest: str
    rows: int
    notes: list[str]
    proved: pd.DataFrame
    estimated_responses: pd.DataFrame
    estimated_tenants: pd.DataFrame

    @property
    def likely(self) -> pd.DataFrame:
        """The responses that were likely affected, earliest first."""
        return self.estimated_responses[self.estimated_responses["estimate"] == "likely"]

    @property
    def likely_span(self) -> Span | None:
        times = self.likely["time"].dropna()
        return Span(times.min().timestamp(), times.max().timestamp()) if len(times) else None

    @property
    def possible_count(self) -> int:
        return len(self.estimated_responses) - len(self.likely)

    @property
    def tenants_in_reach(self) -> pd.DataFrame:
        return self.estimated_tenants[self.estimated_tenants["estimate"] != reach.OUT_OF_REACH]

    def to_dict(self) -> Record:
        """What `scope --json` prints."""
        return {
            "schema": 1,
            "trigger": self.trigger.to_dict() if self.trigger else None,
            "where": self.where,
            "widest": self.widest,
            "rows": self.rows,
            "notes": list(self.notes),
            "proved": _records(self.proved),
            "estimated": {"responses": _records(self.estimated_responses), "tenants": _records(self.estimated_tenants)},
        }


def parse_restart(typed: str, time_zone: str | None) -> float:
    moment = values.moment(typed, time_zone)
    if ":" not in typed and not re.fullmatch(r"\d{10,}(\.\d*)?", typed):
        raise BadInput(f"a restart needs its time of day, or that day's requests fall on the wrong side: not {typed!r}")
    return moment


def estimate_scope(log: GatewayLog, analysis: Analysis | None, query: ScopeQuery) -> ScopeEstimate:
    log = prepare_log(log)
    attribution = Attribution(log, analysis.streams) if analysis else None
    alignment = attribution.alignment if attribution else None
    log = alignment.log if alignment else log
    names = attribution.tenant_names() if attribution else TenantNames((), set(), set())
    notes = log.all_notes + (_clock_notes(alignment, query) if alignment else [])
    where, widest = query.conditions
    named = _with_capture_names(log, names) if query.where is None else log
    likely = select(named, where, notes, query.time_zone)
    possible = select(named, widest, notes, query.time_zone)
    in_deployment = select(log, query.only, notes, query.time_zone)
    # A row that an empty cell leaves undecided is kept, and is possible but not likely.
    kept = in_deployment.fillna(True).to_numpy(bool)
    if not kept.any():
        raise BadInput(f"no row of the log meets --only {query.only!r}; check its spelling")
    is_likely = (likely & in_deployment).fillna(False).to_numpy(bool)[kept]
    suspect = (likely | possible).fillna(True).to_numpy(bool)[kept]
    absent = {name: dtype for name, dtype in _RESPONSE_COLUMNS.items() if name not in log.rows}
    rows = log.rows.filter([*_RESPONSE_COLUMNS, "ended", "output_tokens"])[kept]
    rows = rows.assign(**{name: pd.Series(index=rows.index, dtype=dtype) for name, dtype in absent.items()})
    rows = rows.assign(tenant=_renamed(rows["tenant"], names.synonyms()))
    notes += names.notes()

    proved = np.zeros(len(rows), bool)
    victims = np.zeros(len(rows), bool)
    if analysis and alignment:
        proved, verified = _match_rows(analysis, alignment, kept)
        victims = _victim_rows(analysis, log)[kept]
        notes += _disagreements(analysis, suspect, proved, verified)
        suspect = (suspect & ~verified) | proved

    responses = rows[list(_RESPONSE_COLUMNS)].assign(
        estimate=np.where(is_likely, "likely", "possible"), row=rows.index + 1
    )
    responses = responses[suspect & ~proved].sort_values(["estimate", "time"], kind="stable", ignore_index=True)
    reached = reach.in_reach(log.lifetimes.of(kept), suspect, query.restarts) | victims
    recent = reach.recent(rows, suspect, query.pool_size or _pool_size(analysis))
    return ScopeEstimate(
        trigger=query.trigger,
        where=where,
        widest=widest,
        rows=len(rows),
        notes=list(dict.fromkeys(notes + _assumptions(rows, len(kept), query.restarts))),
        proved=_proved_table(analysis, attribution),
        estimated_responses=responses[["estimate", "row", *_RESPONSE_COLUMNS]],
        estimated_tenants=reach.tenant_table(rows, reached, recent),
    )


def prepare_log(log: GatewayLog) -> GatewayLog:
    """Refuses one that no estimate can be made from."""
    rows = log.rows
    if not len(rows):
        raise BadInput("the log has a header and no rows; give one that covers the incident")
    log.require("tenant")
    log.refuse_unreadable("time", "ended", "gateway_id", "request")
    # Gateways write 0 for a stream that broke off before its usage was sent.
    if "prompt_tokens" in rows and (zero := rows["prompt_tokens"].eq(0).fillna(False)).any():
        counts = {name: rows[name].mask(zero) for name in ("prompt_tokens", "output_tokens") if name in rows}
        note = f"rows with 0 prompt tokens, taken to be of unknown length: {zero.sum():,}"
        return replace(log, rows=rows.assign(**counts), notes=[*log.notes, note])
    return log


def _clock_notes(alignment: Alignment, query: ScopeQuery) -> list[str]:
    hours = alignment.zone_offset / 3600
    ahead = f"the log's times are {hours:+g} h from the capture's, by the request ids that both have"
    if alignment.is_moved and query.restarts:  # a change of clocks could put a request on the wrong side of one
        raise BadInput(f"{ahead}; with --restart, give the log's zone too, such as --time-zone Europe/Berlin")
    if alignment.is_moved:
        return [f"{ahead}, and were moved to UTC by that; if its clocks changed meanwhile, give --time-zone"]
    if hours:
        return [f"{ahead}, so its rows may not match; check --time-zone, and both clocks"]
    if count := alignment.rows_at_other_times:
        return [
            f"rows with an id of the capture but another time, taken for other requests: {count:,}; "
            "if ids are not reused, check --time-zone, and both clocks"
        ]
    return []


def _renamed(tenants: pd.Series, new_names: Mapping[str, str | None]) -> pd.Series:
    return tenants.mask(tenants.isin(list(new_names)), tenants.map(new_names).astype(tenants.dtype))


def _with_capture_names(log: GatewayLog, names: TenantNames) -> GatewayLog:
    """For a trigger, which names the capture's tenants. A name that stands for several of them becomes empty."""
    tenants = {name: names.in_capture(name) for name in names.by_log_name}
    only = {name: None if others else tenant for name, (tenant, *others) in tenants.items()}
    return log.with_rows(log.rows.assign(tenant=_renamed(log.rows["tenant"], only)))


def _pool_size(analysis: Analysis | None) -> int:
    """The slots of all pools together. The ranks of a server hold the same tokens, so they count once."""
    if analysis is None:
        return 0
    return sum({analysis.index.pool_key(pool.pool): pool.slots for pool in analysis.summary.coverage.pools}.values())


def _proved_table(analysis: Analysis | None, attribution: Attribution | None) -> pd.DataFrame:
    def named(party: Party | None, number: int | None) -> tuple[str | None, str | None]:
        """With the log's tenant, where the capture has none."""
        if party is None:
            return None, None
        if party.tenant is None and number and analysis and attribution:
            request = analysis.index.requests[number]
            logged = attribution.logged_tenants(analysis.index.ids(request), request.arrived)
            return party.request, logged.pop() if len(logged) == 1 else None
        return party.request, party.tenant

    rows = []
    for finding in analysis.summary.findings if analysis else ():
        reader = named(finding.reader, finding.reader_number)
        writer = named(finding.writer, finding.writer_number)
        rows.append((finding.id, finding.kind, *reader, *writer, finding.contained))
    return pd.DataFrame(rows, columns=["id", "kind", "reader", "reader_tenant", "writer", "writer_tenant", "contained"])


def _match_rows(analysis: Analysis, alignment: Alignment, kept: Array) -> tuple[Array, Array]:
    """Masks of the kept rows whose response read wrong KV, and of those whose every read was verified.

    Ids get reused, so a row matches only if no other row with its id can have run at that time.
    """
    affected = {finding.response for finding in analysis.summary.findings}
    proved, verified, in_doubt = np.zeros((3, len(kept)), bool)
    for response, members in analysis.index.responses.items():
        rows = alignment.rows_with_id(analysis.index.response_ids(response))
        matches = [row for row in alignment.on_time(rows, members[0].arrived) if kept[row]]
        if len(matches) != 1:
            continue
        if response in affected:
            proved[matches] = True
        elif analysis.clearing.verified(members):
            verified[matches] = True
        else:
            in_doubt[matches] = True
    return proved[kept], (verified & ~proved & ~in_doubt)[kept]


def _victim_rows(analysis: Analysis, log: GatewayLog) -> Array:
    """A mask of the rows whose KV the capture proves was read, whether or not the log has the reader's row."""
    index = analysis.index
    names: set[str] = set()
    for finding in analysis.summary.findings:
        if finding.kind == FOREIGN and finding.writer_number:
            names.update(index.ids(index.requests[finding.writer_number]))
    return log.rows.index.isin(log.shared_ids(set(spellings(*names))).index)


def _disagreements(analysis: Analysis, suspect: Array, proved: Array, verified: Array) -> list[str]:
    """Notes on where the capture contradicts the condition or the log."""
    notes = []
    if cleared := np.count_nonzero(verified & suspect):
        notes.append(f"rows that meet the condition, but whose every read the capture verified: {cleared:,}")
    if missed := int(np.count_nonzero(proved & ~suspect)):
        notes.append(f"the condition misses {counted(missed, 'response')} that the capture proves: widen it")
    if analysis.summary.guard:
        notes.append("the log does not say what the guard contained, so the estimate takes every response as delivered")
    unlisted = len({finding.response for finding in analysis.summary.findings}) - np.count_nonzero(proved)
    if unlisted > 0:
        notes.append(f"affected responses that the capture proves, and the log has no row for: {unlisted:,}")
    return notes


def _assumptions(rows: pd.DataFrame, log_length: int, restarts: list[float]) -> list[str]:
    notes = []
    known_times = rows.filter(["time", "ended"]).notna().sum(axis=1)
    if left_out := log_length - len(rows):
        notes.append(f"rows that --only leaves out: {left_out:,}")
    if undated := (known_times == 0).sum():
        notes.append(f"rows without a time, which may have run at any time: {undated:,}")
    if half_dated := (known_times == 1).sum():
        notes.append(f"rows without both a start and an end, taken to have lasted a day at most: {half_dated:,}")
    if not restarts:
        notes.append("KV is taken to stay until a restart, and none was given: see --restart")
    start = rows["time"].min()
    date = "" if pd.isna(start) else f" ({start:%Y-%m-%d %H:%M} UTC)"
    notes.append(f"tenants served only before the log begins{date} are not listed, and their KV may have stayed too")
    return notes


def _records(table: pd.DataFrame) -> list[Record]:
    """The rows for JSON, with times as Unix seconds and missing values as null."""
    times = {name: values.seconds(table[name]) for name in table.select_dtypes("datetimetz").columns}
    plain = table.assign(**times).astype(object)
    return [dict(zip(plain.columns, row, strict=True)) for row in plain.where(plain.notna(), None).to_numpy().tolist()]
