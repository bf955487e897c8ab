"""The HTTP server for metrics. Its threads see only what the collector's loop has handed them."""

import contextlib
import socket
import threading
import time

from prometheus_client import CollectorRegistry, MetricsHandler

from kvforensics.collector.live.part import Part
from kvforensics.collector.tcp_port import TcpPort

_MAX_CLIENTS = 16


class MetricsServer(Part):
    def __init__(self, port: TcpPort, registry: CollectorRegistry) -> None:
        self._port, self._clients = port, threading.Semaphore(_MAX_CLIENTS)
        self._handler = type("Handler", (MetricsHandler,), {"registry": registry, "timeout": 5})
        self._listener: socket.socket | None = None
        self.poll()

    def poll(self) -> None:
        if not self._listener and (listener := self._port.open()):
            self._listener = listener
            threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def _accept(self, listener: socket.socket) -> None:
        while listener.fileno() >= 0:
            self._clients.acquire()
            try:
                threading.Thread(target=self._answer, args=listener.accept(), daemon=True).start()
            except (OSError, RuntimeError):  # closed, or out of descriptors or threads
                self._clients.release()
                time.sleep(0.1)

    def _answer(self, connection: socket.socket, address: object) -> None:
        # Whatever a client sends or fails to send is its own trouble.
        with connection, contextlib.suppress(Exception):
            self._handler(connection, address, None)
        self._clients.release()

    def close(self) -> None:
        if self._listener:
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
