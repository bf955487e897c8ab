"""Runs a generator in a forked process, which sees this one's memory as it was, and may change its own copy."""

import contextlib
import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class ForkedGenerator(Generic[Item]):
    def __init__(self, generate: Callable[[], Iterable[Item]]) -> None:
        """`generate` must use no file and no lock: the child has neither our descriptors nor our other threads."""
        self._connection, childs_end = multiprocessing.Pipe()
        with childs_end:
            self._pid = os.fork()
            if self._pid:
                return
            try:
                gc.disable()  # a finalizer could write to an HDF5 file
                # A restarted collector must not find the folder locked, nor an engine its socket open.
                for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {childs_end.fileno()}:
                    with contextlib.suppress(OSError):
                        os.close(descriptor)
                for item in generate():
                    childs_end.send(item)
            finally:
                os._exit(0)

    def is_ready(self, timeout: float) -> bool:
        return self._connection.poll(timeout)

    def receive(self) -> Item:
        """Raises EOFError or OSError if the child has ended, for whatever reason."""
        item: Item = self._connection.recv()
        return item

    def close(self) -> None:
        self._connection.close()
        # If SIGCHLD is ignored, the child is reaped for us.
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            if not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
