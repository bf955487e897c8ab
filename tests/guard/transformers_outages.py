"""Run by `capture -o FOLDER`. Serves a request in each state of its collector, and prints what the client received."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import serve_plan

from kvforensics.collector.control import ControlClient
from kvforensics.errors import BadInput, Fault

SECONDS = 120  # an engine that hangs fails the test


def status_once(folder, condition):
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BadInput, Fault), contextlib.closing(ControlClient(folder)) as collector:
            if condition(status := collector.ask("status")):
                return status
        time.sleep(0.1)
    raise TimeoutError


def has_heard_of_an_outage(status):
    return any(status["guard"]["stopped_requests"].values()) or any(status["guard"]["unchecked_tokens"].values())


@contextlib.contextmanager
def suspended(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def main(folder):
    manager = serve_plan.build_manager({"batching": {"allow_block_sharing": False}})
    manager.warmup()
    manager.start()
    received = {}

    def serve(name):
        manager.add_request(list(range(100, 120)), name, 6, streaming=True)
        while not (output := manager.get_result(timeout=SECONDS)).is_finished():
            pass
        received[output.request_id] = [output.generated_tokens, output.error]

    serve("healthy")
    collector = status_once(folder, lambda status: True)["pid"]
    with suspended(collector):
        serve("suspended")
    status_once(folder, has_heard_of_an_outage)
    serve("resumed")
    with suspended(os.getppid()):  # or it would start another collector at once
        os.kill(collector, signal.SIGKILL)
        serve("killed")
    status_once(folder, has_heard_of_an_outage)
    time.sleep(0.2)  # an engine looks for a collector ten times a second
    serve("restarted")
    manager.stop()
    print(json.dumps(received))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
