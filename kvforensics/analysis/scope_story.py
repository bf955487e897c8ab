"""A scope as the terminal shows it."""

import pandas as pd

from kvforensics.analysis.reach import OUT_OF_REACH, RECENT
from kvforensics.analysis.trigger import sentences
from kvforensics.analysis.wording import Record, counted, printable

_MAX_ROWS = 20


def tell(basis: Record, proved: pd.DataFrame, responses: pd.DataFrame, tenants: pd.DataFrame) -> str:
    lines = []
    if basis["trigger"] is not None:
        lines += [f"PROVED  by the capture: {counted(len(proved), 'finding')}", *_table(proved), ""]
        lines += [*sentences(basis["trigger"]), ""]
    likely = int((responses["estimate"] == "likely").sum())
    reached = tenants[tenants["estimate"] != OUT_OF_REACH]
    named, unnamed = int(reached["tenant"].notna().sum()), int(reached["requests"][reached["tenant"].isna()].sum())
    lines += [
        f"ESTIMATED  from {counted(basis['rows'], 'row')} of the log; none of this is proved",
        "",
        f"{counted(likely, 'likely response')}" + (f", where {basis['where']}" if basis["where"] != "false" else ""),
        f"{len(responses) - likely:,} more possible, {_possible_if(basis)}",
        *_table(responses),
        "",
        f"{counted(named, 'tenant')} whose KV could still have been in a pool"
        + (f", and {counted(unnamed, 'request')} with no tenant" if unnamed else "")
        + f"; {tenants['tenant'].count() - named:,} out of reach",
        *_table(reached),
    ]
    if (reached["estimate"] == RECENT).any():
        lines.append("    Recent: less than the pools hold was served in between. This ranks; it clears nobody.")
    return "\n".join(map(printable, [*lines, "", *(f"Note: {note}." for note in basis["notes"])]))


def _possible_if(basis: Record) -> str:
    if basis["widest"] == basis["where"]:
        return "where a cell leaves it open"
    if basis["widest"] == "true":
        return "as the capture rules no request out"
    return f"where {basis['widest']}, which the capture does not rule out, or a cell leaves it open"


def _cell(value: object) -> str:
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d %H:%M:%S}Z"
    text = "-" if value is None else printable(value)
    return text if len(text) <= 64 else f"{text[:61]}..."


def _table(table: pd.DataFrame) -> list[str]:
    shown = table.head(_MAX_ROWS).dropna(axis="columns", how="all").astype(object)
    if shown.empty:
        return []
    rows = [
        list(shown.columns),
        *([_cell(each) for each in row] for row in shown.where(shown.notna(), None).to_numpy()),
    ]
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = ["  ".join(f"{cell:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    more = [f"and {len(table) - _MAX_ROWS:,} more"] * (len(table) > _MAX_ROWS)
    return [f"    {line}" for line in (*lines, *more)]
