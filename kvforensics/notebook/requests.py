"""One request: what it read, and who else held its slots."""

from collections import Counter
from typing import Any

import pandas as pd

from kvforensics.analysis.core import Analysis
from kvforensics.analysis.request_index.records import merge_sides
from kvforensics.analysis.requests.stretches import Stretch, stretches
from kvforensics.analysis.results import Party, Request
from kvforensics.analysis.tenants.exposure import disclosed_requests, exposures
from kvforensics.analysis.views import display, wording
from kvforensics.analysis.views.explanation import Explanation, brief_html
from kvforensics.notebook.output import Output, Table, Text, sentences
from kvforensics.plots.context import plot_context
from kvforensics.plots.lineage import plot_lineage
from kvforensics.report.case_folder import Case
from kvforensics.text import counted, first_few

_MAX_OFFERED = 2000
_MAX_HOLDERS = 3
_MAX_FINDINGS = 2
_CLAIMS = {"allocated": "allocated", "shared": "a cache hit", "none": "not its own"}
_HARMLESS = ("clean", "no reads")
_NO_REQUEST = "The capture has no request."


def _ids(case: Case) -> list[str]:
    """Those in findings first."""
    analysis = case.capture.analysis
    parties = [party for finding in analysis.summary.findings for party in (finding.reader, finding.writer) if party]
    return list(dict.fromkeys([*(party.request for party in parties), *(each.request for each in analysis.requests)]))


def _explain(case: Case, request_id: str | int | None) -> Explanation | None:
    request_id = request_id or next(iter(_ids(case)), None)
    return None if request_id is None else case.capture.explain(request_id)


def request(case: Case, request_id: str | int | None = None) -> Output:
    """Its answer and its lineage. By default, the first finding's reader or else the first request."""
    answer = _explain(case, request_id)
    if answer is None or answer.number is None:
        return Output(answer or sentences(_NO_REQUEST))
    found = stretches(case.capture.analysis, answer.number)
    rows = map(_stretch_row, sorted(found, key=lambda each: not (each.use.wrong_in or each.use.exposed_in)))
    what = [f"{each.id}: {wording.what_happened(each)}." for each in answer.result.findings[:_MAX_FINDINGS]]
    return Output(
        Text(brief_html(answer.result) + display.paragraphs(what), repr(answer)),
        plot_lineage(case.capture, answer.number),
        Table(rows, "`case.capture.lineage(...)`"),
    )


def _holders(parties: list[Party | None]) -> str:
    names = list(dict.fromkeys(wording.name_and_tenant(party) for party in parties if party))
    return first_few(names, _MAX_HOLDERS) or "nobody on record"


def _stretch_row(stretch: Stretch) -> dict[str, object]:
    use = stretch.use
    marks = [f"WRONG ({', '.join(use.wrong_in)})"] if use.wrong_in else []
    marks += [f"EXPOSED ({', '.join(use.exposed_in)})"] if use.exposed_in else []
    positions = "" if use.is_used else "unused"
    if stretch.start is not None and stretch.stop is not None:
        positions = wording.format_runs("position", [[stretch.start, stretch.stop]]).partition(" ")[2]
    return {
        "Finding": marks or "none",
        "Pool": use.pool,
        "Positions": positions,
        "Slots": wording.format_runs("slot", stretch.slots).partition(" ")[2],
        "How it got them": _CLAIMS[use.claim]
        + (", never filled" if use.claim == "allocated" and not use.wrote else ""),
        "Held before by": _holders([piece.before for piece in stretch.pieces]),
        "Held next by": _holders([piece.after for piece in stretch.pieces]),
    }


def context(case: Case, request_id: str | int | None = None) -> Output:
    """Who wrote the KV that it read, and the proof of its findings."""
    answer = _explain(case, request_id)
    if answer is None or answer.number is None:
        return Output(sentences("There is no such request, and so no context."))
    found = answer.result.findings
    proof = Text(display.findings_html(found), counted(len(found), "finding")) if found else None
    return Output(plot_context(case.capture, answer.number), proof)


def requests(case: Case) -> Output:
    analysis = case.capture.analysis
    disclosed = {analysis.index.requests[number].response for number in disclosed_requests(exposures(analysis))}
    rows = [_request_row(analysis, each, each.response in disclosed) for each in merge_sides(analysis.requests)]
    if not rows:
        return Output(sentences(_NO_REQUEST))
    counts = ", ".join(f"{count:,} {reads}" for reads, count in Counter(row["Its reads"] for row in rows).items())
    rows.sort(key=lambda row: (row["Its reads"] in _HARMLESS, row["Read by others"] == "no"))
    return Output(
        sentences(f"The capture has {counted(len(rows), 'request')}: {counts}."),
        Table(rows, "`case.capture.requests`"),
    )


def _request_row(analysis: Analysis, request: Request, is_disclosed: bool) -> dict[str, object]:
    """It clears a request only where `explain` does: the other side of its transfer may be missing."""
    members = analysis.index.members(request.number)
    is_partial = request.verdict == "clean" and not analysis.clearing.verified(members)
    read_by_others = "yes"
    if not (is_disclosed or request.exposed):
        read_by_others = "not known" if analysis.clearing.of_requests(members).doubts else "no"
    return {
        "Request": request.request,
        "Tenant": request.tenant,
        "Its reads": "partly verified" if is_partial else request.verdict,
        "Read by others": read_by_others,
        "Arrived (UTC)": request.arrived and pd.Timestamp(request.arrived, unit="s"),
        "Prompt tokens": request.prompt_length,
    }


def pick_request(case: Case) -> Any:
    """A box that offers the capture's ids, and shows the chosen request below it."""
    try:
        import ipywidgets
    except ImportError:
        return sentences("To pick a request here: pip install ipywidgets, then restart JupyterLab.")

    def show(request_id: str) -> None:
        if request_id.strip():
            request(case, request_id.strip())._ipython_display_()

    box = ipywidgets.Combobox(
        options=_ids(case)[:_MAX_OFFERED], placeholder="Type or choose an id, then press Enter", continuous_update=False
    )
    box.layout.width = "32em"
    return ipywidgets.VBox([box, ipywidgets.interactive_output(show, {"request_id": box})])
