"""Write a postmortem, in HTML or Markdown."""

import argparse
from pathlib import Path

from kvforensics.cli import open_options, reveal_options
from kvforensics.text import printable


class _PrintBlankNotes(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from kvforensics.report.notes import BLANK

        print(BLANK, end="")
        parser.exit()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    open_options.add_arguments(parser)
    open_options.add_reading_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", required=True, type=Path, metavar="FILE", help="ending in .html or .md")
    add("--notes", type=Path, metavar="FILE", help="what only a person knows: contact, consequences, owners")
    add("--blank-notes", action=_PrintBlankNotes, nargs=0, help="print a notes file to fill in, and exit")
    add("--redact", action="store_true", help="for an engine's maintainers: pseudonyms, and no notes, dates or paths")
    add("--after", type=Path, metavar="PATH", help="a later capture, by which to say whether it is fixed")
    reveal_options.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.report.options import ReportOptions
    from kvforensics.report.postmortem import write_report

    model, case = reveal_options.model_and_case(arguments)
    options = ReportOptions(arguments.output, arguments.notes, arguments.redact, model, case, arguments.after)
    capture = open_options.open_capture(arguments, trace=not arguments.redact, log_needs_ids=False)
    files, remarks = write_report(capture, options)
    lines = [f"Verdict: {capture.verdict}. Wrote {', '.join(map(str, files))}", *remarks]
    print(*map(printable, lines), sep="\n")
    return 0
