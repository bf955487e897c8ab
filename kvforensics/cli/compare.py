"""Put two captures side by side, and say whether the first one's faults are fixed."""

import argparse
import json
from pathlib import Path

import kvforensics
from kvforensics.cli import ci_options, shared


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("before", type=Path, metavar="BEFORE", help="a capture, or a folder with one for each server")
    add("after", type=Path, metavar="AFTER", help="likewise: after the fix or upgrade, or of the canary")
    shared.add_json_argument(parser)
    ci_options.add_arguments(parser)
    parser.epilog = (
        "Exit status: 0 fixed or clean, 1 not fixed, regressed or coverage lost, 2 bad input, 3 inconclusive, "
        "4 a fault in kvforensics."
    )


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.report import checks

    forbidden = ci_options.forbidden_hazards(arguments)
    comparison = kvforensics.compare(arguments.before, arguments.after)
    print(json.dumps(comparison.to_dict()) if arguments.json else comparison)
    results = checks.of_comparison(comparison.result)
    return ci_options.conclude(arguments, "compare", results, forbidden, comparison.before, comparison.after)
