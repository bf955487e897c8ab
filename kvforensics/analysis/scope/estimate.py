"""How far an incident went: a trigger, applied to the weeks of a gateway's log."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from kvforensics.analysis.scope import reach
from kvforensics.analysis.scope.trigger import trigger
from kvforensics.analysis.views import scope as scope_story
from kvforensics.analysis.views.wording import counted
from kvforensics.check.results import FOREIGN
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.events.request_ids import spellings
from kvforensics.events.runs import Array
from kvforensics.gateway import values
from kvforensics.gateway.log import read_log, refuse_unreadable, require
from kvforensics.gateway.where import select

if TYPE_CHECKING:
    from kvforensics.analysis.capture import Capture

_SHOWN = {
    "gateway_id": "string",
    "request": "string",
    "tenant": "string",
    "time": "datetime64[us, UTC]",
    "prompt_tokens": "Int64",
}
_PROVED = ["id", "kind", "reader", "reader_tenant", "writer", "writer_tenant"]


@dataclass(frozen=True, repr=False, eq=False)
class Scope:
    """What a capture proves and what a log suggests, in tables of their own."""

    proved: pd.DataFrame
    estimated_responses: pd.DataFrame
    estimated_tenants: pd.DataFrame
    _basis: Record

    def to_dict(self) -> Record:
        """What `scope --json` prints."""
        estimated = {"responses": _records(self.estimated_responses), "tenants": _records(self.estimated_tenants)}
        return {"schema": 1, **copy.deepcopy(self._basis), "proved": _records(self.proved), "estimated": estimated}

    def __repr__(self) -> str:
        return scope_story.tell(self._basis, self.proved, self.estimated_responses, self.estimated_tenants)

    def _repr_html_(self) -> str:
        return scope_story.show(self._basis, self.proved, self.estimated_responses, self.estimated_tenants)


def scope(
    log: str | os.PathLike[str],
    capture: "Capture | None" = None,
    *,
    where: str | None = None,
    only: str | None = None,
    restarts: Iterable[str | datetime] = (),
    pool_size: int | None = None,
    columns: Mapping[str, str] | None = None,
    time_zone: str | None = None,
    date_order: str | None = None,
) -> Scope:
    """The responses in `log` that meet `where`, or else the capture's trigger, and the tenants that they could read."""
    found = trigger(capture) if capture is not None else None
    likely_if, possible_if = _conditions(where, found)
    if pool_size is not None and pool_size < 1:
        raise BadInput(f"the pool size is a number of slots, not {pool_size}")
    emptied = [_restart(str(each), time_zone) for each in ([restarts] if isinstance(restarts, str) else restarts)]
    rows = _usable(read_log(log, columns, time_zone=time_zone, date_order=date_order))
    notes = [*rows.attrs["notes"], *rows.attrs["problems"].values()]
    likely, possible, kept = (
        select(rows, condition, notes, time_zone)
        for condition in (likely_if, possible_if, "true" if only is None else only)
    )
    rows = rows.assign(**{name: pd.Series(index=rows.index, dtype=_SHOWN[name]) for name in _SHOWN if name not in rows})
    # What a cell leaves open stays in.
    inside = kept.fillna(True).to_numpy(bool)
    if not inside.any():
        raise BadInput(f"no row of the log meets --only {only!r}; check its spelling")
    sure = (likely & kept).fillna(False).to_numpy(bool)[inside]
    suspect = (likely | possible).fillna(True).to_numpy(bool)[inside]
    rows = rows[inside]
    proved, verified = _rows_in(capture, rows) if capture else (np.zeros(len(rows), bool),) * 2
    if cleared := np.count_nonzero(verified & suspect):
        notes.append(f"rows that meet the condition, but whose every read the capture verified: {cleared:,}")
    suspect = suspect & ~verified
    if unmet := np.count_nonzero(proved & ~suspect):
        notes.append(f"the condition misses {counted(int(unmet), 'response')} that the capture proves: widen it")
    suspect |= proved
    responses = rows[list(_SHOWN)].assign(estimate=np.where(sure, "likely", "possible"), row=rows.index + 1)
    responses = responses[suspect & ~proved].sort_values("estimate", kind="stable", ignore_index=True)
    size = pool_size or _pool_size(capture)
    near = reach.recent(rows, suspect, size) if size else np.zeros(len(rows), bool)
    reached = reach.in_reach(rows, suspect, emptied)
    if capture:
        reached |= _rows_of_victims(capture, rows)
        affected = len({each["response"] for each in capture._summary["findings"]})
        if (unlisted := affected - int(np.count_nonzero(proved))) > 0:
            notes.append(f"affected responses that the capture proves, and the log has no row for: {unlisted:,}")
    basis = {
        "trigger": found,
        "where": likely_if,
        "widest": possible_if,
        "rows": len(rows),
        "notes": list(dict.fromkeys([*notes, *_assumptions(rows, len(inside), emptied)])),
    }
    return Scope(
        capture.findings.reset_index()[_PROVED] if capture else pd.DataFrame(columns=_PROVED),
        responses[["estimate", "row", *_SHOWN]],
        reach.tenants(rows, reached, near),
        basis,
    )


def _conditions(where: str | None, found: Record | None) -> tuple[str, str]:
    if where is not None:
        return where, where
    if found is None or not found["affected"]:
        lack = "without a capture" if found is None else "as the capture has no affected request,"
        raise BadInput(f'{lack} there is no trigger; say which requests to suspect: --where "prompt_tokens > 100000"')
    return found["where"] or "false", found["widest"]


def _restart(typed: str, time_zone: str | None) -> float:
    moment = values.moment(typed, time_zone)
    if ":" not in typed and not re.fullmatch(r"\d{10,}(\.\d*)?", typed):
        raise BadInput(f"a restart needs its time of day, or that day's requests fall on the wrong side: not {typed!r}")
    return moment


def _usable(rows: pd.DataFrame) -> pd.DataFrame:
    if not len(rows):
        raise BadInput("the log has a header and no rows; give one that covers the incident")
    require(rows, "tenant")
    refuse_unreadable(rows, "time", "ended", "gateway_id", "request")
    # Gateways write 0 for a stream that broke off before its usage was sent.
    if "prompt_tokens" in rows and (zero := rows["prompt_tokens"].eq(0).fillna(False)).any():
        rows.loc[zero, rows.columns.intersection(["prompt_tokens", "output_tokens"])] = pd.NA
        rows.attrs["notes"].append(f"rows with 0 prompt tokens, taken to be of unknown length: {zero.sum():,}")
    return rows


def _pool_size(capture: "Capture | None") -> int:
    """The ranks of a server hold the same tokens, so they count once."""
    if capture is None:
        return 0
    pools = capture._summary["coverage"]["pools"]
    return int(sum({capture._ranks.pool_key(each["pool"]): each["slots"] for each in pools}.values()))


def _rows_in(capture: "Capture", rows: pd.DataFrame) -> tuple[Array, Array]:
    """The rows whose response read wrong KV, and those whose response is known to have read none.

    Ids are used again, so a row counts only if no other with its id can have run at that time.
    """
    responses = capture._responses
    wrong = {each["response"] for each in capture._summary["findings"]}
    names = {
        number: spellings(*(name for each in members for name in responses.ids(each)))
        for number, members in responses.all.items()
    }
    ids = rows["request"].fillna(rows["gateway_id"]).reset_index(drop=True)
    ids = ids[ids.isin({name for its in names.values() for name in its})]
    places = ids.groupby(ids).groups
    first, last = reach.lifetimes(rows)
    proved, verified, in_doubt = (np.zeros(len(rows), bool) for _ in range(3))
    for number, members in responses.all.items():
        alike = np.array([place for name in names[number] for place in places.get(name, ())], np.int64)
        if arrived := members[0]["arrived"]:
            alike = alike[(first[alike] <= arrived) & (arrived <= last[alike])]
        if len(alike) != 1:
            continue
        if number in wrong:
            proved[alike] = True
        elif capture._clearing.verified(members):
            verified[alike] = True
        else:
            in_doubt[alike] = True
    return proved, verified & ~proved & ~in_doubt


def _rows_of_victims(capture: "Capture", rows: pd.DataFrame) -> Array:
    """A request that is proved to have been read is in reach, whether or not the log has its reader."""
    responses = capture._responses
    writers = {each["writer_number"] for each in capture._summary["findings"] if each["kind"] == FOREIGN} - {None}
    names = spellings(*(name for number in writers for name in responses.ids(responses.requests[number])))
    return rows["request"].fillna(rows["gateway_id"]).isin(names).to_numpy(bool)


def _assumptions(rows: pd.DataFrame, logged: int, restarts: list[float]) -> list[str]:
    start, undated = rows["time"].min(), int(rows.filter(["time", "ended"]).isna().all(axis=1).sum())
    lone = int((rows.filter(["time", "ended"]).notna().sum(axis=1) == 1).sum())
    since = "the log begins" if pd.isna(start) else f"the log begins ({start:%Y-%m-%d %H:%M} UTC)"
    notes = {
        f"rows that --only leaves out: {logged - len(rows):,}": logged > len(rows),
        f"rows without a time, which may have run at any time: {undated:,}": undated,
        f"rows without both a start and an end, taken to have lasted a day at most: {lone:,}": lone,
        "KV is taken to stay until a restart, and none was given: see --restart": not restarts,
        f"tenants served only before {since} are not listed, and their KV may have stayed too": True,
    }
    return [note for note, applies in notes.items() if applies]


def _records(table: pd.DataFrame) -> list[Record]:
    """With Unix seconds and nulls, as in all our JSON."""
    times = {name: values.seconds(table[name]) for name in table.select_dtypes("datetimetz").columns}
    plain = table.assign(**times).astype(object)
    return [dict(zip(plain.columns, row, strict=True)) for row in plain.where(plain.notna(), None).to_numpy().tolist()]
