"""Save a running engine's block tables and raw KV at one step. The result reveals the requests' text."""

import argparse
import math
from pathlib import Path

from kvforensics.cli import recording_options, shared
from kvforensics.errors import BadInput
from kvforensics.text import first_few, plural

_MAX_NAMES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_collector_argument(parser)
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="OUT", help="a new folder for the snapshot")
    parser.add_argument(
        "--request",
        action="extend",
        nargs="+",
        default=[],
        metavar="ID",
        help="only these, by the client's or the engine's id (default: all in the step)",
    )
    parser.add_argument(
        "--max-size",
        default="1GiB",
        metavar="SIZE",
        help="refuse to copy more KV than this, as the engine waits for the copy (default: %(default)s)",
    )
    parser.add_argument(
        "--timeout", type=float, default=30, metavar="SECONDS", help="to wait for a step (default: %(default)g)"
    )


def _names(requests: list[str]) -> str:
    return first_few([name if name.isprintable() else repr(name) for name in requests], _MAX_NAMES)


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.collector import snapshot

    max_bytes = recording_options.parse_size("--max-size", arguments.max_size)
    output = arguments.output
    if not 0 < arguments.timeout < math.inf:
        raise BadInput("--timeout must be a number of seconds above 0")
    if output.resolve() == arguments.folder.resolve():
        raise BadInput(f"{output} is the recording's own folder; name a new one for the snapshot")
    taken = snapshot.take(arguments.folder, output, arguments.request, max_bytes, arguments.timeout)
    steps = f"{plural(len(taken.steps), 'step')} {', '.join(map(str, taken.steps))}"
    print(f"Saved the block tables and {taken.tensor_bytes / 1e6:,.2f} MB of KV at {steps}: {_names(taken.requests)}")
    if taken.absent:
        print(f"Live, but not in that step, so not saved: {_names(taken.absent)}")
    if taken.lacks_ranks:
        print("Some ranks do not report to this collector, so are not saved; take a snapshot on each host.")
    print(f"Raw KV reveals the text of these requests; guard {output} as you would their prompts.")
    print(f"Next, in Python: kvforensics.open({str(output)!r}).block_table({taken.requests[0]!r})")
    return 0
