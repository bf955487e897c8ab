"""Write a report, in HTML or Markdown."""

import argparse
from pathlib import Path

from kvforensics.cli import opening


def add_arguments(parser: argparse.ArgumentParser) -> None:
    opening.add_arguments(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="ending in .html or .md")


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.report.render import format_of, write_report

    format_of(arguments.output)
    capture = opening.capture(arguments)
    files = write_report(capture, arguments.output)
    print(f"Verdict: {capture.verdict}. Wrote {' and '.join(map(str, files))}")
    return 0
