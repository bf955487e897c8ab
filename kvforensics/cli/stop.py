"""Tell a collector to stop recording and go on standby. The engine serves on."""

import argparse
import contextlib

from kvforensics.cli import shared
from kvforensics.collector.control import ControlClient

add_arguments = shared.add_collector_argument


def run(arguments: argparse.Namespace) -> int:
    with contextlib.closing(ControlClient(arguments.folder)) as collector:
        was_recording = collector.ask("stop")["was_recording"]
    print("Stopped recording; on standby." if was_recording else "Already on standby.")
    print(shared.next_step("analyze", arguments.folder))
    return 0
