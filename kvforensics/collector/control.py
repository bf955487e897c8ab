"""How `start`, `stop`, `status` and `snapshot` reach a collector: lines of JSON on a socket for the same user only."""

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

POINTER = "CONTROL"  # in the capture's folder, while its collector runs: the socket's path
Message = dict[str, Any]

_MAX_LINE, _MAX_CALLERS = 1 << 20, 64
_SEND_SECONDS, _ANSWER_SECONDS = 0.5, 30.0


class ControlServer:
    """The collector's end. `answer` gets each caller's number and message; `left` hears when one has hung up."""

    def __init__(
        self, folder: Path, path: str, answer: Callable[[int, Message], Message], left: Callable[[int], None]
    ) -> None:
        self._pointer, self._path, self._answer, self._left = folder / POINTER, path, answer, left
        self._listener = directories.listen(path, socket.SOCK_STREAM)
        self._callers: dict[socket.socket, bytes] = {}
        self._pointed = False

    @property
    def busy(self) -> bool:
        return bool(self._callers)

    def poll(self) -> None:
        if not self._pointed:
            self._point()
        with contextlib.suppress(OSError):
            while len(self._callers) < _MAX_CALLERS:
                caller = self._listener.accept()[0]
                if same_user(caller):
                    self._callers[caller] = b""
                else:
                    caller.close()
        for caller in list(self._callers):
            if not self._serve(caller):
                self._left(caller.fileno())
                del self._callers[caller]
                caller.close()

    def _point(self) -> None:
        """Tried at each poll: the disk may be full for now."""
        with contextlib.suppress(OSError):
            self._pointer.unlink(missing_ok=True)
            with open(os.open(self._pointer, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(os.fsencode(self._path))
            self._pointed = True

    def _serve(self, caller: socket.socket) -> bool:
        """Returns whether the caller is still there."""
        try:
            caller.setblocking(False)
            heard = caller.recv(_MAX_LINE)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        *lines, self._callers[caller] = (self._callers[caller] + heard).split(b"\n")
        for line in lines:
            try:
                reply = self._answer(caller.fileno(), json.loads(line))
            except BadInput as error:
                reply = {"refused": str(error)}
            except (ValueError, LookupError, TypeError):
                reply = {"refused": "the collector does not know that command; use the same release of kvforensics"}
            try:
                caller.settimeout(_SEND_SECONDS)
                caller.sendall(json.dumps(reply).encode() + b"\n")
            except OSError:
                return False
        return bool(heard) and len(self._callers[caller]) < _MAX_LINE

    def close(self) -> None:
        for each in (self._listener, *self._callers):
            each.close()
        for path in (self._pointer, self._path):
            with contextlib.suppress(OSError):
                os.unlink(path)


class ControlClient:
    """A command's end."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._socket = folder, socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_ANSWER_SECONDS)
        try:
            with (folder / POINTER).open("rb") as pointer:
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
