"""A trigger and a scope estimate, as the terminal and a notebook show them."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from kvforensics.analysis.scope.estimate import ScopeEstimate
from kvforensics.analysis.scope.reach import RECENT
from kvforensics.analysis.scope.trigger import TriggerResult
from kvforensics.analysis.views import display
from kvforensics.text import aligned, counted, first_few, printable

RECENT_MEANS = "Recent: less than the pools hold was served in between. This ranks; it clears nobody."
_MAX_ROWS = 20
_MAX_NAMES = 5
_MAX_CELL_WIDTH = 64
_Block = str | tuple[str, str] | pd.DataFrame  # a line, a label with its heading, or a table


class Trigger(dict[str, Any]):
    """A dict that shows itself in words."""

    def __init__(self, result: TriggerResult) -> None:
        super().__init__(result.to_dict())
        self._sentences = trigger_sentences(result)

    def __repr__(self) -> str:
        return "\n".join(self._sentences)

    def _repr_html_(self) -> str:
        return display.cell(display.paragraphs(self._sentences))


def trigger_sentences(trigger: TriggerResult) -> list[str]:
    """The trigger in words, with control characters escaped."""
    affected = counted(trigger.affected, "affected request")
    if not trigger.affected:
        return ["No request was affected, so there is no trigger to find."]
    if not trigger.unaffected:
        return [f"No trigger can be told: beside {affected}, none was verified as clean."]
    if trigger.condition is None:
        return [
            f"No condition on lengths or tenants separates the {affected} from {trigger.unaffected:,} unaffected "
            "better than chance would. The cause may be timing, or the requests too few."
        ]
    lines = [
        f"Trigger: {printable(trigger.condition)}.",
        f"It holds for {trigger.affected - len(trigger.missed):,} of {affected}, "
        f"and for {len(trigger.spared):,} of {trigger.unaffected:,} unaffected.",
    ]
    for label, exceptions in (("Affected without it", trigger.missed), ("Unaffected despite it", trigger.spared)):
        if exceptions:
            lines.append(f"{label}: {first_few([printable(party.request) for party in exceptions], _MAX_NAMES)}.")
    if trigger.left_out:
        lines.append(f"Left out as unverified, only tainted or without reads: {counted(trigger.left_out, 'request')}.")
    if trigger.evidence == "thin":
        lines.append(
            "The evidence is thin: with so few requests, other conditions fit too. Capture more to confirm it."
        )
    return lines


class Scope(ScopeEstimate):
    """What `kvforensics.scope` returns."""

    def __repr__(self) -> str:
        lines: list[str] = []
        for block in _blocks(self):
            if isinstance(block, pd.DataFrame):
                lines += table_lines(block)
            else:
                lines.append(block if isinstance(block, str) else "  ".join(block))
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        parts = []
        for block in _blocks(self):
            if isinstance(block, tuple):
                label, heading = block
                parts.append(display.banner(label, display.PLAIN, heading))
            elif isinstance(block, str):
                parts.append(display.paragraphs([block]))
            elif cells := _cells(block):
                parts += [display.table(cells[1:], cells[0]), display.paragraphs(_rows_left_out(block))]
        return display.cell(*parts)


def table_lines(table: pd.DataFrame) -> list[str]:
    return [f"    {line}" for line in aligned(_cells(table)) + _rows_left_out(table)]


def _blocks(scope: ScopeEstimate) -> Iterator[_Block]:
    if scope.trigger is not None:
        contained = int(scope.proved["contained"].sum())
        outcome = f", {contained:,} contained by the guard" if contained else ""
        yield "PROVED", f"by the capture: {counted(len(scope.proved), 'finding')}{outcome}"
        yield scope.proved if contained else scope.proved.drop(columns="contained")
        yield from ("", *trigger_sentences(scope.trigger), "")
    yield "ESTIMATED", f"from {counted(scope.rows, 'row')} of the log; none of this is proved"
    yield ""

    yield from response_counts(scope)
    yield scope.estimated_responses
    yield ""
    yield tenant_counts(scope)
    yield scope.tenants_in_reach
    if (scope.tenants_in_reach["estimate"] == RECENT).any():
        yield f"    {RECENT_MEANS}"
    yield ""
    yield from (f"Note: {note}." for note in scope.notes)


def response_counts(scope: ScopeEstimate) -> tuple[str, str]:
    """In words: the likely ones, and the possible ones."""
    likely = counted(len(scope.likely), "likely response") + (
        f", where {scope.where}" if scope.where != "false" else ""
    )
    return likely, f"{scope.possible_count:,} more possible, {_why_possible(scope)}"


def tenant_counts(scope: ScopeEstimate) -> str:
    reached = scope.tenants_in_reach
    named = int(reached["tenant"].count())
    unnamed_requests = int(reached["requests"][reached["tenant"].isna()].sum())
    return (
        f"{counted(named, 'tenant')} whose KV could still have been in a pool"
        + (f", and {counted(unnamed_requests, 'request')} with no tenant" if unnamed_requests else "")
        + f"; {scope.estimated_tenants['tenant'].count() - named:,} out of reach"
    )


def _why_possible(scope: ScopeEstimate) -> str:
    if scope.widest == scope.where:
        return "where a cell leaves it open"
    if scope.widest == "true":
        return "as the capture rules no request out"
    return f"where {scope.widest}, which the capture does not rule out, or a cell leaves it open"


def _cell(value: object) -> str:
    if isinstance(value, pd.Timestamp):
        return f"{value:%Y-%m-%d %H:%M:%S}Z"
    text = "-" if value is None else printable(value)
    return text if len(text) <= _MAX_CELL_WIDTH else f"{text[: _MAX_CELL_WIDTH - 3]}..."


def _cells(table: pd.DataFrame) -> list[list[str]]:
    """The column names, then the first rows."""
    shown = table.head(_MAX_ROWS).dropna(axis="columns", how="all").astype(object)
    rows = [[_cell(value) for value in row] for row in shown.where(shown.notna(), None).to_numpy()]
    return [] if shown.empty else [list(shown.columns), *rows]


def _rows_left_out(table: pd.DataFrame) -> list[str]:
    return [f"and {len(table) - _MAX_ROWS:,} more"] if len(table) > _MAX_ROWS else []
