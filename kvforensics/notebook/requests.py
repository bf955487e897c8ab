"""One request: what it read, and who else held its slots."""

from typing import Any

from kvforensics.analysis.request_index.records import merge_sides
from kvforensics.analysis.requests.stretches import Stretch, stretches
from kvforensics.analysis.results import Party
from kvforensics.analysis.views import display, frames, wording
from kvforensics.analysis.views.explanation import Explanation, brief_html
from kvforensics.notebook.output import Output, Table, Text, sentences
from kvforensics.plots.context import plot_context
from kvforensics.plots.lineage import plot_lineage
from kvforensics.report.case_folder import Case
from kvforensics.text import counted, first_few

_MAX_OFFERED = 2000
_MAX_HOLDERS = 3
_CLAIMS = {"allocated": "allocated", "shared": "a cache hit", "none": "not its own"}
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
    rows = map(_stretch_row, stretches(case.capture.analysis, answer.number))
    return Output(
        Text(brief_html(answer.result), repr(answer)),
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
    table = frames.requests(merge_sides(case.capture.analysis.requests))
    if table.empty:
        return Output(sentences(_NO_REQUEST))
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in table["verdict"].value_counts().items())
    names = {"request": "Request", "tenant": "Tenant", "verdict": "Its reads", "exposed": "Read by others"}
    names |= {"arrived": "Arrived (UTC)", "prompt_length": "Prompt tokens"}
    worst_first = table.sort_values("verdict", key=lambda verdicts: verdicts.isin(["clean", "no reads"]), kind="stable")
    return Output(
        sentences(f"The capture has {counted(len(table), 'request')}: {counts}."),
        Table(worst_first[list(names)].rename(columns=names), "`case.capture.requests`"),
    )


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
