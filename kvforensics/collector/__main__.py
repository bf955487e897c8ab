"""The collector process, as `launch.Collector` starts it, with its plan as the one argument."""

import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from kvforensics.collector.plan import Plan
from kvforensics.collector.running import Run
from kvforensics.errors import BadInput

_GRACE_SECONDS = 3.0


def main(plan: Plan) -> NoReturn:
    # A supervisor that stops a whole container signals us too, while the engine still has events to hand over.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    status = 0
    try:
        run = Run(plan)
        print("ready", run.settings.seed, flush=True)
        run.serve(sys.stdin.fileno(), _GRACE_SECONDS, "an engine was still running when the command ended")
    except BadInput as error:
        print("refused", error, flush=True)
        status = 1
    except Exception as error:
        # Other messages could quote an event.
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__
        print(f"kvforensics: the collector stopped ({cause}); {plan.folder} keeps what was committed", file=sys.stderr)
        status = 1
    if not status:
        shutil.rmtree(Path(plan.settings.socket).parent, ignore_errors=True)
    sys.stderr.flush()
    # Before the writer is collected: after a failed write, closing the file would record a length that it lacks.
    os._exit(status)


if __name__ == "__main__":
    main(Plan.loads(sys.argv[1]))
