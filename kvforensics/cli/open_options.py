"""The arguments that name a capture, for each command that reads one."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kvforensics.errors import BadInput

if TYPE_CHECKING:
    from kvforensics.analysis.capture import Capture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a capture folder or one .h5 file")
    parser.add_argument("--tenants", type=Path, metavar="LOG", help="a gateway's request log, for tenants and its ids")
    add_column_argument(parser)


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add, when = parser.add_argument, "such as 2026-08-27T14:02:07Z, or 10m for ten minutes ago"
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


def columns(arguments: argparse.Namespace) -> dict[str, str]:
    pairs = [each.partition("=") for each in arguments.column]
    if not all(name and header for name, _, header in pairs):
        raise BadInput("write --column as NAME=HEADER, such as --column tenant=account_id")
    return {name: header for name, _, header in pairs}


def capture(
    arguments: argparse.Namespace, trace: bool = False, memo: Literal["keep", "recall"] | None = None
) -> "Capture":
    from kvforensics.analysis.capture import Capture
    from kvforensics.analysis.views.wording import printable

    how = {name: getattr(arguments, name) for name in ("since", "until", "jobs", "scheduler")}
    opened = Capture(
        *arguments.paths, tenants=arguments.tenants, columns=columns(arguments), trace=trace, _memo=memo, **how
    )
    if log := opened._attribution:
        named = sum(each["tenant"] is not None for each in opened._requests)
        for note in [*log.notes, f"with the log, {named:,} of {len(opened._requests):,} requests have a tenant"]:
            print(f"kvforensics: {printable(note)}", file=sys.stderr)
    return opened
