"""Whether it is fixed, what is handed over, and what can be said with no capture."""

import html

import pandas as pd

from kvforensics.analysis import api
from kvforensics.analysis.views import display, wording
from kvforensics.analysis.views.comparison import answer_html
from kvforensics.no_capture.view import LABEL, Block, FirstHour
from kvforensics.notebook.findings import verdict
from kvforensics.notebook.output import Output, Table, Text, banner, kept_inputs, sentences
from kvforensics.plots.comparison import plot_comparison
from kvforensics.report.case_folder import Case
from kvforensics.report.options import ReportOptions
from kvforensics.report.postmortem import write_report


def fix(case: Case) -> Output:
    summary = case.capture.analysis.summary
    if case.after is None and not summary.findings:
        return Output(verdict(case), sentences(wording.closing_line(summary), "It shows no fault to prove fixed."))
    if case.after is None:
        words = 'No later capture was given. Give it once, in the first cell, as in open_case(after="...").'
        return Output(
            banner("not known", display.DOUBT, words),
            sentences(f"This capture: {wording.headline(summary)}."),
            api.trigger(case.capture),
        )
    comparison = api.compare(case.capture, case.after)
    return Output(
        Text(answer_html(comparison.result), repr(comparison)),
        kept_inputs(case),
        plot_comparison(comparison),
        Table(comparison.table.reset_index().rename(columns=str.capitalize), "`kvforensics compare --json`"),
    )


def _link(name: str) -> Text:
    return Text(f'<p>Wrote <a href="{html.escape(name)}">{html.escape(name)}</a>.</p>', f"Wrote {name}.")


def postmortem(case: Case, quote_text: bool = False, name: str = "postmortem.html") -> Output:
    """With the case's notes, log and later capture. `quote_text` needs its model, and is logged."""
    notes = next(case.folder.glob("notes.md"), None)
    model = case.model if quote_text else None
    options = ReportOptions(case.folder / name, notes, model=model, case=case.folder, after=case.after)
    remarks = write_report(case.capture, options).remarks
    if quote_text and model is None:
        remarks.append('It quotes no text, as the case has no model. Give it as in open_case(model="...").')
    return Output(verdict(case), _link(name), sentences(*remarks), kept_inputs(case))


def redacted_report(case: Case, name: str = "redacted.html") -> Output:
    write_report(case.capture, ReportOptions(case.folder / name, redact=True))
    return Output(_link(name))


def first_hour(result: FirstHour) -> Output:
    parts = map(_first_hour_part, result.blocks())
    command = Text(display.quoted(result.command), result.command)
    return Output(banner(LABEL, display.PLAIN, result.headline), *parts, command)


def _first_hour_part(block: Block) -> Table | Text:
    if isinstance(block, pd.DataFrame):
        return Table(block, "`kvforensics first-hour --json`")
    if isinstance(block, str):
        return sentences(block)
    return Text(display.bullet_list(block.title, block.lines), "\n".join([block.title, *block.lines]))
