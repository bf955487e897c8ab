"""Say of one request whether it read another's KV, and whether its own was read."""

import argparse
import json

from kvforensics.cli import open_options, reveal_options, shared
from kvforensics.errors import BadInput
from kvforensics.text import printable

_EXIT_STATUSES = {"clean": 0, "unverified": 3, "not-recorded": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the engine's id for it or, with --tenants, the gateway's")
    open_options.add_arguments(parser)
    open_options.add_reading_arguments(parser)
    reveal_options.add_arguments(parser)
    shared.add_json_argument(parser, "the answer")
    parser.epilog = "Exit status: 0 clean, 1 it is in a finding, 2 bad input, 3 unverified or not recorded."


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.analysis.views.wording import MAX_FINDINGS
    from kvforensics.report.reveals import Reveals, reveal_all

    model, case = reveal_options.model_and_case(arguments)
    capture = open_options.open_capture(arguments, cache="recall")
    explanation = capture.explain(arguments.id)
    reveals = reveal_all(capture, explanation.result.findings[:MAX_FINDINGS], model, case) if model else Reveals({}, {})
    if arguments.json:
        answer = explanation.to_dict()
        if model:
            answer["revealed"] = [revelation.to_dict() for revelation in reveals.texts.values()]
            answer["not_revealed"] = reveals.refused
        print(json.dumps(answer))
    elif reveals.texts:
        refusals = [f"{finding}  not revealed: {printable(why)}" for finding, why in reveals.refused.items()]
        print(explanation, *reveals.texts.values(), *refusals, sep="\n\n")
    else:
        print(explanation)
    if reveals.refused and not reveals.texts:
        raise BadInput(next(iter(reveals.refused.values())))
    return _EXIT_STATUSES.get(explanation.outcomes[0], 1)
