"""The collector process that `launch.CollectorProcess` starts. Its one argument is a `CollectorConfig` as JSON."""

import contextlib
import os
import shutil
import signal
import sys
from typing import NoReturn

from kvforensics.collector.config import CollectorConfig
from kvforensics.collector.main_loop import start_collector
from kvforensics.errors import BadInput, cause_of, warn
from kvforensics.events.gap_reasons import GapReason

_GRACE_SECONDS = 3.0


def _tell_parent(line: str) -> None:
    """The parent reads only the first line, and then closes the pipe."""
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), os.fsencode(line + "\n"))


def main(config: CollectorConfig) -> NoReturn:
    # A supervisor that stops a whole container signals us too, while the engine still has events to hand over.
    # The signals get an empty handler: --on-finding's command would inherit ignored or blocked ones.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    exit_status = 1
    stop_pipe = sys.stdin.fileno()
    try:
        if collector := start_collector(config, stop_pipe, lambda: _tell_parent("waiting")):
            _tell_parent(f"ready {collector.settings.seed}")
            collector.serve(stop_pipe, _GRACE_SECONDS, GapReason.OUTLIVED_COMMAND.message())
            shutil.rmtree(os.path.dirname(config.settings.socket), ignore_errors=True)
            exit_status = 0
    except BadInput as error:
        if config.restarted:
            warn(str(error))
        _tell_parent(f"refused {error}")
    except Exception as error:
        warn(f"the collector stopped ({cause_of(error)}); {config.folder} keeps what was committed")
    # Skip finalizers: after a failed write, closing the HDF5 file would record a length that it does not have.
    os._exit(exit_status)


if __name__ == "__main__":
    main(CollectorConfig.loads(sys.argv[1]))
