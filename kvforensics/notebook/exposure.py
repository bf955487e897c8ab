"""Whose data was read, what it was, and how far it went."""

from collections import Counter

from kvforensics.analysis import api
from kvforensics.analysis.scope.reach import RECENT
from kvforensics.analysis.tenants.notification import (
    EXPOSED,
    POSSIBLY_EXPOSED,
    RULED_OUT,
    UNOBSERVED,
    TenantStatus,
    tenant_statuses,
)
from kvforensics.analysis.views import display, terminal, wording
from kvforensics.analysis.views.scope import RECENT_MEANS, response_counts, tenant_counts
from kvforensics.errors import BadInput
from kvforensics.notebook.output import Output, Table, banner, kept_inputs, sentences
from kvforensics.plots.tenants import plot_tenants
from kvforensics.report.case_folder import Case
from kvforensics.report.letter_folder import write_letters
from kvforensics.report.phrases import listed, sentence
from kvforensics.text import counted

_NOT_IN_POSTMORTEM = "The postmortem's estimate uses the capture's trigger and no restart. Put this one in notes.md."
_SET_IN_CASE = "Give it once, in the first cell, as in open_case({})."


def tenants(case: Case, picture: bool = True) -> Output:
    analysis = case.capture.analysis
    statuses = tenant_statuses(analysis)
    named = [status for status in statuses if status.tenant is not None]
    counts = "; ".join(f"{count:,} {status}" for status, count in Counter(each.both_facts for each in named).items())
    if told := [str(status.tenant) for status in statuses if status.must_be_told]:
        colour = display.BAD if analysis.summary.findings else display.DOUBT
        label = "tell" if any(each.status == EXPOSED or each.requests_served_wrong for each in named) else "open"
        head = banner(label, colour, f"{listed(told)}. Of {counted(len(named), 'tenant')}: {counts}.")
    elif named:
        is_sure = all(status.status == RULED_OUT for status in statuses)
        words = (
            f"{'needs' if is_sure else 'is known to need'} to be told. Of {counted(len(named), 'tenant')}: {counts}."
        )
        head = banner("nobody", display.GOOD if is_sure else display.DOUBT, words)
    else:
        needed = "a log with the engine's ids is needed" if case.log else "the gateway's log is needed"
        no_names = f"No request has a tenant, so {needed}. " + _SET_IN_CASE.format('log="..."')
        head = banner("open", display.DOUBT, no_names)
    return Output(
        head,
        sentences(*map(sentence, analysis.log_notes)) if analysis.log_notes else None,
        plot_tenants(case.capture) if picture and analysis.summary.findings else None,
        Table(map(_tenant_row, statuses), "`case.capture.tenants`"),
        sentences(*map(sentence, terminal.tenant_reasons(statuses)), wording.closing_line(analysis.summary)),
        kept_inputs(case) if picture else None,
    )


def _tenant_row(status: TenantStatus) -> dict[str, object]:
    zero = "not known" if status.status in (POSSIBLY_EXPOSED, UNOBSERVED) else 0
    return {
        "Tenant": "(not known)" if status.tenant is None else status.tenant,
        "Status": status.both_facts,
        "Requests": status.requests,
        "Read by others": status.requests_exposed + status.requests_contained or zero,
        "Tokens read": status.private_tokens + status.shared_tokens or zero,
        "Read by": [name or "(not known)" for name in status.read_by],
        "Wrong answers": status.requests_served_wrong or zero,
    }


def exposures(case: Case) -> Output:
    table = case.capture.exposures
    if table.empty:
        return Output(sentences("No request was seen to read another's KV, so no text is known to be exposed."))
    names = {"finding": "Finding", "tenant": "Text of", "requests": "In its requests", "reader": "Read by"}
    names |= {
        "private_tokens": "Its tokens alone",
        "shared_tokens": "Shared",
        "common_tokens": "Sent by the reader too",
    }
    return Output(
        sentences(
            "A leaked prefix is the text of every tenant that had sent it, not only of the one that computed it."
        ),
        Table(table[list(names)].rename(columns=names), "`case.capture.exposures`"),
    )


def letters(case: Case) -> Output:
    """Writes one to each tenant who must be told, in the case's `letters` folder."""
    files, written, remarks = write_letters(case.capture, case.folder / "letters")
    rows = ({"Tenant": tenant, "Letter": path.relative_to(case.folder)} for tenant, path in files.items())
    wrote = f"Wrote {counted(len(written), 'letter')}. Each names its own tenant alone." if written else ""
    return Output(sentences(wrote, *remarks), Table(rows, "the folder"))


def text(case: Case, finding: str | None) -> Output:
    """Shows a customer's text, if a finding is named. That is logged."""
    if not finding:
        found = case.capture.analysis.summary.findings
        return Output(sentences('No text is shown until you name a finding, such as "F1".' if found else "No finding."))
    if case.model is None:
        return Output(sentences("That needs the model that was served. " + _SET_IN_CASE.format('model="..."')))
    try:
        return Output(case.capture.reveal(finding, case.model, case.folder))
    except BadInput as error:
        return Output(sentences(f"Not revealed: {error}."))


def scope(case: Case, where: str | None = None, restarts: tuple[str, ...] = (), time_zone: str | None = None) -> Output:
    if not (where or case.capture.analysis.summary.findings):
        return Output(sentences("No wrong read was found, so there is nothing to look for in the gateway's log."))
    if case.log is None:
        return Output(sentences("Not known without the gateway's log. " + _SET_IN_CASE.format('log="..."')))
    try:
        options = case.capture.analysis.options
        found = api.scope(
            case.log,
            case.capture,
            where=where,
            restarts=restarts,
            columns=case.columns,
            time_zone=time_zone or options.time_zone,
            date_order=options.date_order,
        )
    except BadInput as error:
        return Output(sentences(f"The gateway's log gives no estimate: {error}."))
    likely, possible = response_counts(found)
    words = f"Beside those proved, the log's {counted(found.rows, 'row')} have {likely}; and {possible}."
    reached = found.tenants_in_reach
    return Output(
        banner("estimate", display.PLAIN, f"{words} None of this is proved."),
        Table(found.estimated_responses, "`kvforensics scope --csv responses`"),
        sentences(f"{tenant_counts(found)}.", RECENT_MEANS if (reached["estimate"] == RECENT).any() else ""),
        Table(reached, "`kvforensics scope --csv tenants`"),
        sentences(*map(sentence, found.notes), _NOT_IN_POSTMORTEM if where or restarts else ""),
    )
