"""The collector process, as `launch.Collector` starts it, with its plan as the one argument."""

import contextlib
import os
import shutil
import signal
import sys
from typing import NoReturn

from kvforensics.collector.config import CollectorConfig
from kvforensics.collector.main_loop import start_collector
from kvforensics.errors import BadInput, cause_of, warn

_GRACE_SECONDS = 3.0


def _answer(line: str) -> None:
    """Only the first line is waited for."""
    with contextlib.suppress(OSError):
        os.write(sys.stdout.fileno(), os.fsencode(line + "\n"))


def main(plan: CollectorConfig) -> NoReturn:
    # A supervisor that stops a whole container signals us too, while the engine still has events to hand over.
    # Neither ignored nor blocked, which --on-finding's command would inherit.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    status, ending = 1, sys.stdin.fileno()
    try:
        if run := start_collector(plan, ending, lambda: _answer("waiting")):
            _answer(f"ready {run.settings.seed}")
            run.serve(ending, _GRACE_SECONDS, "an engine was still running when the command ended")
            shutil.rmtree(os.path.dirname(plan.settings.socket), ignore_errors=True)
            status = 0
    except BadInput as error:
        if plan.restarted:
            warn(str(error))
        _answer(f"refused {error}")
    except Exception as error:
        warn(f"the collector stopped ({cause_of(error)}); {plan.folder} keeps what was committed")
    # Before the writer is collected: after a failed write, closing the file would record a length that it lacks.
    os._exit(status)


if __name__ == "__main__":
    main(CollectorConfig.loads(sys.argv[1]))
