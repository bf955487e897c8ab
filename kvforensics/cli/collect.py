"""Run a collector by itself, as a sidecar to `capture --socket-dir`."""

import argparse
import os
import signal
from pathlib import Path

from kvforensics.cli import recording_options
from kvforensics.collector.config import CollectorConfig
from kvforensics.errors import BadInput, cause_of, warn

_GRACE_SECONDS = 8.0  # Docker kills after 10
_OWN_FAULT = 4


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
    settings, options = recording_options.settings(arguments), recording_options.collector_options(arguments)
    plan = CollectorConfig(str(arguments.output.absolute()), settings, {"origin": "capture"}, resume=True, **options)
    plan.check()
    ending = _signals()
    from kvforensics.collector.main_loop import start_collector

    try:
        if collector := start_collector(plan, ending):
            warn(f"{'on standby for' if collector.standby else 'collecting into'} {arguments.output}")
            collector.serve(ending, _GRACE_SECONDS, "an engine was still running when its collector ended")
            warn(f"the capture is closed. Next: kvforensics analyze {arguments.output}")
        status = 0
    except BadInput:
        raise
    except Exception as error:
        warn(f"the collector stopped ({cause_of(error)}); {arguments.output} keeps what was committed")
        status = _OWN_FAULT
    # Without waiting for a thread that hangs in the GPU's driver, or closing a file after a failed write.
    os._exit(status)
