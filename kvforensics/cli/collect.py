"""Run a collector by itself, as a sidecar to `capture --socket-dir`."""

import argparse
import os
import signal
import sys
from pathlib import Path

from kvforensics.cli import recording_options
from kvforensics.collector.plan import Plan
from kvforensics.store import folder

_GRACE_SECONDS = 8.0  # Docker kills after 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="the capture's folder")
    parser.add_argument(
        "--socket-dir", required=True, type=Path, metavar="DIR", help="a folder shared with the engine's container"
    )
    recording_options.add_arguments(parser)


def _signals() -> int:
    """A pipe that gets a byte for each signal to stop. Ctrl-C counts twice: it waits for no engine."""
    ending, tell = os.pipe()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda received, _: os.write(tell, b".." if received == signal.SIGINT else b"."))
    return ending


def run(arguments: argparse.Namespace) -> int:
    settings, options = recording_options.settings(arguments), recording_options.options(arguments)
    plan = Plan(str(arguments.output.absolute()), settings, {"origin": "capture"}, **options)
    plan.check()
    plan.key()
    ending = _signals()
    from kvforensics.collector.running import Run

    folder.create(arguments.output, resume=True)
    collector = Run(plan)
    print(f"kvforensics: collecting into {arguments.output}", file=sys.stderr)
    collector.serve(ending, _GRACE_SECONDS, "an engine was still running when its collector ended")
    print(f"kvforensics: the capture is closed. Next: kvforensics analyze {arguments.output}", file=sys.stderr)
    return 0
