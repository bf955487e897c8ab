"""A gateway's request log as a DataFrame with our column names."""

import os
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from kvforensics.errors import BadInput
from kvforensics.gateway import values
from kvforensics.gateway.columns import NAMES, candidate_headers, quote_all
from kvforensics.gateway.formats import read_table


def read_log(
    path: str | os.PathLike[str],
    columns: Mapping[str, str] | None = None,
    *,
    time_zone: str | None = None,
    date_order: str | None = None,
) -> pd.DataFrame:
    """One row for each of the log's, in order. Its other columns are text, under their own names; empty is NA.

    A column that is ambiguous or cannot be read is left out, and `require` says why. `attrs["notes"]` lists what was
    assumed or skipped: show it to the user.
    """
    if date_order not in (None, *values.DATE_ORDERS):
        raise BadInput(f"the date order is dmy or mdy, not {date_order!r}")
    values.zone(time_zone or "UTC")
    notes: list[str] = []
    try:
        table = read_table(Path(path).expanduser(), columns or {}, notes).astype("string[pyarrow]").replace("", pd.NA)
    except BadInput as error:
        raise BadInput(f"cannot read the log {os.fspath(path)!r}: {error}") from error
    headers = list(table.columns)
    ours = {}
    sources = {}  # our column name -> the log's header
    problems = {}  # our column name -> why it cannot be used
    for name, found in candidate_headers(headers, columns or {}).items():
        if len(found) > 1:
            problems[name] = f"the log's {name} could be any of {quote_all(found)}; choose with --column {name}=HEADER"
        elif found:
            try:
                ours[name] = _parse_column(name, table, found[0], notes, time_zone, date_order)
                sources[name] = found[0]
            except BadInput as error:
                problems[name] = f"the log's {name} cannot be read: {error}"
    if "tenant" in ours and "time" in ours:
        bare = ours["tenant"].isna() & ours["time"].isna()
        if bare.any():
            notes.append(
                f"rows with neither tenant nor time: {bare.sum():,}, from row {int(bare.argmax()) + 1:,} on; "
                "they count as requests, so remove any that are totals or remarks"
            )
    others = table.drop(columns=list(set(sources.values())))
    others = others.rename(columns=lambda header: f"log.{header}" if header in NAMES else header)
    log = pd.concat([pd.DataFrame(ours, index=table.index), others], axis=1)
    log.attrs = {"notes": notes, "headers": headers, "sources": sources, "problems": problems}
    return log


def _parse_column(
    name: str, table: pd.DataFrame, header: str, notes: list[str], time_zone: str | None, date_order: str | None
) -> pd.Series:
    cells = table[header]
    if name in ("time", "ended"):
        dates = [other for other in table.columns if other.casefold() == "date" and other != header]
        if dates and values.non_empty(cells).str.match(r"\d\d?:\d\d").all():
            cells = (table[dates[0]] + " " + cells).rename(header)
        return values.parse_times(cells, notes, time_zone, date_order)
    if name in ("tenant", "request", "gateway_id"):
        # nginx and Envoy write a dash for a header that was not sent.
        names = cells.str.strip()
        return names.mask(names.isin(["", "-"]))
    return values.parse_counts(cells) if name.endswith("_tokens") else cells


def require(log: pd.DataFrame, *names: str) -> None:
    """Refuse a log that has none of these columns, saying why and what to do."""
    if any(name in log for name in names):
        return
    refuse_unreadable(log, *names)
    raise BadInput(
        f"the log has no column for {' or '.join(names)}; its headers are {quote_all(log.attrs['headers'])}. "
        f"Name one with --column {names[0]}=HEADER"
    )


def refuse_unreadable(log: pd.DataFrame, *names: str) -> None:
    """Raise if the log has one of these optional columns, but it is ambiguous or cannot be parsed."""
    for name in names:
        if name in log.attrs["problems"]:
            raise BadInput(log.attrs["problems"][name])
