"""`--guard`. It changes the engine, so it belongs to the `capture` that starts the engine, and not to `collect`."""

import argparse
from dataclasses import replace

from kvforensics.errors import BadInput
from kvforensics.events.settings import GUARD_POLICIES, Settings

_MAX_WAIT_SECONDS = 600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--guard",
        nargs="?",
        const=GUARD_POLICIES[0],
        choices=GUARD_POLICIES,
        help="hold each token until its reads are checked, and abort a request that read wrong KV; "
        "`strict` also aborts one that could not be verified",
    )
    parser.add_argument(
        "--guard-wait",
        type=float,
        metavar="SECONDS",
        help=f"the longest that output waits for the checker (default: {Settings.guard_wait:g})",
    )


def apply(arguments: argparse.Namespace, settings: Settings) -> Settings:
    wait = Settings.guard_wait if arguments.guard_wait is None else arguments.guard_wait
    if not arguments.guard:
        if arguments.guard_wait is not None:
            raise BadInput("--guard-wait does nothing by itself; add --guard")
        return settings
    if not 0 < wait <= _MAX_WAIT_SECONDS:
        raise BadInput(f"--guard-wait must be above 0 and at most {_MAX_WAIT_SECONDS:g} seconds")
    if arguments.standby:
        raise BadInput("on standby nothing is checked, so --guard would stop nothing; leave out one of the two")
    return replace(settings, guard=arguments.guard, guard_wait=wait)
