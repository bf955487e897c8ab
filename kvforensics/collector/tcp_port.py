"""A TCP port to listen on. A busy port is retried, as the previous collector may still hold it."""

import os
import socket
import time
from dataclasses import dataclass

from kvforensics.collector.live_options import HostPort
from kvforensics.collector.pipeline import Warn

RETRY_SECONDS = 1.0


@dataclass
class TcpPort:
    flag: str  # the option that named the port
    address: HostPort
    warn: Warn
    _retry_at: float = 0.0

    def try_listen(self) -> socket.socket | None:
        if time.monotonic() < self._retry_at:
            return None
        self._retry_at = time.monotonic() + RETRY_SECONDS
        family = socket.AF_INET6 if self.address.is_ipv6 else socket.AF_INET
        try:
            dual_stack = self.address.host == "::" and socket.has_dualstack_ipv6()
            return socket.create_server(self.address, family=family, backlog=128, dualstack_ipv6=dual_stack)
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            self.warn("port", f"cannot open {self.address} for {self.flag} ({cause}); recording goes on, and retries")
            return None
