"""The HTTP server for metrics. Its threads see only what the main loop has published."""

import contextlib
import socket
import threading
import time
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from kvforensics.collector.pipeline import PipelineObserver
from kvforensics.collector.tcp_port import TcpPort

_MAX_CLIENTS = 16  # more wait in the listen backlog
_CLIENT_TIMEOUT_SECONDS = 5


class _BoundedHttpServer(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, registry: CollectorRegistry) -> None:
        handler = type("Handler", (MetricsHandler,), {"registry": registry, "timeout": _CLIENT_TIMEOUT_SECONDS})
        super().__init__(listener.getsockname(), handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self._free_threads = threading.Semaphore(_MAX_CLIENTS)

    def get_request(self) -> tuple[socket.socket, Any]:
        self._free_threads.acquire()
        try:
            return super().get_request()
        except OSError:  # closed, or out of descriptors
            self._free_threads.release()
            time.sleep(0.1)
            raise

    def close_request(self, request: Any) -> None:
        super().close_request(request)
        self._free_threads.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A bad client must not put a traceback among the alerts on standard error."""


class MetricsServer(PipelineObserver):
    def __init__(self, port: TcpPort, registry: CollectorRegistry) -> None:
        self._port = port
        self._registry = registry
        self._server: _BoundedHttpServer | None = None
        self.poll()

    def poll(self) -> None:
        if not self._server and (listener := self._port.try_listen()):
            self._server = _BoundedHttpServer(listener, self._registry)
            threading.Thread(target=self._serve, args=(self._server,), daemon=True).start()

    @staticmethod
    def _serve(server: _BoundedHttpServer) -> None:
        with server:
            server.serve_forever()

    def close(self) -> None:
        """Frees the port at once. `shutdown` gets a thread, as it can wait for a slow client."""
        if self._server:
            with contextlib.suppress(OSError):
                self._server.socket.shutdown(socket.SHUT_RDWR)
            threading.Thread(target=self._server.shutdown, daemon=True).start()
