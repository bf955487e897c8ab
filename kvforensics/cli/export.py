"""Copy a time window out of a capture, even a running one, or write a redacted copy for a public issue."""

import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from kvforensics.cli import open_options, shared
from kvforensics.errors import BadInput
from kvforensics.text import counted

if TYPE_CHECKING:
    from kvforensics.store.spans import Span

_MAX_IDS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    open_options.add_arguments(parser)
    open_options.add_reading_arguments(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="a new folder for the copy")
    parser.add_argument("--redact", action="store_true", help="keep only allowed fields, under pseudonyms")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument(
        "--finding",
        action="append",
        metavar="ID",
        help="such as F1; may be repeated (default: the first of each kind and cause)",
    )
    extent.add_argument("--whole", action="store_true", help="keep every request and finding")


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.analysis.loading import options
    from kvforensics.analysis.redaction import destination
    from kvforensics.store.folder import each_capture

    arguments.paths = each_capture(arguments.paths)
    window = options.window(arguments.since, arguments.until)
    has_window = arguments.since is not None or arguments.until is not None
    if not (arguments.redact or has_window):
        raise BadInput("add --redact for a copy to share, or --since or --until for an unredacted window of time")
    if not arguments.redact and (len(arguments.paths) > 1 or arguments.finding or arguments.tenants):
        raise BadInput("without --redact, export copies a window of one capture; give one PATH and no other choice")
    destination.require_empty_folder(arguments.output, arguments.paths)  # before the slow part
    if not arguments.redact:
        _copy_window(arguments.paths[0], arguments.output, window)
    elif has_window:
        _redact_window(arguments, window)
    else:
        _redact(arguments)
    print(shared.next_step("analyze", arguments.output))
    return 0


def _copy_window(source: Path, output: Path, window: "Span") -> None:
    from kvforensics.analysis.redaction import destination
    from kvforensics.store import exporting, manifest

    with destination.staged(output) as draft:
        copied = exporting.copy_window(source, draft, window)
    print(f"Wrote {output}: {copied.span}. It is not redacted.")
    if copied.findings_only:
        print("The segments of that time are gone. The copy has only their findings, and clears nobody.")
    if copied.starts_late:
        print("What was recorded before that is not in the copy, which clears nobody for that time.")
    for span in copied.missing:
        print(f"The recording lacks {span}. That is a gap in the copy.")
    print(f"Note the manifest's SHA-256 elsewhere: {manifest.digest(output / manifest.NAME)}")


def _redact_window(arguments: argparse.Namespace, window: "Span") -> None:
    """Copies the window of each capture to a temporary folder, and redacts the copies."""
    from kvforensics.store import exporting

    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=arguments.output.parent) as scratch:
        copies = [Path(scratch, str(index)) for index in range(len(arguments.paths))]
        for source, copy in zip(arguments.paths, copies, strict=True):
            copy.mkdir()
            exporting.copy_window(source, copy, window)
        _redact(argparse.Namespace(**vars(arguments) | {"paths": copies, "since": None, "until": None}))


def _redact(arguments: argparse.Namespace) -> None:
    from kvforensics.analysis.redaction.exporting import export

    analysis = open_options.open_capture(arguments).analysis
    copy = export(analysis, arguments.output, arguments.finding, minimal=not arguments.whole)
    kilobytes = sum(file.stat().st_size for file in copy.folder.iterdir()) / 1000
    requests = f"{copy.requests:,} of {counted(len(analysis.requests), 'request')}"
    findings = "as there is no finding to cut to"
    if analysis.summary.findings:
        findings = f"{len(copy.ids):,} of {counted(len(analysis.summary.findings), 'finding')}"
    print(f"Wrote {copy.folder} ({kilobytes:,.0f} kB): {requests}, {findings}.")
    if renamed := [f"{old} is {new}" for old, new in copy.ids.items() if old != new]:
        more = ", and so on" if len(renamed) > _MAX_IDS else ""
        print(f"In the copy, {', '.join(renamed[:_MAX_IDS])}{more}.")
    print("It has no tenant, id, token or date. It still shows lengths, slots, timing, shared prefixes and versions.")
