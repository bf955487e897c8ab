"""Say whose data was read and whom to notify, or write out one tenant's facts."""

import argparse
import json
from pathlib import Path

import kvforensics
from kvforensics.cli import opening
from kvforensics.errors import BadInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    opening.add_arguments(parser)
    opening.add_reading_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the table as JSON")
    parser.add_argument("--export", metavar="TENANT", help="write this tenant's facts, naming no other, to -o")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="ending in .csv or .md")


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.analysis import story

    if (arguments.export is None) != (arguments.output is None):
        raise BadInput("give --export and -o together, as in: --export acme -o acme.md")
    capture = opening.capture(arguments, memo="recall")
    if arguments.output:
        kvforensics.export_tenant(capture, arguments.export, arguments.output)
        print(f"Wrote {arguments.output}")
    else:
        print(json.dumps({"tenants": capture._tenants}) if arguments.json else story.tenants(capture._tenants))
    return 0
