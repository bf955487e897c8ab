"""Where a line goes: standard error, and the operator's command. Neither can hold up the collector."""

import contextlib
import os
import queue
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable

from kvforensics.collector.pipeline import Warn

COMMAND_SECONDS = 60.0
_COMMANDS_AT_ONCE = 4
_MAX_WAITING = 1024
_STANDARD_ERROR = 2


class Outlet:
    """Lines wait here for threads of its own. Those that find no room are counted."""

    def __init__(self, deliver: Callable[[bytes], None], threads: int = 1) -> None:
        self.dropped = 0
        self._deliver = deliver
        self._lines: queue.Queue[bytes | None] = queue.Queue()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def put(self, line: bytes) -> bool:
        fits = self._lines.qsize() < _MAX_WAITING
        if fits:
            self._lines.put(line)
        self.dropped += not fits
        return fits

    def _work(self) -> None:
        while (line := self._lines.get()) is not None:
            self._deliver(line)

    def close(self, seconds: float) -> bool:
        """Returns whether all was delivered within that time."""
        deadline = time.monotonic() + seconds
        for _ in self._threads:
            self._lines.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)


def standard_error() -> Outlet:
    def write(line: bytes) -> None:
        with contextlib.suppress(OSError):
            while line:
                try:
                    line = line[os.write(_STANDARD_ERROR, line) :]
                except BlockingIOError:  # the engine shares the stream, and may have made it non-blocking
                    select.select([], [_STANDARD_ERROR], [])

    return Outlet(write)


def command(text: str, warn: Warn) -> Outlet:
    # The command would inherit a signal that is ignored, but not one that is handled.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)

    def run(line: bytes) -> None:
        try:
            failure = _run(text, line)
        except OSError as error:
            failure = f"could not be started ({error.strerror})"
        if failure:
            warn("on-finding", f"the command of --on-finding {failure}")

    return Outlet(run, _COMMANDS_AT_ONCE)


def _run(text: str, line: bytes) -> str | None:
    """Returns how it failed, if it did."""
    with subprocess.Popen(
        text, shell=True, stdin=subprocess.PIPE, stdout=_STANDARD_ERROR, start_new_session=True
    ) as process:
        try:
            process.communicate(line, COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return f"was ended after {COMMAND_SECONDS:g} s"
    if process.returncode < 0:
        return f"was ended by signal {-process.returncode}"
    return f"exited with status {process.returncode}" if process.returncode else None
