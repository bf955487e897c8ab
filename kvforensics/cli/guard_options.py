"""`--guard`. It changes the engine, so it belongs to the `capture` that starts the engine, and not to `collect`."""

import argparse
from dataclasses import replace

from kvforensics.errors import BadInput
from kvforensics.events.settings import GUARD_POLICIES, MAX_GUARD_WAIT_SECONDS, STRICT, Settings
from kvforensics.probe.transport.refusal import refusal_message
from kvforensics.text import printable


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


def refuse_for_collector(parser: argparse.ArgumentParser) -> None:
    """Without this, argparse would call the flags unknown, and not say where they go."""

    def refuse(_: str) -> None:
        parser.error("the guard runs in the engine; give it there: kvforensics capture --socket-dir DIR --guard -- ...")

    parser.add_argument("--guard", "--guard-wait", nargs="?", const="", type=refuse, help=argparse.SUPPRESS)


def check_command(arguments: argparse.Namespace, command: list[str]) -> None:
    """Refuse before the engine loads its model. A sidecar's flags are not known here."""
    if arguments.guard != STRICT:
        return
    from kvforensics.doctor.guard import why_unverifiable

    has_peers = bool(arguments.peer) or arguments.output is None
    if reasons := why_unverifiable(command, has_peers=has_peers, has_fingerprints=arguments.tensors != "none"):
        raise BadInput(refusal_message(printable(". Also: ".join(reasons))))


def apply(arguments: argparse.Namespace, settings: Settings) -> Settings:
    wait = Settings.guard_wait if arguments.guard_wait is None else arguments.guard_wait
    if not arguments.guard:
        if arguments.guard_wait is not None:
            raise BadInput("--guard-wait does nothing by itself; add --guard")
        return settings
    if not 0 < wait <= MAX_GUARD_WAIT_SECONDS:
        raise BadInput(f"--guard-wait must be above 0 and at most {MAX_GUARD_WAIT_SECONDS:g} seconds")
    if arguments.standby:
        raise BadInput("on standby nothing is checked, so --guard would stop nothing; leave out one of the two")
    return replace(settings, guard=arguments.guard, guard_wait=wait)
