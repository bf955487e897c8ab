"""HTTP to the addresses that the user gave, and to no other: no proxy is used and no redirect is followed."""

import contextlib
import http.client
import json
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from kvforensics.errors import BadInput

KEY_VARIABLE = "KVFORENSICS_API_KEY"
FAILURES = (OSError, http.client.HTTPException)
_MAX_BYTES = 1 << 24
_CONNECT_SECONDS = 10.0

JsonResponse = tuple[int, dict[str, Any]]  # the status, or 0 if there was no response, and the body


def api_key(variable: str = KEY_VARIABLE) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BadInput(f"{variable} has a character that no HTTP header may hold; set it to the key alone")
    return key


def require_authorized(address: "ServerAddress", status: int) -> None:
    if status in (401, 403):
        raise BadInput(f"{address} refused us with status {status}; put its API key in {KEY_VARIABLE}")


@dataclass(frozen=True)
class ServerAddress:
    host: str
    port: int
    secure: bool = False
    root: str = ""  # the path before /v1

    @staticmethod
    def parse(url: str) -> "ServerAddress":
        advice = "write it like http://127.0.0.1:8000"
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port
        except ValueError:
            raise BadInput(f"an address has no valid host and port; {advice}") from None
        if parts.username is not None or parts.query:
            raise BadInput(f"an address may hold no user, password or query; put an API key in {KEY_VARIABLE}")
        if parts.scheme not in ("http", "https") or not parts.hostname or not url.isascii() or " " in url:
            raise BadInput(f"{url!r} is not an HTTP address; {advice}")
        secure = parts.scheme == "https"
        root = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        return ServerAddress(parts.hostname, port or (443 if secure else 80), secure, root)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        scheme = "https" if self.secure else "http"
        return f"{scheme}://{host}:{self.port}{self.root}"

    def is_listening(self) -> bool:
        with contextlib.suppress(OSError), socket.create_connection((self.host, self.port), _CONNECT_SECONDS):
            return True
        return False


class HttpCall:
    """One HTTP request, which another thread may disconnect."""

    def __init__(
        self, address: ServerAddress, timeout: float | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        """`headers` are added to ours, and replace those of the same name."""
        kind = http.client.HTTPSConnection if address.secure else http.client.HTTPConnection
        self._connection = kind(address.host, address.port, timeout=_CONNECT_SECONDS)
        self._address = address
        self._timeout = timeout
        self._headers = headers or {}
        self._socket: socket.socket | None = None
        self._disconnected = threading.Event()

    @contextlib.contextmanager
    def open(self, path: str, body: Any = None, request_id: str | None = None) -> Iterator[http.client.HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        if request_id:
            headers["X-Request-Id"] = request_id
        if key := api_key():
            headers["Authorization"] = f"Bearer {key}"
        headers.update(self._headers)
        with contextlib.closing(self._connection) as connection:
            connection.connect()
            self._socket = connection.sock
            connection.sock.settimeout(self._timeout)
            if self._disconnected.is_set():
                raise ConnectionAbortedError
            data = None if body is None else json.dumps(body).encode()
            connection.request("GET" if body is None else "POST", self._address.root + path, data, headers)
            with connection.getresponse() as response:
                yield response

    def disconnect(self) -> None:
        self._disconnected.set()
        if self._socket:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


def _parse_json(data: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(data), dict):
            return value
    return {"message": data[:300].decode(errors="replace")}


def read_json(response: http.client.HTTPResponse) -> dict[str, Any]:
    return _parse_json(response.read(_MAX_BYTES))


def read_events(response: http.client.HTTPResponse) -> Iterator[dict[str, Any]]:
    """The JSON of each server-sent event."""
    while line := response.readline(_MAX_BYTES):
        if line.startswith(b"data:") and b"[DONE]" not in line[:16]:
            yield _parse_json(line[5:])


def fetch(address: ServerAddress, path: str, body: Any = None) -> JsonResponse:
    with contextlib.suppress(*FAILURES), HttpCall(address, _CONNECT_SECONDS).open(path, body) as response:
        return response.status, read_json(response)
    return 0, {}
