"""A comparison in words. Names are users' text: whoever renders these must escape them."""

from collections.abc import Callable, Iterator
from typing import Any

from kvforensics.analysis import display
from kvforensics.analysis.comparison import circumstances, proof
from kvforensics.analysis.wording import Record, counted, printable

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

_ABSENT = "-"
_MAX_POOLS = 8
_TIMINGS = {"first_token": "to the first token", "per_token": "for each further token", "whole": "to the end"}


def headline(result: Record) -> str:
    def faults(status: str) -> str:
        return counted(sum(each["status"] == status for each in result["faults"]), "fault")

    unproven = any(each["status"] == proof.UNPROVEN for each in result["faults"])
    return {
        FIXED: f"AFTER met the condition of BEFORE's {faults(proof.FIXED)}, and every read was right",
        NOT_FIXED: f"AFTER still shows {faults(proof.PERSISTS)} of BEFORE's",
        REGRESSED: f"AFTER shows {faults(proof.NEW)} that BEFORE did not",
        COVERAGE_LOST: "AFTER shows no wrong read, but less of it was observed",
        INCONCLUSIVE: "AFTER shows no wrong read, but "
        + (f"that does not prove {faults(proof.UNPROVEN)} fixed" if unproven else "not all of it was observed"),
        CLEAN: "every read in AFTER was right, and BEFORE shows no fault to fix",
    }[result["outcome"]]


def fault_title(fault: Record) -> str:
    ids = [*fault["before"][:1], *(f"{each} in AFTER" for each in fault["after"][:1])]
    return f"{fault['title']} ({'; '.join(ids)})"


def fault_lines(fault: Record) -> list[str]:
    lines = [f"{fault['why'][0].upper()}{fault['why'][1:]}."]
    if occasions := fault["occasions"]:
        lines.append(f"Condition: {fault['condition']}.")
        lines.append(
            f"It struck on {occasions['struck']:,} of {counted(occasions['before'], 'occasion')} in BEFORE, "
            f"and on none of {occasions['after']:,} in AFTER."
        )
    if fault["evidence"] == "thin":
        lines.append("The evidence is thin: so few requests cannot rule out a fault that strikes only now and then.")
    return lines


def _seconds(value: float) -> str:
    return f"{value:,.2f} s" if value >= 1 else f"{value * 1000:,.1f} ms"


def _row(topic: str, measure: str, values: Any, worded: Callable[[Any], str] = "{:,}".format) -> Row:
    before, after = (_ABSENT if each is None else worded(each) for each in values)
    return topic, measure, before, after


def _engines(releases: list[Record]) -> str:
    return ", ".join(" ".join(map(str, filter(None, each.values()))) for each in releases) or _ABSENT


def _paired(before: list[Record], after: list[Record]) -> list[tuple[str, Record, Record]]:
    """By name, unless each side has only one: engines name their pools differently."""
    if len(before) == len(after) == 1:
        return [(" and ".join(dict.fromkeys(each["pool"] for each in (*before, *after))), *before, *after)]  # type: ignore[list-item]
    old, new = ({each["pool"]: each for each in side} for side in (before, after))
    return [(name, old.get(name, {}), new.get(name, {})) for name in old | new]


def rows(result: Record) -> Iterator[Row]:
    sides = result["before"], result["after"]

    def both(*path: str) -> list[Any]:
        values = list(sides)
        for key in path:
            values = [each.get(key, 0) for each in values]
        return values

    yield _row("Findings", "engine", both("engines"), _engines)
    yield _row("Findings", "verdict", both("verdict"), str)
    yield _row("Findings", "requests", both("requests"))
    yield _row("Findings", "requests that read wrong KV", both("affected"))
    yield _row("Findings", "findings", both("findings"))
    for kind in sides[0]["hazards"] | sides[1]["hazards"]:
        yield _row("Hazards", kind, both("hazards", kind))
    yield _row("Coverage", "gaps", both("gaps"))
    yield _row("Coverage", "requests with unverified reads", both("unverified"))
    yield _row("Coverage", "witnesses", both("witnesses"), lambda names: ", ".join(names) or _ABSENT)
    for name, words in circumstances.WORDS.items():
        if any(counts := both("reached", name)):
            yield _row("Requests that", words, counts)
    for name, *pair in _paired(*both("pools")):
        for key, measure, worded in (
            ("slots", "slots", "{:,}".format),
            ("peak_occupancy", "peak occupancy", "{:.1%}".format),
            ("hit_ratio", "hit ratio", "{:.1%}".format),
            ("reused_slots", "slots reused", "{:,}".format),
            ("median_seconds_to_reuse", "from release to reuse, median", _seconds),
            ("peak_unscrubbed", "unscrubbed free slots, peak", "{:,}".format),
        ):
            yield _row(f"Pool {name}", measure, [each.get(key) for each in pair], worded)
    yield _row("Latency", "requests timed", both("latency", "requests"))
    for key, words in _TIMINGS.items():
        for quantile in ("p50", "p99") if any(both("latency", "requests")) else ():
            yield _row("Latency", f"{words}, {quantile}", both("latency", key, quantile), _seconds)


def shown_rows(result: Record) -> tuple[list[Row], list[str]]:
    """As many as a page can hold, with each topic named once, and a remark on the rest."""
    every = list(rows(result))
    hidden = [topic for topic in dict.fromkeys(row[0] for row in every) if topic.startswith("Pool ")][_MAX_POOLS:]
    kept = [row for row in every if row[0] not in hidden]
    topics = ["", *(row[0] for row in kept)]
    named = [(row[0] * (row[0] != last), *row[1:]) for last, row in zip(topics, kept, strict=False)]
    return named, [f"And {counted(len(hidden), 'more pool')}; --json lists them all."] * bool(hidden)


def text(result: Record) -> str:
    lines = [f"{result['outcome'].upper()}  {headline(result)}", ""]
    for fault in result["faults"]:
        lines += [f"{fault['status']}: {fault_title(fault)}", *(f"    {each}" for each in fault_lines(fault)), ""]
    for title, items in notes(result):
        lines += [title, *(f"    {each}" for each in items), ""]
    named, remarks = shown_rows(result)
    table = [("", "BEFORE", "AFTER")]
    for topic, measure, *values in named:
        table += [(topic, "", "")] * bool(topic) + [(f"    {measure}", *values)]  # type: ignore[list-item]
    table = [tuple(map(printable, row)) for row in table]  # type: ignore[misc]
    label, before, after = (max(map(len, column)) for column in zip(*table, strict=True))
    lines += [f"{row[0]:<{label}}  {row[1]:>{before}}  {row[2]:>{after}}".rstrip() for row in table]
    return "\n".join(map(printable, lines + remarks))


def notes(result: Record) -> list[tuple[str, list[str]]]:
    titled = ("Coverage lost", result["coverage_lost"]), ("Not observed in AFTER", result["unobserved"])
    return [each for each in titled if each[1]]


def html(result: Record) -> str:
    outcome, (named, remarks) = result["outcome"], shown_rows(result)
    colour = display.BAD if outcome in FAILING else display.OPEN if outcome == INCONCLUSIVE else display.GOOD
    return display.cell(
        display.banner(outcome.upper(), colour, headline(result)),
        *(display.listed(f"{each['status']}: {fault_title(each)}", fault_lines(each)) for each in result["faults"]),
        *(display.listed(*each) for each in notes(result)),
        display.table(named, ["", "", "BEFORE", "AFTER"]),
        display.paragraphs(remarks),
    )
