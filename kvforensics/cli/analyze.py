"""Check captures and tell what was found."""

import argparse
import json

from kvforensics.cli import ci_options, open_options, shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    open_options.add_arguments(parser)
    open_options.add_reading_arguments(parser)
    shared.add_json_argument(parser)
    ci_options.add_arguments(parser)
    parser.epilog = shared.EXIT_STATUSES


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.report import checks

    forbidden = ci_options.forbidden_hazards(arguments)
    capture = open_options.open_capture(arguments, cache="keep")
    summary = capture.analysis.summary
    if arguments.json:
        print(json.dumps(summary.to_dict()))
    else:
        print(capture)
        print(shared.next_step("report", *arguments.paths, *capture.analysis.options.flags, "-o", "postmortem.html"))
    return ci_options.conclude(arguments, "analyze", checks.of_capture(summary), forbidden, capture)
