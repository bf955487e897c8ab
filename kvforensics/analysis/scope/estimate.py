"""How far an incident went: a trigger, applied to the weeks of a gateway's log."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.loading.attribution import other_names_note
from kvforensics.analysis.scope import reach
from kvforensics.analysis.scope.alignment import Alignment, as_in_capture, response_names, same_tenants
from kvforensics.analysis.scope.trigger import TriggerResult
from kvforensics.check.results import FOREIGN
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.events.request_ids import spellings
from kvforensics.events.runs import Array
from kvforensics.gateway import values
from kvforensics.gateway.log import refuse_unreadable, require, shared_ids
from kvforensics.gateway.where import select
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
    where: str  # the condition for likely responses
    widest: str  # the condition for possible ones
    only: str  # the condition for rows that reached this deployment
    restarts: list[float]
    pool_size: int | None
    time_zone: str | None
    is_from_trigger: bool  # the conditions name the capture's tenants, and not the log's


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


def suspect_conditions(where: str | None, trigger: TriggerResult | None) -> tuple[str, str]:
    """The conditions for likely and for possible responses. The user's own comes before the trigger."""
    if where is not None:
        return where, where
    if trigger is None or not trigger.affected:
        lack = "without a capture" if trigger is None else "as the capture has no affected request,"
        raise BadInput(f'{lack} there is no trigger; say which requests to suspect: --where "prompt_tokens > 100000"')
    return trigger.where or "false", trigger.widest


def parse_restart(typed: str, time_zone: str | None) -> float:
    moment = values.moment(typed, time_zone)
    if ":" not in typed and not re.fullmatch(r"\d{10,}(\.\d*)?", typed):
        raise BadInput(f"a restart needs its time of day, or that day's requests fall on the wrong side: not {typed!r}")
    return moment


def estimate_scope(log: pd.DataFrame, analysis: Analysis | None, query: ScopeQuery) -> ScopeEstimate:
    notes = prepare_log(log)
    capture_names = _align(log, analysis, query, notes) if analysis else {}
    named = log.assign(tenant=as_in_capture(log["tenant"], capture_names)) if query.is_from_trigger else log
    likely = select(named, query.where, notes, query.time_zone)
    possible = select(named, query.widest, notes, query.time_zone)
    in_deployment = select(log, query.only, notes, query.time_zone)
    # A row that an empty cell leaves undecided is kept, and is possible but not likely.
    kept = in_deployment.fillna(True).to_numpy(bool)
    if not kept.any():
        raise BadInput(f"no row of the log meets --only {query.only!r}; check its spelling")
    is_likely = (likely & in_deployment).fillna(False).to_numpy(bool)[kept]
    suspect = (likely | possible).fillna(True).to_numpy(bool)[kept]
    absent = {name: dtype for name, dtype in _RESPONSE_COLUMNS.items() if name not in log}
    rows = log.assign(**{name: pd.Series(index=log.index, dtype=dtype) for name, dtype in absent.items()})[kept]

    if same := same_tenants(log["tenant"], capture_names):
        rows = rows.assign(tenant=rows["tenant"].replace(same))
        notes.append(other_names_note(same))

    proved = np.zeros(len(rows), bool)
    victims = np.zeros(len(rows), bool)
    if analysis:
        proved, verified = _match_rows(analysis, rows)
        victims = _victim_rows(analysis, rows)
        notes += _disagreements(analysis, suspect, proved, verified)
        suspect = (suspect & ~verified) | proved

    responses = rows[list(_RESPONSE_COLUMNS)].assign(
        estimate=np.where(is_likely, "likely", "possible"), row=rows.index + 1
    )
    responses = responses[suspect & ~proved].sort_values(["estimate", "time"], kind="stable", ignore_index=True)
    reached = reach.in_reach(rows, suspect, query.restarts) | victims
    recent = reach.recent(rows, suspect, query.pool_size or _pool_size(analysis))
    return ScopeEstimate(
        trigger=query.trigger,
        where=query.where,
        widest=query.widest,
        rows=len(rows),
        notes=list(dict.fromkeys(notes + _assumptions(rows, len(log), query.restarts))),
        proved=_proved_table(analysis),
        estimated_responses=responses[["estimate", "row", *_RESPONSE_COLUMNS]],
        estimated_tenants=reach.tenant_table(rows, reached, recent),
    )


def prepare_log(log: pd.DataFrame) -> list[str]:
    """Refuses one that no estimate can be made from. Returns what was assumed of it."""
    if not len(log):
        raise BadInput("the log has a header and no rows; give one that covers the incident")
    require(log, "tenant")
    refuse_unreadable(log, "time", "ended", "gateway_id", "request")
    # Gateways write 0 for a stream that broke off before its usage was sent.
    if "prompt_tokens" in log and (zero := log["prompt_tokens"].eq(0).fillna(False)).any():
        log.loc[zero, log.columns.intersection(["prompt_tokens", "output_tokens"])] = pd.NA
        log.attrs["notes"].append(f"rows with 0 prompt tokens, taken to be of unknown length: {zero.sum():,}")
    return [*log.attrs["notes"], *log.attrs["time_notes"], *log.attrs["problems"].values()]


def _align(log: pd.DataFrame, analysis: Analysis, query: ScopeQuery, notes: list[str]) -> dict[str, set[str]]:
    """Corrects the log's times if it names no zone. Returns the capture's tenants for the log's other names."""
    alignment = Alignment(log, analysis)
    offset = alignment.zone_offset()
    ahead = f"the log's times are {offset / 3600:+g} h from the capture's, by the request ids that both have"
    zone_notes = {values.zone_note(header) for header in log.attrs["sources"].values()}.intersection(notes)
    if offset and zone_notes:
        if query.restarts:  # a change of clocks could put a request on the wrong side of one
            raise BadInput(f"{ahead}; with --restart, give the log's zone too, such as --time-zone Europe/Berlin")
        for name in log.columns.intersection(["time", "ended"]):
            log[name] -= pd.Timedelta(seconds=offset)
        notes[:] = [note for note in notes if note not in zone_notes]
        notes.append(f"{ahead}, and were moved to UTC by that; if its clocks changed meanwhile, give --time-zone")
    elif offset:
        notes.append(f"{ahead}, so its rows may not match; check --time-zone, and both clocks")
    elif count := len(alignment.rows_at_other_times()):
        notes.append(
            f"rows with an id of the capture but another time, taken for other requests: {count:,}; "
            "if ids are not reused, check --time-zone, and both clocks"
        )
    return alignment.capture_names()


def _pool_size(analysis: Analysis | None) -> int:
    """The slots of all pools together. The ranks of a server hold the same tokens, so they count once."""
    if analysis is None:
        return 0
    return sum({analysis.index.pool_key(pool.pool): pool.slots for pool in analysis.summary.coverage.pools}.values())


def _proved_table(analysis: Analysis | None) -> pd.DataFrame:
    rows = []
    for finding in analysis.summary.findings if analysis else ():
        writer = (finding.writer.request, finding.writer.tenant) if finding.writer else (None, None)
        reader = (finding.reader.request, finding.reader.tenant)
        rows.append((finding.id, finding.kind, *reader, *writer, finding.contained))
    return pd.DataFrame(rows, columns=["id", "kind", "reader", "reader_tenant", "writer", "writer_tenant", "contained"])


def _match_rows(analysis: Analysis, rows: pd.DataFrame) -> tuple[Array, Array]:
    """Masks of the rows whose response read wrong KV, and of those whose every read was verified.

    Ids get reused, so a row matches only if no other row with its id can have run at that time.
    """
    index = analysis.index
    affected = {finding.response for finding in analysis.summary.findings}
    names = response_names(analysis)
    ids = shared_ids(rows.reset_index(drop=True), set().union(*names.values()))
    rows_by_id = ids.groupby(ids).groups
    first, last = reach.lifetimes(rows)
    proved, verified, in_doubt = np.zeros((3, len(rows)), bool)
    for response, members in index.responses.items():
        matches = np.array([row for name in names[response] for row in rows_by_id.get(name, ())], np.int64)
        if arrived := members[0].arrived:
            matches = matches[(first[matches] <= arrived) & (arrived <= last[matches])]
        if len(matches) != 1:
            continue
        if response in affected:
            proved[matches] = True
        elif analysis.clearing.verified(members):
            verified[matches] = True
        else:
            in_doubt[matches] = True
    return proved, verified & ~proved & ~in_doubt


def _victim_rows(analysis: Analysis, rows: pd.DataFrame) -> Array:
    """A mask of the rows whose KV the capture proves was read, whether or not the log has the reader's row."""
    index = analysis.index
    names: set[str] = set()
    for finding in analysis.summary.findings:
        if finding.kind == FOREIGN and finding.writer_number:
            names.update(index.ids(index.requests[finding.writer_number]))
    return rows.index.isin(shared_ids(rows, set(spellings(*names))).index)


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
