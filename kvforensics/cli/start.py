"""Tell a collector on standby to record."""

import argparse
import contextlib
import time

from kvforensics.cli import shared
from kvforensics.cli.status import describe_engines
from kvforensics.collector.control import ControlClient
from kvforensics.events.settings import RECONNECT_SECONDS

_JOIN_SECONDS = 2.0

add_arguments = shared.add_collector_argument


def run(arguments: argparse.Namespace) -> int:
    with contextlib.closing(ControlClient(arguments.folder)) as collector:
        was_recording = collector.ask("start")["was_recording"]
        deadline = time.monotonic() + _JOIN_SECONDS
        engines = collector.ask("status")["engines"]
        # Wait until no more engines connect, so that a request sent after this command is recorded.
        while not was_recording and time.monotonic() < deadline:
            time.sleep(1.5 * RECONNECT_SECONDS)
            count_before = len(engines)
            engines = collector.ask("status")["engines"]
            if engines and len(engines) == count_before:
                break
    print(f"{'Already recording' if was_recording else 'Recording'}: {describe_engines(engines)}.")
    print(shared.next_step("stop", arguments.folder))
    return 0
