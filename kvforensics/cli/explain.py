"""Say of one request whether it read another's KV, and whether its own was read."""

import argparse
import json

from kvforensics.cli import open_options, reveal_options
from kvforensics.errors import BadInput

_STATUSES = {"clean": 0, "unverified": 3, "not-recorded": 3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the engine's id for it or, with --tenants, the gateway's")
    open_options.add_arguments(parser)
    open_options.add_reading_arguments(parser)
    reveal_options.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the answer as JSON")
    parser.epilog = "Exit status: 0 clean, 1 it is in a finding, 2 bad input, 3 unverified or not recorded."


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.analysis.views.terminal import MAX_FINDINGS
    from kvforensics.analysis.views.wording import printable

    source = reveal_options.asked(arguments)
    capture = open_options.capture(arguments, memo="recall")
    explanation = capture.explain(arguments.id)
    facts = explanation.to_dict()
    revealed, refused = [], {}
    if source:
        for finding in facts["findings"][:MAX_FINDINGS]:
            try:
                revealed.append(capture.reveal(finding["id"], *source))
            except BadInput as error:
                refused[finding["id"]] = str(error)
    if arguments.json:
        texts = {"revealed": [each.to_dict() for each in revealed], "not_revealed": refused} if source else {}
        print(json.dumps(facts | texts))
    else:
        reasons = [f"{finding}  not revealed: {printable(why)}" for finding, why in refused.items() if revealed]
        print(*[explanation, *revealed, *reasons], sep="\n\n")
    if refused and not revealed:
        raise BadInput(next(iter(refused.values())))
    return _STATUSES.get(explanation.outcomes[0], 1)
