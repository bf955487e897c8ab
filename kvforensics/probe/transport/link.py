"""A connection to the collector: a shared-memory ring for events, and a Unix socket for commands and liveness."""

import contextlib
import ctypes
import json
import os
import secrets
import select
import socket
import weakref
from typing import Any

from kvforensics.errors import warn
from kvforensics.events.ring import Ring
from kvforensics.events.settings import Settings, same_user

_MFD_CLOEXEC = 1
_RING_BYTES = 1 << 26
_RING_BYTES_WITH_TENSORS = 1 << 28
_PROCESS = secrets.token_hex(8)  # a restarted container has the same pids again

open_links: set[int] = set()  # while this is empty, hooks return at once
_links: "weakref.WeakSet[CollectorLink]" = weakref.WeakSet()


def anonymous_memory() -> int:
    """The descriptor of an in-memory file, so that tokens never touch a disk."""
    # Through libc, since Pythons built for old systems, such as conda's, have no os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kvforensics", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


class CollectorLink:
    def __init__(self, settings: Settings, info: dict[str, Any]) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        try:
            self._socket.connect(settings.socket)
            if not same_user(self._socket):
                raise PermissionError
            self.settings = settings.published()
            self.ring = self._share_ring(info)
        except BaseException:
            self._socket.close()
            raise
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)
        self.info = info
        self.open = True
        self.recording_stopped = False  # the collector has said that it stops on purpose
        self.collector_gone = False  # it has closed the socket
        self.commands: list[dict[str, Any]] = []  # its requests for raw KV or for a snapshot
        open_links.add(id(self))
        _links.add(self)

    def _share_ring(self, info: dict[str, Any]) -> Ring:
        memory = anonymous_memory()
        try:
            sends_raw_kv = self.settings.tensors in ("findings", "all")
            os.ftruncate(memory, _RING_BYTES_WITH_TENSORS if sends_raw_kv else _RING_BYTES)
            ring = Ring(memory)
            handshake = {**info, "pid": os.getpid(), "process": _PROCESS}
            if self.settings.guard:
                handshake["guard"] = self.settings.guard
            socket.send_fds(self._socket, [json.dumps(handshake).encode()], [memory])
            return ring
        finally:
            os.close(memory)

    def wake(self) -> None:
        """Have the collector read the ring now, and not at its next poll."""
        with contextlib.suppress(OSError):
            self._socket.send(b".", socket.MSG_NOSIGNAL)

    def listen(self) -> None:
        """Read the collector's commands without blocking. Closes the link if the collector is gone."""
        if not self.open or not self._poller.poll(0):  # far cheaper than a `recv` that raises
            return
        try:
            while message := self._socket.recv(1 << 17):
                command = json.loads(message)
                if command.get("stop"):
                    self.recording_stopped = True
                else:
                    self.commands.append(command)
        except BlockingIOError:
            return
        except OSError:
            pass
        self.collector_gone = True
        self.close()
        records_steps = not self.info.keys() & {"front_end", "wish"}  # not an HTTP process's link, or a snapshot's
        if records_steps and not self.recording_stopped:
            warn("the collector is gone; the engine goes on unrecorded until one is back")

    def close(self) -> None:
        self.open = False
        open_links.discard(id(self))
        self._socket.close()


def _close_after_fork() -> None:
    """A forked child must neither write to its parent's ring nor make its parent seem alive."""
    for link in list(_links):
        link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_after_fork)
