"""What the report rests on, and the commands that give the same results."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from kvforensics.analysis import custody
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.report.data import ReportData, release_of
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
from kvforensics.report.phrases import MAX_SENTENCE, engine_name, listed, short, truncation_note
from kvforensics.report.sections import gpus
from kvforensics.store import manifest
from kvforensics.text import counted

TITLE = "Evidence"
_MAX_ROWS = 64
# For each state of the files, its tone and its meaning.
_STATES = {
    custody.INTACT: ("good", ": it matches its SHA-256 manifest"),
    custody.UNSEALED: ("doubt", ": with no manifest, changes to it cannot be ruled out"),
    custody.ALTERED: ("bad", ": it does not match its SHA-256 manifest"),
}


def state(data: ReportData) -> Line:
    worst = custody.state(data.evidence)
    unread = sum(folder.unread for folder in data.evidence)
    others = f". Not analysed: {counted(unread, 'other .h5 file')} beside it" if unread else ""
    if worst == custody.INTACT and data.analysis.coverage.unread:
        return Strong("Incomplete", "doubt"), f": what could be read matches its SHA-256 manifest{others}"
    tone, meaning = _STATES[worst]
    return Strong(worst.capitalize(), tone), meaning + others


def blocks(data: ReportData) -> Iterator[Block]:
    yield Heading("Environment")
    yield DefinitionList(list(_environment(data)))
    yield from _pools(data)
    yield from gpus.blocks(data)
    if not data.redacted:
        yield Heading("Files")
        yield from _files(data)
    yield Heading("To reproduce this")
    if data.redacted:
        yield Paragraph("Whoever holds the capture can cut a redacted copy with the same findings, for you to check:")
        yield CodeBlock("kvforensics export CAPTURE --redact -o extract\nkvforensics analyze extract")
    else:
        yield CodeBlock("\n".join(shlex.join(["kvforensics", *command]) for command in _commands(data)))


def _environment(data: ReportData) -> Iterator[tuple[Line, Line]]:
    instances = Counter(map(_engine_and_torch, data.sources))
    engines = (name if times == 1 else f"{name} ({times} recorded instances)" for name, times in instances.items())
    # Nothing from the original's file headers may reach a redacted report.
    folders = custody.folders(data.analysis) if data.redacted else data.evidence
    headers = [file.recorded for folder in folders for file in folder.files]
    yield "Engine", listed(engines, _MAX_ROWS) or "none was recorded"
    yield "Devices", gpus.models_and_drivers(data, headers)
    yield "Recorded with", listed(_recorder_and_flags(header) for header in headers if header) or "not on record"


def _engine_and_torch(source: Record) -> str:
    torch = f" on torch {short(source['torch'])}" if "torch" in source else ""
    return engine_name(*release_of(source)) + torch


def _recorder_and_flags(header: Record) -> str:
    tokens = " --tokens" if header.get("tokens") else ""
    return f"kvforensics {header.get('kvforensics')}, --tensors {header.get('tensors')}{tokens}"


def _pools(data: ReportData) -> Iterator[Block]:
    rows = []
    for stream in data.analysis.recorded_streams:
        for number, pool in stream.results.pools.items():
            sizes = (f"{pool.info[key]:,}" if pool.info.get(key) else "" for key in ("slots", "page", "context_length"))
            content = f"{pool.info.get('dtype', '')} {pool.info.get('shape', '')}".strip()
            rows.append([short(stream.pool_names[number]), *sizes, short(content)])
    if rows:
        yield Table(["Pool", "Slots", "Page", "Context length", "A slot holds"], rows[:_MAX_ROWS], "tnnnt")
        yield from truncation_note(len(rows), _MAX_ROWS, "pools")


def _files(data: ReportData) -> Iterator[Block]:
    rows: list[list[Line]] = []
    for folder in data.evidence:
        label = Strong(folder.state, _STATES[folder.state][0])
        rows += [[str(file.path), label, f"{file.size:,}", Code(file.digest)] for file in folder.files]
    if log := data.analysis.options.log:
        try:
            rows.append([str(log), "gateway's log", f"{log.stat().st_size:,}", Code(manifest.digest(log))])
        except (OSError, BadInput):
            rows.append([str(log), "gateway's log", "", "it can no longer be read"])
    yield Table(["File", "State", "Bytes", "SHA-256"], rows[:_MAX_ROWS], "twnt")
    yield from truncation_note(len(rows), _MAX_ROWS, "files", f"cat {manifest.NAME}")
    problems = [
        f"In {folder.path}: {short(text, MAX_SENTENCE)}." for folder in data.evidence for text in folder.problems
    ]
    if problems:
        yield Bullets(problems[:_MAX_ROWS])
    if any(folder.manifest for folder in data.evidence):
        yield Paragraph(
            "Whoever can change a capture can make its manifest anew. The commands below give each manifest's own "
            "digest as it is now: compare it with the one that was printed when the recording ended.",
            "aside",
        )


def _commands(data: ReportData) -> Iterator[list[str]]:
    options = data.analysis.options
    paths = list(map(_as_argument, data.analysis.paths))
    # Only `scope` and `report` have a use for a log without ids.
    captures = [*paths, *(options.flags if data.analysis.attribution else options.window_flags)]
    for folder in data.evidence[:_MAX_ROWS]:
        digest = [f"--digest={folder.manifest}"] if folder.manifest else []
        yield ["verify", _as_argument(folder.path), *digest]
    yield ["analyze", *captures]
    if data.findings:
        reader = data.groups[0].primary.reader.request
        if reader.isprintable() and not reader.startswith("-"):
            yield ["explain", reader, *captures]
        yield ["tenants", *captures]
    if data.estimate:
        yield ["scope", str(options.log), *paths, *options.log_flags]
    yield ["report", *paths, *options.flags, *data.options.flags]


def _as_argument(path: Path) -> str:
    """The path, written so that it is not taken for a flag."""
    return f"./{path}" if str(path).startswith("-") else str(path)
