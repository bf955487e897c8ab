"""Write a redacted copy with only what the findings need, to attach to a public issue."""

import argparse
import shlex
from pathlib import Path

from kvforensics.cli import opening
from kvforensics.errors import BadInput

_MAX_IDS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    opening.add_arguments(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="a new folder for the copy")
    parser.add_argument("--redact", action="store_true", help="keep only allowed fields, under pseudonyms (needed)")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument(
        "--finding",
        action="append",
        metavar="ID",
        help="such as F1; may be repeated (default: the first of each kind and cause)",
    )
    extent.add_argument("--whole", action="store_true", help="keep every request and finding")


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.analysis.redaction.destination import refuse_unfit
    from kvforensics.analysis.redaction.exporting import export
    from kvforensics.analysis.wording import counted

    if not arguments.redact:
        raise BadInput("export makes only redacted copies; add --redact, or copy the capture's folder to keep all")
    refuse_unfit(arguments.output, arguments.paths)  # before the wait
    capture = opening.capture(arguments)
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
    print(f"Next: kvforensics analyze {shlex.quote(str(copy.folder))}")
    return 0
