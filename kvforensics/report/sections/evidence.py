"""What the report rests on, and the commands that give the same results."""

import shlex
from collections import Counter
from collections.abc import Iterator

from kvforensics.analysis import custody
from kvforensics.analysis.views.wording import counted
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.report.data import ReportData
from kvforensics.report.document import (
    Block,
    Bullets,
    Code,
    CodeBlock,
    DefinitionList,
    Heading,
    Line,
    Paragraph,
    Strong,
    Table,
)
from kvforensics.report.phrases import engine_name, left_out, listed, short
from kvforensics.report.sections import gpus
from kvforensics.store import manifest

TITLE = "Evidence"
MAX_ROWS = 64
_STATES = {
    custody.INTACT: ("good", ": it matches its SHA-256 manifest"),
    custody.UNSEALED: ("doubt", ": with no manifest, changes to it cannot be ruled out"),
    custody.ALTERED: ("bad", ": it does not match its SHA-256 manifest"),
}


def state(inquiry: ReportData) -> Line:
    word = custody.state(inquiry.evidence)
    unread = sum(folder.unread for folder in inquiry.evidence)
    beside = f". Not analysed: {counted(unread, 'other .h5 file')} beside it" * bool(unread)
    if word == custody.INTACT and inquiry.capture._coverage.unread:
        return Strong("Incomplete", "doubt"), ": what could be read matches its SHA-256 manifest" + beside
    return Strong(word.capitalize(), _STATES[word][0]), _STATES[word][1] + beside


def blocks(inquiry: ReportData) -> Iterator[Block]:
    yield Heading("Environment")
    yield DefinitionList(list(_environment(inquiry)))
    yield from _pools(inquiry)
    yield from gpus.blocks(inquiry)
    if not inquiry.redacted:
        yield Heading("Files")
        yield from _files(inquiry)
    yield Heading("To reproduce this")
    yield from _for_maintainers() if inquiry.redacted else _commands(inquiry)


def _recorded(inquiry: ReportData) -> list[Record]:
    # Nothing that the original's files say of themselves may reach a redacted report.
    folders = custody.folders(inquiry.capture) if inquiry.redacted else inquiry.evidence
    return [each.recorded for folder in folders for each in folder.exhibits]


def _environment(inquiry: ReportData) -> Iterator[tuple[Line, Line]]:
    runs = Counter(
        engine_name(str(each.get("engine")), str(each.get("version", "")))
        + (f" on torch {short(each['torch'])}" if "torch" in each else "")
        for each in inquiry.sources
    )
    engines = (name + f" ({times} recorded instances)" * (times > 1) for name, times in runs.items())
    yield "Engine", listed(engines, MAX_ROWS) or "none was recorded"
    recorded = _recorded(inquiry)
    yield "Devices", gpus.described(inquiry, recorded)
    options = (
        f"kvforensics {info.get('kvforensics')}, --tensors {info.get('tensors')}"
        + " --tokens" * bool(info.get("tokens"))
        for info in recorded
        if info
    )
    yield "Recorded with", listed(options) or "not on record"


def _pools(inquiry: ReportData) -> Iterator[Block]:
    rows = [
        [
            short(part.pool_names[number]),
            *(f"{pool.info[key]:,}" if pool.info.get(key) else "" for key in ("slots", "page", "context_length")),
            short(f"{pool.info.get('dtype', '')} {pool.info.get('shape', '')}".strip()),
        ]
        for part in inquiry.capture._recorded
        for number, pool in part.results.pools.items()
    ]
    if rows:
        yield Table(["Pool", "Slots", "Page", "Context length", "A slot holds"], rows[:MAX_ROWS], "tnnnt")
        yield from left_out(rows, MAX_ROWS, "pools", "kvforensics analyze --json")


def _files(inquiry: ReportData) -> Iterator[Block]:
    rows: list[list[Line]] = []
    for folder in inquiry.evidence:
        found = Strong(folder.state, _STATES[folder.state][0])
        rows += [[str(each.path), found, f"{each.size:,}", Code(each.digest)] for each in folder.exhibits]
    if log := inquiry.capture._log:
        try:
            rows.append([str(log), "gateway's log", f"{log.stat().st_size:,}", Code(manifest.digest(log))])
        except (OSError, BadInput):
            rows.append([str(log), "gateway's log", "", "it can no longer be read"])
    yield Table(["File", "State", "Bytes", "SHA-256"], rows[:MAX_ROWS], "twnt")
    yield from left_out(rows, MAX_ROWS, "files", f"cat {manifest.NAME}")
    if problems := [f"In {each.path}: {short(text, 600)}." for each in inquiry.evidence for text in each.problems]:
        yield Bullets(problems[:MAX_ROWS])
    if any(folder.manifest for folder in inquiry.evidence):
        yield Paragraph(
            "Whoever can change a capture can make its manifest anew. The commands below give each manifest's own "
            "digest as it is now: compare it with the one that was printed when the recording ended.",
            "aside",
        )


def _commands(inquiry: ReportData) -> Iterator[Block]:
    capture = inquiry.capture
    paths = [f"./{path}" if str(path).startswith("-") else str(path) for path in capture.paths]
    opened = [*paths, *capture._options]
    commands = [
        ["verify", *[f"--digest={folder.manifest}"] * bool(folder.manifest), "--", str(folder.path)]
        if str(folder.path).startswith("-")
        else ["verify", str(folder.path), *[f"--digest={folder.manifest}"] * bool(folder.manifest)]
        for folder in inquiry.evidence[:MAX_ROWS]
    ]
    commands += [["analyze", *opened]]
    if inquiry.findings:
        reader = inquiry.groups[0].lead["reader"]["request"]
        commands += [["explain", reader, *opened]] * (reader.isprintable() and not reader.startswith("-"))
        commands += [["tenants", *opened]]
    if inquiry.estimate and inquiry.estimate.scope:
        columns = [each for each in capture._options if each.startswith("--column=")]
        commands += [["scope", str(capture._log), *paths, *columns]]
    commands += [["report", *opened, *inquiry.options]]
    yield CodeBlock("\n".join(shlex.join(["kvforensics", *each]) for each in commands))


def _for_maintainers() -> Iterator[Block]:
    yield Paragraph("Whoever holds the capture can cut a redacted copy with the same findings, for you to check:")
    yield CodeBlock("kvforensics export CAPTURE --redact -o extract\nkvforensics analyze extract")
