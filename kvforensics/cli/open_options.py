"""The arguments that say which captures to open, and how."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kvforensics.errors import BadInput, warn
from kvforensics.text import printable

if TYPE_CHECKING:
    from kvforensics.analysis.capture import Capture


def add_arguments(parser: argparse.ArgumentParser, paths: Literal["+", "*"] = "+") -> None:
    what = "a capture folder, a folder of those, or one .h5 file"
    parser.add_argument("paths", nargs=paths, type=Path, metavar="PATH", help=what)
    parser.add_argument("--tenants", type=Path, metavar="LOG", help="a gateway's request log, for tenants and its ids")
    add_column_argument(parser)
    add_time_arguments(parser)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    when = "such as 2026-08-27T14:02:07Z, or 10m for ten minutes ago"
    add("--since", metavar="TIME", help=f"start with the segment that has this time, {when}")
    add("--until", metavar="TIME", help="stop at this time")
    add("--jobs", type=int, metavar="N", help="check nodes in so many processes (default: one for each core)")
    add("--scheduler", metavar="ADDRESS", help="check nodes on this Dask cluster, whose workers see the same files")


def add_column_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--column",
        action="append",
        default=[],
        metavar="NAME=HEADER",
        help="what the log calls a column; may be repeated",
    )


def add_time_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--time-zone", metavar="ZONE", help="of the log's times that name none, such as Europe/Berlin (default: UTC)")
    add("--date-order", choices=("dmy", "mdy"), help="of the log's dates, such as 01/09/2026")


def columns(arguments: argparse.Namespace) -> dict[str, str]:
    pairs = [value.partition("=") for value in arguments.column]
    if not all(name and header for name, _, header in pairs):
        raise BadInput("write --column as NAME=HEADER, such as --column tenant=account_id")
    return {name: header for name, _, header in pairs}


def open_capture(
    arguments: argparse.Namespace,
    trace: bool = False,
    cache: Literal["keep", "recall"] | None = None,
    log_needs_ids: bool = True,
) -> "Capture":
    """With `cache`, the results of a slow check are saved for a later command, or taken from an earlier one."""
    from kvforensics.analysis.capture import Capture
    from kvforensics.analysis.core import analyze
    from kvforensics.analysis.loading.options import LoadOptions

    names = ("tenants", "time_zone", "date_order", "since", "until", "jobs", "scheduler")
    reading = {name: getattr(arguments, name) for name in names}
    options = LoadOptions(columns=columns(arguments), trace=trace, cache=cache, log_needs_ids=log_needs_ids, **reading)
    analysis = analyze([path.expanduser() for path in arguments.paths], options)
    for note in analysis.log_notes:
        warn(printable(note))
    if analysis.log and analysis.attribution:
        with_tenant = sum(request.tenant is not None for request in analysis.requests)
        header = analysis.log.sources.get("tenant")
        source = (
            f"; the log's are from column {header!r}" if header else "; the log has none: see --column tenant=HEADER"
        )
        warn(printable(f"with the log, {with_tenant:,} of {len(analysis.requests):,} requests have a tenant{source}"))
    return Capture(analysis)
