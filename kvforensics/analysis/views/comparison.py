"""A comparison as text, HTML and JSON. The lines quote users' names, so whoever renders them must escape them."""

from dataclasses import asdict

from kvforensics.analysis.comparison import results
from kvforensics.analysis.comparison.results import CaptureFigures, ComparisonResult, FaultResult
from kvforensics.analysis.views import display, wording
from kvforensics.analysis.views.measures import side_by_side
from kvforensics.events.model import Record
from kvforensics.text import aligned, counted, first_few, printable

TableRow = tuple[str, str, str, str]  # topic, measure, before, after

_MAX_POOLS = 8
_HEADING = ("", "", "BEFORE", "AFTER")
_POOL_KEYS = (
    "pool",
    "slots",
    "hit_ratio",
    "peak_occupancy",
    "reused_slots",
    "median_seconds_to_reuse",
    "peak_unscrubbed",
)
_COLOURS = {results.FIXED: display.GOOD, results.CLEAN: display.GOOD, results.INCONCLUSIVE: display.DOUBT}


def headline(result: ComparisonResult) -> str:
    statuses = [fault.status for fault in result.faults]

    def faults(status: str) -> str:
        return counted(statuses.count(status), "fault")

    fixed = "BEFORE's fault" if len(statuses) == 1 else f"each of BEFORE's {faults(results.FIXED)}"
    doubt = "not all of it was observed"
    if results.UNPROVEN in statuses:
        doubt = f"that leaves {faults(results.UNPROVEN)} not proved fixed"
    after = result.after_summary
    outcome = f"; {wording.delivery(after.findings)}" if after.guard else ""
    order = "AFTER was recorded first, so the two may be swapped; " if result.is_reversed else ""
    return (
        order
        + {
            results.FIXED: f"AFTER met the condition of {fixed}, and every read was right",
            results.NOT_FIXED: f"AFTER still shows {faults(results.PERSISTS)} that BEFORE did{outcome}",
            results.REGRESSED: f"AFTER shows {faults(results.NEW)} that BEFORE did not{outcome}",
            results.COVERAGE_LOST: "AFTER shows no wrong read, but less of it was observed",
            results.INCONCLUSIVE: f"AFTER shows no wrong read, but {doubt}",
            results.CLEAN: "every read in AFTER was right, and BEFORE shows no fault to fix",
        }[result.outcome]
    )


def fault_title(fault: FaultResult) -> str:
    ids = [first_few(fault.before, 3)] if fault.before else []
    if fault.after:
        ids.append(f"{fault.after[0]} in AFTER")
    return f"{wording.finding_title(fault.example)} ({'; '.join(ids)})"


def fault_lines(fault: FaultResult) -> list[str]:
    lines = [f"{fault.why[0].upper()}{fault.why[1:]}."]
    if occasions := fault.occasions:
        lines.append(f"Condition: {fault.condition}.")
        if fault.trigger:
            lines.append(f"Trigger: {fault.trigger}.")
        after = f"{occasions.after:,}" if occasions.after else "none"
        lines.append(f"Such requests: {occasions.before:,} in BEFORE ({occasions.struck:,} struck), {after} in AFTER.")
    if fault.evidence == "thin":
        lines.append("The evidence is thin: so few requests cannot rule out a fault that strikes only now and then.")
    return lines


def unobserved(result: ComparisonResult) -> list[str]:
    return wording.why_not_clean(result.after_summary)


def notes(result: ComparisonResult) -> list[tuple[str, list[str]]]:
    sections = ("Coverage lost", result.coverage_lost), ("Not observed in AFTER", unobserved(result))
    return [(title, lines) for title, lines in sections if lines]


def table_rows(result: ComparisonResult) -> tuple[list[TableRow], list[str]]:
    """The rows that fit on a page, with each topic named once, and a remark on the pools that were left out."""
    measures = list(side_by_side(result))
    pools = list(dict.fromkeys(measure.pool for measure in measures if measure.pool is not None))
    hidden = set(pools[_MAX_POOLS:])
    rows = []
    heading = ""
    for measure in measures:
        if measure.pool not in hidden:
            rows.append(("" if measure.heading == heading else measure.heading, measure.name, *measure.formatted()))
            heading = measure.heading
    return rows, [f"And {counted(len(hidden), 'more pool')}; --json lists them all."] if hidden else []


def to_text(result: ComparisonResult) -> str:
    lines = [f"{result.outcome.upper()}  {headline(result)}", ""]
    for title, items in _sections(result):
        lines += [title, *(f"    {item}" for item in items), ""]
    rows, remarks = table_rows(result)
    rows.insert(0, _HEADING)
    for (topic, *_), line in zip(rows, aligned([row[1:] for row in rows], "<>>"), strict=True):
        if topic:
            lines.append(topic)
        lines.append(f"    {line}")
    return "\n".join(map(printable, lines + remarks))


def to_html(result: ComparisonResult) -> str:
    rows, remarks = table_rows(result)
    return display.cell(answer_html(result), display.table(rows, _HEADING), display.paragraphs(remarks))


def answer_html(result: ComparisonResult) -> str:
    """Without the figures."""
    banner = display.banner(result.outcome.upper(), _COLOURS.get(result.outcome, display.BAD), headline(result))
    return banner + "".join(display.bullet_list(title, items) for title, items in _sections(result))


def _sections(result: ComparisonResult) -> list[tuple[str, list[str]]]:
    return [(f"{fault.status}: {fault_title(fault)}", fault_lines(fault)) for fault in result.faults] + notes(result)


def to_dict(result: ComparisonResult) -> Record:
    return {
        "schema": 1,
        "outcome": result.outcome,
        "faults": [_fault_to_dict(fault) for fault in result.faults],
        "coverage_lost": list(result.coverage_lost),
        "unobserved": unobserved(result),
        "before": _figures_to_dict(result.before),
        "after": _figures_to_dict(result.after),
    }


def _figures_to_dict(figures: CaptureFigures) -> Record:
    return asdict(figures) | {"pools": [{key: getattr(pool, key) for key in _POOL_KEYS} for pool in figures.pools]}


def _fault_to_dict(fault: FaultResult) -> Record:
    fields = asdict(fault)
    del fields["example"]
    example = fault.example
    return {"title": wording.finding_title(example), "kind": example.kind, "cause": example.cause, **fields}
