"""A cell's output: sentences, pictures and tables, one below the other."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import itables
import pandas as pd

from kvforensics.analysis.views import display
from kvforensics.report.case_folder import Case
from kvforensics.text import printable

_PAGE_ROWS = 10
_MAX_ROWS = 50_000  # a browser slows down beyond that


@dataclass(frozen=True, repr=False)
class Text:
    html: str
    plain: str

    def __repr__(self) -> str:
        return self.plain

    def _repr_html_(self) -> str:
        return display.cell(self.html)


def banner(label: str, colour: str, words: str) -> Text:
    return Text(display.banner(label.upper(), colour, words), f"{label.upper()}  {printable(words)}")


def sentences(*lines: str) -> Text:
    shown = list(filter(None, lines))
    return Text(display.paragraphs(shown), "\n".join(map(printable, shown)))


def kept_inputs(case: Case) -> Text | None:
    """Names what the case has kept, since the cell above may not."""
    values = {"log": case.log, "after": case.after}
    if not (kept := [name for name, value in values.items() if value]):
        return None
    shown = " and ".join(f"{name}={str(values[name])!r}" for name in kept)
    return sentences(f'The case has {shown}. To drop one, give it as in open_case({kept[-1]}="").')


class Table:
    """Every row is there. Past one page, it can be paged, sorted and searched. An empty one shows nothing."""

    def __init__(self, rows: Iterable[Mapping[str, object]] | pd.DataFrame, whole: str) -> None:
        """`whole` says where to find the rows that a browser could not take."""
        table = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(list(rows), dtype=object)
        self._left_out = f"The first {_MAX_ROWS:,} of {len(table):,} rows; {whole} has all." * (len(table) > _MAX_ROWS)
        cells = table.head(_MAX_ROWS).astype(object).map(_cell)
        self._cells = cells.loc[:, cells.ne("").any()].infer_objects()

    def _ipython_display_(self) -> None:
        cells = self._cells
        if cells.empty:
            return
        if len(cells) <= _PAGE_ROWS:
            html = display.table(
                cells.map(lambda cell: f"{cell:,}" if isinstance(cell, int) else cell).to_numpy(), cells.columns
            )
        else:
            _load_table_library()
            html = itables.to_html_datatable(
                cells,
                connected=False,
                allow_html=False,
                maxBytes=0,  # or it would drop rows
                showIndex=False,
                order=[],
                classes="display compact",
                style="width:100%",
                columnDefs=[{"className": "dt-left", "targets": "_all"}],
                display_logo_when_loading=False,
            )
        _display(Text(display.paragraphs(filter(None, [self._left_out])) + html, cells.head(_PAGE_ROWS).to_string()))


@cache
def _load_table_library() -> None:
    """It goes into the cell's output, so that the page asks no other host for it."""
    itables.init_notebook_mode(all_interactive=False, connected=False)


def _cell(value: object) -> int | str:
    if isinstance(value, list | tuple):
        return ", ".join(str(_cell(each)) for each in value)
    if pd.isna(value):
        return ""
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d %H:%M:%S.%f}"[:-3].removesuffix(".000")
    if pd.api.types.is_bool(value):
        return "yes" if value else "no"
    return int(value) if pd.api.types.is_integer(value) else printable(value)


def _display(part: object) -> None:
    import IPython

    ipython: Any = IPython
    ipython.display.display(part)


class Output:
    def __init__(self, *parts: object) -> None:
        """A part that is None is left out."""
        self.parts = [part for part in parts if part is not None]

    def _ipython_display_(self) -> None:
        for part in self.parts:
            _display(part)
