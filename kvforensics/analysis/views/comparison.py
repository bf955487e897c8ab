"""A comparison in words. Names are users' text: whoever renders these must escape them."""

from kvforensics.analysis.comparison import proof
from kvforensics.analysis.views import display
from kvforensics.analysis.views.measures import side_by_side
from kvforensics.analysis.views.wording import counted, printable
from kvforensics.events.model import Record

FIXED, NOT_FIXED, REGRESSED, COVERAGE_LOST, INCONCLUSIVE, CLEAN = (
    "fixed",
    "not fixed",
    "regressed",
    "coverage lost",
    "inconclusive",
    "clean",
)
FAILING = (NOT_FIXED, REGRESSED, COVERAGE_LOST)
Row = tuple[str, str, str, str]  # topic, measure, before, after

_MAX_POOLS = 8
_OCCASIONS = ("before", "struck", "after")


def headline(result: Record) -> str:
    def faults(status: str) -> str:
        return counted(sum(each["status"] == status for each in result["faults"]), "fault")

    unproven = any(each["status"] == proof.UNPROVEN for each in result["faults"])
    which = "BEFORE's fault" if len(result["faults"]) == 1 else f"each of BEFORE's {faults(proof.FIXED)}"
    return {
        FIXED: f"AFTER met the condition of {which}, and every read was right",
        NOT_FIXED: f"AFTER still shows {faults(proof.PERSISTS)} that BEFORE did",
        REGRESSED: f"AFTER shows {faults(proof.NEW)} that BEFORE did not",
        COVERAGE_LOST: "AFTER shows no wrong read, but less of it was observed",
        INCONCLUSIVE: "AFTER shows no wrong read, but "
        + (f"that leaves {faults(proof.UNPROVEN)} not proved fixed" if unproven else "not all of it was observed"),
        CLEAN: "every read in AFTER was right, and BEFORE shows no fault to fix",
    }[result["outcome"]]


def fault_title(fault: Record) -> str:
    ids = [*fault["before"][:1], *(f"{each} in AFTER" for each in fault["after"][:1])]
    return f"{fault['title']} ({'; '.join(ids)})"


def fault_lines(fault: Record) -> list[str]:
    lines = [f"{fault['why'][0].upper()}{fault['why'][1:]}."]
    if occasions := fault["occasions"]:
        lines.append(f"Condition: {fault['condition']}.")
        lines += [f"Trigger: {fault['trigger']}."] * bool(fault["trigger"])
        before, struck, after = (f"{occasions[key]:,}" if occasions[key] else "none" for key in _OCCASIONS)
        lines.append(f"Such requests: {before} in BEFORE ({struck} struck), {after} in AFTER.")
    if fault["evidence"] == "thin":
        lines.append("The evidence is thin: so few requests cannot rule out a fault that strikes only now and then.")
    return lines


def table_rows(result: Record) -> tuple[list[Row], list[str]]:
    """As many as a page can hold, with each topic named once, and a remark on the rest."""
    every = list(side_by_side(result))
    hidden = set(list(dict.fromkeys(each.pool for each in every if each.pool is not None))[_MAX_POOLS:])
    kept = [each for each in every if each.pool not in hidden]
    above = ["", *(each.heading for each in kept)]
    rows = [
        (each.heading * (each.heading != last), each.name, *each.worded())
        for last, each in zip(above, kept, strict=False)
    ]
    return rows, [f"And {counted(len(hidden), 'more pool')}; --json lists them all."] * bool(hidden)


def _aligned(rows: list[Row]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in [("", "", "BEFORE", "AFTER"), *rows]]
    _, name, before, after = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = []
    for row in cells:
        lines += [row[0]] * bool(row[0]) + [f"    {row[1]:<{name}}  {row[2]:>{before}}  {row[3]:>{after}}"]
    return lines


def text(result: Record) -> str:
    lines = [f"{result['outcome'].upper()}  {headline(result)}", ""]
    for fault in result["faults"]:
        lines += [f"{fault['status']}: {fault_title(fault)}", *(f"    {each}" for each in fault_lines(fault)), ""]
    for title, items in notes(result):
        lines += [title, *(f"    {each}" for each in items), ""]
    rows, remarks = table_rows(result)
    return "\n".join(map(printable, lines + _aligned(rows) + remarks))


def notes(result: Record) -> list[tuple[str, list[str]]]:
    titled = ("Coverage lost", result["coverage_lost"]), ("Not observed in AFTER", result["unobserved"])
    return [each for each in titled if each[1]]


def html(result: Record) -> str:
    outcome, (named, remarks) = result["outcome"], table_rows(result)
    colour = display.BAD if outcome in FAILING else display.DOUBT if outcome == INCONCLUSIVE else display.GOOD
    return display.cell(
        display.banner(outcome.upper(), colour, headline(result)),
        *(
            display.bullet_list(f"{each['status']}: {fault_title(each)}", fault_lines(each))
            for each in result["faults"]
        ),
        *(display.bullet_list(*each) for each in notes(result)),
        display.table(named, ["", "", "BEFORE", "AFTER"]),
        display.paragraphs(remarks),
    )
