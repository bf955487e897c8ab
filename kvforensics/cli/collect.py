"""Run a collector by itself, as a sidecar to `capture --socket-dir`."""

import argparse
import os
import signal
from pathlib import Path

from kvforensics.cli import guard_options, recording_options, shared
from kvforensics.collector.config import CollectorConfig
from kvforensics.errors import BadInput, cause_of, warn
from kvforensics.events.gap_reasons import GapReason

_GRACE_SECONDS = 8.0  # Docker kills after 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, type=Path, metavar="DIR", help="the capture's folder")
    parser.add_argument(
        "--socket-dir", required=True, type=Path, metavar="DIR", help="a folder shared with the engine's container"
    )
    recording_options.add_arguments(parser)
    guard_options.refuse_for_collector(parser)


def _stop_pipe() -> int:
    """A pipe that gets one byte for each stop signal. Ctrl-C writes two, which means: do not wait for the engines."""
    read_end, write_end = os.pipe()

    def on_signal(number: int, _frame: object) -> None:
        os.write(write_end, b".." if number == signal.SIGINT else b".")

    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, on_signal)
    return read_end


def run(arguments: argparse.Namespace) -> int:
    settings = recording_options.settings(arguments)
    options = recording_options.collector_options(arguments)
    config = CollectorConfig(str(arguments.output.absolute()), settings, {"origin": "capture"}, resume=True, **options)
    config.check()
    stop_pipe = _stop_pipe()  # before the slow import, so that an early signal is handled too
    from kvforensics.collector.main_loop import start_collector

    try:
        if collector := start_collector(config, stop_pipe):
            warn(f"{'on standby for' if collector.standby else 'collecting into'} {arguments.output}")
            collector.serve(stop_pipe, _GRACE_SECONDS, GapReason.OUTLIVED_COLLECTOR.message())
            warn(f"the capture is closed. {shared.next_step('analyze', arguments.output)}")
        status = 0
    except BadInput:
        raise
    except Exception as error:
        warn(f"the collector stopped ({cause_of(error)}); {arguments.output} keeps what was committed")
        status = shared.OWN_FAULT
    # A normal exit would wait for a thread that hangs in the GPU's driver, and close a file after a failed write.
    os._exit(status)
