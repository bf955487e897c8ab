"""Delivers alert lines to standard error and to the operator's command, on threads, so neither blocks the collector."""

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
_CONCURRENT_COMMANDS = 4
_MAX_QUEUED = 1024
_STDERR = 2


class AlertSink:
    """A queue of lines with its worker threads. Lines that do not fit are dropped, and counted."""

    def __init__(self, deliver: Callable[[bytes], None], threads: int = 1) -> None:
        self.dropped = 0
        self._deliver = deliver
        self._queue: queue.Queue[bytes | None] = queue.Queue()
        self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def put(self, line: bytes) -> bool:
        if self._queue.qsize() >= _MAX_QUEUED:
            self.dropped += 1
            return False
        self._queue.put(line)
        return True

    def _work(self) -> None:
        while (line := self._queue.get()) is not None:
            self._deliver(line)

    def close(self, timeout: float) -> bool:
        """Returns whether everything was delivered in time."""
        deadline = time.monotonic() + timeout
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return not any(thread.is_alive() for thread in self._threads)


def stderr_sink() -> AlertSink:
    def write(line: bytes) -> None:
        with contextlib.suppress(OSError):
            while line:
                try:
                    line = line[os.write(_STDERR, line) :]
                except BlockingIOError:  # the engine shares the stream, and may have made it non-blocking
                    select.select([], [_STDERR], [])

    return AlertSink(write)


def command_sink(command: str, warn: Warn) -> AlertSink:
    # The command would inherit a signal that is ignored, but not one that has a handler.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)

    def deliver(line: bytes) -> None:
        try:
            failure = _run_command(command, line)
        except OSError as error:
            failure = f"could not be started ({error.strerror})"
        if failure:
            warn("on-finding", f"the command of --on-finding {failure}")

    return AlertSink(deliver, _CONCURRENT_COMMANDS)


def _run_command(command: str, line: bytes) -> str | None:
    """Returns how it failed, if it did."""
    with subprocess.Popen(
        command, shell=True, stdin=subprocess.PIPE, stdout=_STDERR, start_new_session=True
    ) as process:
        try:
            process.communicate(line, COMMAND_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return f"was ended after {COMMAND_SECONDS:g} s"
    if process.returncode < 0:
        return f"was ended by signal {-process.returncode}"
    return f"exited with status {process.returncode}" if process.returncode else None
