"""The probe's connection to the collector: a ring for events, and a socket that says who is still alive."""

import ctypes
import json
import os
import socket
import weakref
from typing import Any

from kvforensics.errors import warn
from kvforensics.events.settings import Settings, same_user
from kvforensics.events.wire import Ring

_CLOSE_ON_EXEC = 1
_RING_BYTES = 1 << 26
_RING_BYTES_WITH_TENSORS = 1 << 28


def anonymous_memory() -> int:
    """A file that tokens can pass through without touching a disk."""
    # From libc: Pythons built for old systems, conda's among them, have no os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"kvforensics", _CLOSE_ON_EXEC)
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
            self.ring = self._greet(info)
        except BaseException:
            self._socket.close()
            raise
        self.info, self.open = info, True
        self.dismissed = self.gone = False  # the collector has stopped recording; it has hung up
        self.wishes: list[dict[str, Any]] = []
        open_links.add(id(self))
        _links.add(self)

    def _greet(self, info: dict[str, Any]) -> Ring:
        memory = anonymous_memory()
        try:
            raw = self.settings.tensors in ("findings", "all")
            os.ftruncate(memory, _RING_BYTES_WITH_TENSORS if raw else _RING_BYTES)
            ring = Ring(memory)
            socket.send_fds(self._socket, [json.dumps({**info, "pid": os.getpid()}).encode()], [memory])
            return ring
        finally:
            os.close(memory)

    def listen(self) -> None:
        """Add to `wishes` what the collector has asked for. Closes the link if the collector is gone."""
        if not self.open:
            return
        try:
            while message := self._socket.recv(1 << 17):
                if (wish := json.loads(message)).get("stop"):
                    self.dismissed = True
                else:
                    self.wishes.append(wish)
        except BlockingIOError:
            return
        except OSError:
            pass
        self.gone = True
        self.close()
        if not self.dismissed and not self.info.keys() & {"front_end", "wish"}:
            warn("the collector is gone; the engine goes on unrecorded until one is back")

    def close(self) -> None:
        self.open = False
        open_links.discard(id(self))
        self._socket.close()


open_links: set[int] = set()  # while it is empty, a hook has nothing to look up
_links: "weakref.WeakSet[CollectorLink]" = weakref.WeakSet()


def _close_inherited() -> None:
    """A forked child must neither write to its parent's ring nor make its parent seem alive."""
    for link in list(_links):
        link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)
