"""Say of one request whether it read another's KV, and whether its own was read."""

import argparse
import json

from kvforensics.cli import opening

_STATUSES = {"clean": 0, "unverified": 3, "not-recorded": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the engine's id for it or, with --tenants, the gateway's")
    opening.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    parser.epilog = "Exit status: 0 clean, 1 it is in a finding, 2 bad input, 3 unverified or not recorded."


def run(arguments: argparse.Namespace) -> int:
    explanation = opening.capture(arguments).explain(arguments.id)
    print(json.dumps(explanation.to_dict()) if arguments.json else explanation)
    return _STATUSES.get(explanation.outcomes[0], 1)
