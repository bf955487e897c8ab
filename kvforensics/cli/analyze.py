"""Check captures and tell what was found."""

import argparse
import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from kvforensics.cli import ci_options, open_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    open_options.add_arguments(parser)
    open_options.add_reading_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    ci_options.add_arguments(parser)
    parser.epilog = "Exit status: 0 clean, 1 leak or corrupt, 2 bad input, 3 inconclusive, 4 a fault in kvforensics."


def next_step(paths: list[Path], options: Sequence[str] = ()) -> str:
    return "Next: " + shlex.join(["kvforensics", "report", *map(str, paths), *options, "-o", "postmortem.html"])


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.report import checks

    forbidden = ci_options.forbidden_hazards(arguments)
    capture = open_options.capture(arguments, memo="keep")
    print(
        json.dumps(capture.to_dict())
        if arguments.json
        else f"{capture}\n{next_step(arguments.paths, capture._options)}"
    )
    return ci_options.conclude(arguments, "analyze", checks.of_capture(capture._summary), forbidden, capture)
