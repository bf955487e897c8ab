"""Copy a time window out of a capture, even a running one, or write a redacted copy for a public issue."""

import argparse
import math
import re
import shlex
import tempfile
import time
from pathlib import Path

from kvforensics.cli import opening
from kvforensics.errors import BadInput

_MAX_IDS = 8
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    opening.add_arguments(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="a new folder for the copy")
    parser.add_argument("--redact", action="store_true", help="keep only allowed fields, under pseudonyms")
    when = "such as 2026-08-27T14:02:07Z, or 10m for ten minutes ago"
    parser.add_argument(
        "--since", metavar="TIME", help=f"copy from the start of the segment that has this time, {when}"
    )
    parser.add_argument("--until", metavar="TIME", help="copy up to this time")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument(
        "--finding",
        action="append",
        metavar="ID",
        help="such as F1; may be repeated (default: the first of each kind and cause)",
    )
    extent.add_argument("--whole", action="store_true", help="keep every request and finding")


def _moment(typed: str | None, otherwise: float) -> float:
    from kvforensics.gateway.values import moment

    if typed is None:
        return otherwise
    if ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", typed):
        return time.time() - float(ago[1]) * _SECONDS[ago[2]]
    return moment(typed, None)


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.analysis import destination
    from kvforensics.store import manifest, window

    since, until = _moment(arguments.since, -math.inf), _moment(arguments.until, math.inf)
    windowed, output = arguments.since is not None or arguments.until is not None, arguments.output
    if not (arguments.redact or windowed):
        raise BadInput("add --redact for a copy to share, or --since or --until for an unredacted window of time")
    if since > until:
        raise BadInput("--since is later than --until; swap them")
    if not arguments.redact and (len(arguments.paths) > 1 or arguments.finding or arguments.tenants):
        raise BadInput("without --redact, export copies a window of one capture; give one PATH and no other choice")
    destination.refuse_unfit(output, arguments.paths)  # before the wait
    if not arguments.redact:
        with destination.staged(output) as draft:
            span = window.copy(arguments.paths[0], draft, since, until)
        print(f"Wrote {output}: {span}. It is not redacted.")
        print(f"Note the manifest's SHA-256 elsewhere: {manifest.digest(output / manifest.NAME)}")
    elif windowed:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=output.parent) as scratch:
            sources, arguments.paths = arguments.paths, [Path(scratch, str(n)) for n in range(len(arguments.paths))]
            for source, copy in zip(sources, arguments.paths, strict=True):
                copy.mkdir()
                window.copy(source, copy, since, until)
            _redact(arguments)
    else:
        _redact(arguments)
    print(f"Next: kvforensics analyze {shlex.quote(str(output))}")
    return 0


def _redact(arguments: argparse.Namespace) -> None:
    from kvforensics.analysis.redaction.exporting import export
    from kvforensics.analysis.wording import counted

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
