"""How `start`, `stop`, `status` and `snapshot` reach a collector: JSON lines on a Unix socket, for the same user."""

import contextlib
import json
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvforensics.collector import directories
from kvforensics.errors import BadInput, Fault
from kvforensics.events.settings import same_user
from kvforensics.store.folder import private_opener

POINTER_FILE = "CONTROL"  # holds the socket's path, and is in the capture's folder while its collector runs
Message = dict[str, Any]

_MAX_LINE_BYTES = 1 << 20
_MAX_CLIENTS = 64
_SEND_SECONDS = 0.5
_REPLY_SECONDS = 30.0


class ControlServer:
    def __init__(
        self, folder: Path, path: str, handle: Callable[[int, Message], Message], on_disconnect: Callable[[int], None]
    ) -> None:
        """Both callbacks get a number that identifies the client. `handle` returns the reply to a message."""
        self._pointer_file = folder / POINTER_FILE
        self._path = path
        self._handle = handle
        self._on_disconnect = on_disconnect
        self._listener = directories.listen(path, socket.SOCK_STREAM)
        self._clients: dict[socket.socket, bytes] = {}  # each with its unfinished line
        self._pointer_written = False

    @property
    def has_clients(self) -> bool:
        return bool(self._clients)

    def fileno(self) -> int:
        """Readable when a client connects."""
        return self._listener.fileno()

    def poll(self) -> None:
        if not self._pointer_written:
            self._write_pointer()
        with contextlib.suppress(OSError):
            while len(self._clients) < _MAX_CLIENTS:
                client = self._listener.accept()[0]
                if same_user(client):
                    self._clients[client] = b""
                else:
                    client.close()
        for client in list(self._clients):
            if not self._serve(client):
                self._on_disconnect(client.fileno())
                del self._clients[client]
                client.close()

    def _write_pointer(self) -> None:
        """Retried at each poll, as the disk may be full for now."""
        with contextlib.suppress(OSError):
            self._pointer_file.unlink(missing_ok=True)
            with open(self._pointer_file, "xb", opener=private_opener) as file:
                file.write(os.fsencode(self._path))
            self._pointer_written = True

    def _serve(self, client: socket.socket) -> bool:
        """Returns whether to keep the connection."""
        try:
            client.setblocking(False)
            received = client.recv(_MAX_LINE_BYTES)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        *lines, self._clients[client] = (self._clients[client] + received).split(b"\n")
        for line in lines:
            try:
                reply = self._handle(client.fileno(), json.loads(line))
            except BadInput as error:
                reply = {"refused": str(error)}
            except (ValueError, LookupError, TypeError):
                reply = {"refused": "the collector does not know that command; use the same release of kvforensics"}
            try:
                client.settimeout(_SEND_SECONDS)
                client.sendall(json.dumps(reply).encode() + b"\n")
            except OSError:
                return False
        return bool(received) and len(self._clients[client]) < _MAX_LINE_BYTES

    def close(self) -> None:
        for connection in (self._listener, *self._clients):
            connection.close()
        for path in (self._pointer_file, self._path):
            with contextlib.suppress(OSError):
                os.unlink(path)


class ControlClient:
    def __init__(self, folder: Path) -> None:
        """Connect to the collector that is writing to `folder`."""
        self._folder = folder
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_REPLY_SECONDS)
        try:
            with (folder / POINTER_FILE).open("rb") as pointer:
                self.path = os.fsdecode(pointer.read(256))
            self._socket.connect(self.path)
            if not same_user(self._socket):
                raise PermissionError
        except PermissionError:
            self._socket.close()
            raise BadInput(f"the collector of {folder} is another user's; run this as that user") from None
        except (OSError, ValueError):
            self._socket.close()
            where = "give the -o folder of a running `capture` or `collect`, on its host and in its container"
            raise BadInput(f"no collector is running for {folder}; {where}") from None
        self._replies = self._socket.makefile("rb")

    def ask(self, command: str, **arguments: Any) -> Message:
        try:
            self._socket.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")
            reply: Message = json.loads(self._replies.readline())
        except TimeoutError:
            raise Fault(f"the collector of {self._folder} does not answer; see whether it is stopped") from None
        except (OSError, ValueError):
            raise Fault(f"the collector of {self._folder} has gone; try again once it is back") from None
        if "refused" in reply:
            raise BadInput(reply["refused"])
        return reply

    def close(self) -> None:
        self._replies.close()
        self._socket.close()
