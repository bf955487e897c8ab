"""From a gateway's export to a `GatewayLog`."""

import os
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from kvforensics.errors import BadInput
from kvforensics.gateway import durations, values
from kvforensics.gateway.columns import NAMES, candidate_headers, chosen_headers, is_start, quote_all, team_alias_header
from kvforensics.gateway.formats import read_table
from kvforensics.gateway.log import GatewayLog
from kvforensics.gateway.repeats import model_calls, one_per_attempt, without_repeats

_TIMES = ("time", "ended")


def read_log(
    path: str | os.PathLike[str],
    columns: Mapping[str, str] | None = None,
    *,
    time_zone: str | None = None,
    date_order: str | None = None,
) -> GatewayLog:
    """One row for each of the log's, in order. A column that is ambiguous or cannot be read is left out."""
    if date_order not in (None, *values.DATE_ORDERS):
        raise BadInput(f"the date order is dmy or mdy, not {date_order!r}")
    values.zone(time_zone or "UTC")
    notes: list[str] = []
    time_notes: list[str] = []
    try:
        read = read_table(Path(path).expanduser(), columns or {}, notes)
    except BadInput as error:
        raise BadInput(f"cannot read the log {os.fspath(path)!r}: {error}") from error
    headers = list(read.table.columns)
    chosen = chosen_headers(headers, columns or {})
    candidates = candidate_headers(read.table, chosen, notes)
    table = without_repeats(read, [*candidates["request"], *candidates["gateway_id"]], notes)
    table = model_calls(table, candidates["tenant"], notes)
    table = one_per_attempt(table, candidates["request"], notes)
    ours = {}
    sources = {}
    problems = {}
    zoneless = {}
    for name, found in candidates.items():
        if len(found) > 1:
            problems[name] = f"the log's {name} could be any of {quote_all(found)}; choose with --column {name}=HEADER"
        elif found:
            try:
                if name in _TIMES:
                    cells = _with_date(table, found[0])
                    ours[name], zoneless[name] = values.parse_times(cells, time_notes, time_zone, date_order)
                else:
                    ours[name] = _parse_column(name, table[found[0]])
                sources[name] = found[0]
            except BadInput as error:
                problems[name] = f"the log's {name} cannot be read: {error}"
    if "tenant" in ours and "tenant" not in chosen and (alias := team_alias_header(table, sources["tenant"])):
        ours["tenant"] = _team_names(ours["tenant"], table[alias])
    time_may_be_end = False
    if ("time" in ours) != ("ended" in ours) and not {"time", "ended"} & problems.keys():
        time_may_be_end = _add_other_end(ours, sources, durations.find_durations(table, chosen, time_notes))
        zoneless = dict.fromkeys(ours.keys() & _TIMES, *zoneless.values())
    if "tenant" in ours and "time" in ours:
        bare = ours["tenant"].isna() & ours["time"].isna()
        if bare.any():
            notes.append(
                f"rows with neither tenant nor time: {bare.sum():,}, from row {int(bare.argmax()) + 1:,} on; "
                "they count as requests, so remove any that are totals or remarks"
            )
    others = table.drop(columns=list(set(sources.values())))
    others = others.rename(columns=lambda header: f"log.{header}" if header in NAMES else header)
    rows = pd.concat([pd.DataFrame(ours, index=table.index).filter(NAMES), others], axis=1)
    zoneless = {name: index for name, index in zoneless.items() if len(index)}
    return GatewayLog(rows, headers, sources, chosen, problems, notes, time_notes, zoneless, time_may_be_end)


def _team_names(team_ids: pd.Series, aliases: pd.Series) -> pd.Series:
    """A team may have no alias, change it, or share it with another team. Each still gets one name of its own."""
    alias_of = aliases.groupby(team_ids).first().dropna()
    is_shared = alias_of.duplicated(keep=False)
    name_of = alias_of.mask(is_shared, alias_of + " (" + alias_of.index + ")")
    return team_ids.map(name_of).astype(team_ids.dtype).fillna(team_ids)


def _add_other_end(ours: dict[str, pd.Series], sources: dict[str, str], lasted: pd.Series | None) -> bool:
    """Returns whether the time that was taken for the start may really be the end."""
    if lasted is None:
        return False
    if "time" in ours and not durations.is_end(sources["time"]):
        ours["ended"] = ours["time"] + lasted
        return not is_start(sources["time"])
    if "time" in ours:
        ours["ended"] = ours["time"]
    ours["time"] = ours["ended"] - lasted
    return False


def _with_date(table: pd.DataFrame, header: str) -> pd.Series:
    """A spreadsheet may have the date in one column, and the time of day in another."""
    cells = table[header]
    dates = [other for other in table.columns if other.casefold() == "date" and other != header]
    if dates and values.non_empty(cells).str.match(r"\d\d?:\d\d").all():
        return (table[dates[0]] + " " + cells).rename(header)
    return cells


def _parse_column(name: str, cells: pd.Series) -> pd.Series:
    if name in ("tenant", "request", "gateway_id"):
        # nginx and Envoy write a dash for a header that was not sent.
        names = cells.str.strip()
        return names.mask(names.isin(["", "-"]))
    return values.parse_counts(cells) if name.endswith("_tokens") else cells
