"""One end of the socket between a guard and the collector. It never blocks."""

import socket
from collections import deque

from kvforensics.events import guard
from kvforensics.events.guard import Message


class GuardChannel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.open = True
        self.unsent: deque[Message] = deque()
        self._socket = connection

    def fileno(self) -> int:
        return self._socket.fileno()

    def flush(self) -> None:
        """Send as many of `unsent` as the socket takes."""
        try:
            while self.unsent and self.open:
                self._socket.send(guard.encode(self.unsent[0]), socket.MSG_NOSIGNAL)
                self.unsent.popleft()
        except OSError:  # it is full, or `receive` is about to find it closed
            pass

    def receive(self) -> list[Message]:
        messages = []
        while self.open:
            try:
                data = self._socket.recv(guard.MAX_MESSAGE_BYTES)
            except BlockingIOError:
                break
            except ConnectionResetError:  # the other end left messages unread. What it sent is still to be had
                continue
            if data:
                messages.append(guard.decode(data))
            else:
                self.close()
        return messages

    def close(self) -> None:
        self.open = False
        self._socket.close()
