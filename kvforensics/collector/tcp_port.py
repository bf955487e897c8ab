"""A port to listen on. One that is busy is tried again, as the collector before this one may still hold it."""

import os
import socket
import time

from kvforensics.collector.live_options import HostPort
from kvforensics.collector.pipeline import Warn

RETRY_SECONDS = 1.0


class TcpPort:
    def __init__(self, flag: str, address: HostPort, warn: Warn) -> None:
        self._flag, self._address, self._warn, self._due = flag, address, warn, 0.0

    def open(self) -> socket.socket | None:
        if time.monotonic() < self._due:
            return None
        self._due = time.monotonic() + RETRY_SECONDS
        family = socket.AF_INET6 if ":" in self._address.host else socket.AF_INET
        try:
            both = self._address.host == "::" and socket.has_dualstack_ipv6()
            return socket.create_server(self._address, family=family, backlog=128, dualstack_ipv6=both)
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            self._warn(
                "port", f"cannot open {self._address} for {self._flag} ({cause}); recording goes on, and retries"
            )
            return None
