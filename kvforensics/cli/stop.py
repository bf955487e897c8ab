"""Tell a collector to stop recording and go on standby. The engine serves on."""

import argparse
import contextlib

from kvforensics.cli import shared
from kvforensics.collector.control import ControlClient
from kvforensics.errors import BadInput
from kvforensics.events.settings import STRICT


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_collector_argument(parser)
    parser.add_argument("--force", action="store_true", help="also if an engine's --guard depends on this collector")


def _refuse_under_guard(collector: ControlClient) -> None:
    guards = collector.ask("status")["guard"]["guards"]
    if any(guards.values()):
        effect = "abort every request" if guards[STRICT] else "let all output through unchecked"
        raise BadInput(f"an engine's guard would {effect} until `kvforensics start`; add --force to stop anyway")


def run(arguments: argparse.Namespace) -> int:
    with contextlib.closing(ControlClient(arguments.folder)) as collector:
        if not arguments.force:
            _refuse_under_guard(collector)
        was_recording = collector.ask("stop")["was_recording"]
    print("Stopped recording; on standby." if was_recording else "Already on standby.")
    print(shared.next_step("analyze", arguments.folder))
    return 0
