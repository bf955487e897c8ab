"""Copy a time window out of a capture, even a running one, or write a redacted copy for a public issue."""

import argparse
import shlex
import tempfile
from pathlib import Path

from kvforensics.cli import open_options
from kvforensics.errors import BadInput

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
    from kvforensics.store import exporting, manifest

    wanted = options.window(arguments.since, arguments.until)
    windowed, output = arguments.since is not None or arguments.until is not None, arguments.output
    if not (arguments.redact or windowed):
        raise BadInput("add --redact for a copy to share, or --since or --until for an unredacted window of time")
    if not arguments.redact and (len(arguments.paths) > 1 or arguments.finding or arguments.tenants):
        raise BadInput("without --redact, export copies a window of one capture; give one PATH and no other choice")
    destination.require_empty_folder(output, arguments.paths)  # before the wait
    if not arguments.redact:
        with destination.staged(output) as draft:
            copied = exporting.copy_window(arguments.paths[0], draft, wanted)
        print(f"Wrote {output}: {copied.span}. It is not redacted.")
        if copied.starts_late:
            print("What was recorded before that is not in the copy, which clears nobody for that time.")
        for span in copied.missing:
            print(f"The recording lacks {span}. That is a gap in the copy.")
        print(f"Note the manifest's SHA-256 elsewhere: {manifest.digest(output / manifest.NAME)}")
    elif windowed:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as scratch:
            sources, arguments.paths = arguments.paths, [Path(scratch, str(n)) for n in range(len(arguments.paths))]
            for source, copy in zip(sources, arguments.paths, strict=True):
                copy.mkdir()
                exporting.copy_window(source, copy, wanted)
            arguments.since = arguments.until = None
            _redact(arguments)
    else:
        _redact(arguments)
    print(f"Next: kvforensics analyze {shlex.quote(str(output))}")
    return 0


def _redact(arguments: argparse.Namespace) -> None:
    from kvforensics.analysis.redaction.exporting import export
    from kvforensics.analysis.views.wording import counted

    capture = open_options.capture(arguments)
    copy = export(capture, arguments.output, arguments.finding, minimal=not arguments.whole)
    findings, requests = len(capture._summary["findings"]), len(capture._requests)
    size = sum(file.stat().st_size for file in copy.folder.iterdir())
    print(
        f"Wrote {copy.folder} ({size / 1000:,.0f} kB): {copy.requests:,} of {counted(requests, 'request')}, "
        + (f"{len(copy.ids):,} of {counted(findings, 'finding')}." if findings else "as there is no finding to cut to.")
    )
    if renamed := [f"{old} is {new}" for old, new in copy.ids.items() if old != new]:
        print(f"In the copy, {', '.join(renamed[:_MAX_IDS])}{', and so on' * (len(renamed) > _MAX_IDS)}.")
    print("It has no tenant, id, token or date. It still shows lengths, slots, timing, shared prefixes and versions.")
