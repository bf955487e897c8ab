"""A scope as the terminal and a notebook show it."""

from collections.abc import Iterator

import pandas as pd

from kvforensics.analysis.scope.reach import OUT_OF_REACH, RECENT
from kvforensics.analysis.scope.trigger import sentences
from kvforensics.analysis.views import display
from kvforensics.analysis.views.wording import counted, printable
from kvforensics.events.model import Record

_MAX_ROWS = 20
_Block = str | tuple[str, str] | pd.DataFrame  # a line, a heading with its label, or a table


def tell(basis: Record, proved: pd.DataFrame, responses: pd.DataFrame, tenants: pd.DataFrame) -> str:
    lines: list[str] = []
    for block in _blocks(basis, proved, responses, tenants):
        if isinstance(block, pd.DataFrame):
            lines += [f"    {line}" for line in (*_aligned(_rows(block)), *_more(block))]
        else:
            lines.append(block if isinstance(block, str) else "  ".join(block))
    return "\n".join(map(printable, lines))


def show(basis: Record, proved: pd.DataFrame, responses: pd.DataFrame, tenants: pd.DataFrame) -> str:
    parts = []
    for block in _blocks(basis, proved, responses, tenants):
        if isinstance(block, tuple):
            parts.append(display.banner(block[0], display.PLAIN, block[1]))
        elif isinstance(block, str):
            parts.append(display.paragraphs([block]))
        elif rows := _rows(block):
            parts += [display.table(rows[1:], rows[0]), display.paragraphs(_more(block))]
    return display.cell(*parts)


def _blocks(basis: Record, proved: pd.DataFrame, responses: pd.DataFrame, tenants: pd.DataFrame) -> Iterator[_Block]:
    if basis["trigger"] is not None:
        yield "PROVED", f"by the capture: {counted(len(proved), 'finding')}"
        yield proved
        yield from ("", *sentences(basis["trigger"]), "")
    likely = int((responses["estimate"] == "likely").sum())
    reached = tenants[tenants["estimate"] != OUT_OF_REACH]
    named, unnamed = int(reached["tenant"].notna().sum()), int(reached["requests"][reached["tenant"].isna()].sum())
    yield "ESTIMATED", f"from {counted(basis['rows'], 'row')} of the log; none of this is proved"
    yield ""
    yield counted(likely, "likely response") + (f", where {basis['where']}" if basis["where"] != "false" else "")
    yield from (f"{len(responses) - likely:,} more possible, {_possible_if(basis)}", responses, "")
    yield (
        f"{counted(named, 'tenant')} whose KV could still have been in a pool"
        + (f", and {counted(unnamed, 'request')} with no tenant" if unnamed else "")
        + f"; {tenants['tenant'].count() - named:,} out of reach"
    )
    yield reached
    if (reached["estimate"] == RECENT).any():
        yield "    Recent: less than the pools hold was served in between. This ranks; it clears nobody."
    yield from ("", *(f"Note: {note}." for note in basis["notes"]))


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


def _rows(table: pd.DataFrame) -> list[list[str]]:
    """The heads, then the first rows."""
    shown = table.head(_MAX_ROWS).dropna(axis="columns", how="all").astype(object)
    rows = [[_cell(each) for each in row] for row in shown.where(shown.notna(), None).to_numpy()]
    return [] if shown.empty else [list(shown.columns), *rows]


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(f"{cell:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _more(table: pd.DataFrame) -> list[str]:
    return [f"and {len(table) - _MAX_ROWS:,} more"] * (len(table) > _MAX_ROWS)
