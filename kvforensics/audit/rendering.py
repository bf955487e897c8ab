"""An audit's results for the terminal, as a page of Markdown, and as a CI job's checks."""

import shlex
import textwrap
from itertools import groupby
from pathlib import Path

import kvforensics
from kvforensics.analysis.findings import mechanisms
from kvforensics.analysis.views import terminal, wording
from kvforensics.analysis.views.wording import counted, printable
from kvforensics.audit import reproducer
from kvforensics.audit.reproducer import EngineSetup
from kvforensics.audit.results import IMPOSSIBLE, NOT_REACHED, REACHED, unreached
from kvforensics.audit.shrinking import gravest
from kvforensics.events.model import Record
from kvforensics.report import checks, to_markdown
from kvforensics.report import document as doc
from kvforensics.report.checks import Check

_WIDTH = 110
_CONTENTS = {"unwritten": "no KV", "prompt": "a prompt's KV", "answer": "an answer's KV", "copied": "transferred KV"}
_SHARINGS = {"private": "not shared", "shared": "shared while in use", "cached": "hit after its release"}


def _setting(record: Record) -> EngineSetup:
    return EngineSetup(*(record[name] for name in EngineSetup._fields))


def _headline(record: Record) -> str:
    if record["verdict"] == "inconclusive" and not wording.why_not_clean(record["analysis"]):
        return "no wrong read was found, but the audit is not complete"
    return wording.headline(record["analysis"])


def _traffic(record: Record) -> str:
    outcomes = ", ".join(f"{times:,} {outcome}" for outcome, times in sorted(record["requests"].items()))
    engine = printable(reproducer.releases(_setting(record))) or "an engine that was not recorded"
    sent = counted(sum(record["requests"].values()), "request")
    seeded = f" Exploring took {record['seconds']:,.0f} s, with seed {record['seed']}." * bool(record["scenarios"])
    return f"Sent {sent} to {engine}: {outcomes}.{seeded}"


def _examples(record: Record) -> list[str]:
    """One fault strikes again and again while it is shrunk, so each is shown once."""
    findings = record["analysis"]["findings"]
    leads = [gravest(group.findings) for group in mechanisms.grouped(findings)]
    more = len(findings) - len(leads)
    return terminal.finding_lines(leads) + [f"And {counted(more, 'more finding')} of the same faults.", ""] * bool(more)


def _remarks(record: Record) -> list[str]:
    surfaced, remarks = record["surfaced"], []
    if surfaced:
        first = f"{surfaced[0]['request']} has that of {surfaced[0]['marker_of']}"
        remarks.append(f"Another tenant's marker is in {counted(len(surfaced), 'answer')}: {first}.")
    if hung := record["timed_out"]:
        remarks.append(
            f"The engine left {counted(len(hung), 'request')} unanswered (first: {hung[0]}), and we hung up."
        )
    if saved := record["reproducer"]:
        size = counted(saved["requests"], "request")
        remarks.append(f"The reproducer has {size}. {reproducer.CONFIRMATIONS[saved['confirmed']]}")
    return remarks


def _mishaps(record: Record) -> list[str]:
    return [each for each in record["doubts"] if each not in unreached(record["scenarios"])]


def _doubts(record: Record) -> list[str]:
    """A finding ends the traffic, so what it left unreached is no news."""
    doubts = _mishaps(record) if record["analysis"]["findings"] else record["doubts"]
    return [*map(printable, doubts), *wording.unobserved(record["analysis"])]


def _unseen_cycles(record: Record) -> list[str]:
    unseen = [each for each in record["life_cycles"] if not each["slots"]]
    return [
        f"{_CONTENTS[content]}, {_SHARINGS[sharing]}, owner {'/'.join(each['ending'] for each in group)}"
        for (content, sharing), group in groupby(unseen, lambda each: (each["content"], each["sharing"]))
    ]


def _status(scenario: Record) -> str:
    if scenario["status"] == IMPOSSIBLE:
        return f"{IMPOSSIBLE}: {scenario['obstacle']}"
    if scenario["status"] == NOT_REACHED and not scenario["tries"]:
        return "not tried"
    tries = "1 try" if scenario["tries"] == 1 else f"{scenario['tries']:,} tries"
    return f"{NOT_REACHED} in {tries}" if scenario["status"] == NOT_REACHED else str(scenario["status"])


def _reach(record: Record) -> str:
    possible = [each for each in record["scenarios"] if each["status"] in (REACHED, NOT_REACHED)]
    reached, cycles = sum(each["status"] == REACHED for each in possible), record["life_cycles"]
    seen = sum(bool(each["slots"]) for each in cycles)
    return f"Reached {reached} of {len(possible)} scenarios, and {seen} of {len(cycles)} slot life cycles"


def _block(heading: str, lines: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, " " * 4, " " * 8, break_on_hyphens=False)
    return [heading, *map(wrapper.fill, lines), ""] if lines else []


def text(record: Record, output: Path) -> str:
    lines = [f"{record['verdict'].upper()}  {_headline(record)}", "", *_examples(record)]
    lines += [line for each in _remarks(record) for line in (each, "")]
    lines += _block("Not observed", _doubts(record))
    hazards = [f"{times:,} x {kind}: {meaning}" for kind, times, meaning in wording.hazard_lines(record["analysis"])]
    lines += _block("Hazards, which do not change the verdict", hazards)
    answers = [
        printable(f"{each['question']} {each['answer'].capitalize()}. {each['detail']}") for each in record["sheet"]
    ]
    lines += _block("Isolation sheet", answers)
    if record["scenarios"]:
        left = [f"{each['name']}: {_status(each)}" for each in record["scenarios"] if each["status"] != REACHED]
        left += [f"never seen: {each}" for each in _unseen_cycles(record)]
        lines += _block(_reach(record), left or ["none is left"])
    lines += [_traffic(record), f"All of this is in {output / 'audit.md'}."]
    if saved := record["reproducer"]:
        lines.append(f"Next: read {Path(saved['path'], 'README.md')}, and attach its folder to a bug report")
    elif record["analysis"]["findings"]:
        lines.append("Next: " + shlex.join(["kvforensics", "report", str(output / "capture"), "-o", "postmortem.html"]))
    return "\n".join(lines)


def markdown(record: Record) -> str:
    front: list[doc.Block] = [
        doc.Callout(record["verdict"], _headline(record), "plain"),
        doc.Paragraph(_traffic(record)),
    ]
    front += map(doc.Paragraph, _remarks(record))
    hazards: list[list[doc.Line]] = [
        [doc.Code(kind), f"{n:,}", meaning] for kind, n, meaning in wording.hazard_lines(record["analysis"])
    ]
    sheet = [[each["question"], doc.Strong(each["answer"]), each["detail"]] for each in record["sheet"]]
    scenarios = [
        [doc.Code(each["name"]), each["meaning"], _status(each), "yes" * each["required"]]
        for each in record["scenarios"]
    ]
    cycles = [
        [
            _CONTENTS[content],
            _SHARINGS[sharing],
            *(f"{each['slots']:,}" if each["slots"] else "never" for each in group),
        ]
        for (content, sharing), group in groupby(record["life_cycles"], lambda each: (each["content"], each["sharing"]))
    ]
    sections: dict[str, tuple[object, list[doc.Block]]] = {
        "Findings": (record["analysis"]["findings"], [doc.CodeBlock("\n".join(_examples(record)).rstrip())]),
        "Not observed": (_doubts(record), [doc.Bullets(_doubts(record))]),
        "Isolation sheet": (sheet, [doc.Table(["Question", "Answer", "Measured"], sheet, "ttt")]),
        "Hazards": (hazards, [doc.Table(["Hazard", "Times", "Meaning"], hazards, "wnt")]),
        "Scenarios": (scenarios, [doc.Table(["Scenario", "Reached when", "Status", "Required"], scenarios, "wttt")]),
        "Slot life cycles": (
            cycles,
            [
                doc.Paragraph("Slots that went on to another request, by what they held and how their owner ended."),
                doc.Table(["Held", "Sharing", "Finished", "Aborted", "Preempted"], cycles, "ttnnn"),
            ],
        ),
        "Set-up": (True, reproducer.set_up(_setting(record))),
    }
    shown = [doc.DocumentSection(title, blocks) for title, (has_content, blocks) in sections.items() if has_content]
    title, colophon = reproducer.releases(_setting(record)), f"Written by kvforensics {kvforensics.__version__}."
    return to_markdown.render(doc.Document("Audit", title or "no recorded engine", front, shown, colophon), {})


def as_checks(record: Record) -> list[Check]:
    def state(scenario: Record) -> str:
        return (
            checks.PASSED
            if scenario["status"] == REACHED
            else checks.INCONCLUSIVE
            if scenario["required"]
            else checks.SKIPPED
        )

    doubts = tuple(_mishaps(record))
    return [
        *checks.of_capture(record["analysis"]),
        Check(
            "all traffic was served and recorded",
            checks.INCONCLUSIVE if doubts else checks.PASSED,
            "".join(doubts[:1]),
            doubts,
        ),
        *(Check(f"scenario {each['name']}", state(each), _status(each)) for each in record["scenarios"]),
    ]
