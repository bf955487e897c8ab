"""A connection between two collectors that hold the same key. Nothing here waits.

Each side sends a random challenge. The caller answers first, so a stranger gets nothing to test guesses of the key
against. Messages then go under AES-GCM, with a key for each direction of this connection and a counter as the nonce.
"""

import hmac
import secrets
import socket
import struct
import time

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

HEARTBEAT_SECONDS = 1.0
SILENT_SECONDS = 10.0
_GREETING = b"kvforensics peers 1\n"
_CHALLENGE_BYTES = _PROOF_BYTES = 32
_TAG_BYTES = 16
_LENGTH = struct.Struct("<I")
_READ_BYTES, _READS_A_TURN = 1 << 16, 256


class ChannelError(Exception):
    """The connection is of no more use. The message says why."""


class WrongKey(ChannelError):
    pass


class PeerChannel:
    def __init__(self, connection: socket.socket, key: bytes, calling: bool, max_message: int) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.trusted = False
        self.heard = self._spoke = time.monotonic()
        self._connection, self._key, self._calling, self._max_message = connection, key, calling, max_message
        self._challenge, self._challenges = secrets.token_bytes(_CHALLENGE_BYTES), b""
        self._incoming, self._outgoing = bytearray(), bytearray(_GREETING + self._challenge)
        self._sent = self._received = 0

    @property
    def unsent(self) -> int:
        return len(self._outgoing)

    def send(self, message: bytes) -> None:
        sealed = self._sealing.encrypt(self._sent.to_bytes(12, "little"), message, None)
        self._outgoing += _LENGTH.pack(len(sealed))
        self._outgoing += sealed
        self._sent, self._spoke = self._sent + 1, time.monotonic()

    def flush(self) -> None:
        try:
            while self._outgoing:
                del self._outgoing[: self._connection.send(self._outgoing, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError as error:
            raise ChannelError(error.strerror) from None

    def exchange(self) -> list[bytes]:
        """Send what is waiting, and return the messages that have come."""
        messages: list[bytes] = []
        for _ in range(_READS_A_TURN):
            if not self._read(quietly=bool(messages)):
                break
            if not self.trusted:
                self._shake_hands()
            while self.trusted and (message := self._next_message()) is not None:
                messages += [message] if message else []
        if time.monotonic() - self.heard > SILENT_SECONDS:
            raise ChannelError("it does not answer")
        if self.trusted and not self._outgoing and time.monotonic() - self._spoke > HEARTBEAT_SECONDS:
            self.send(b"")
        if not messages:
            self.flush()
        return messages

    def _read(self, quietly: bool) -> bool:
        """Quietly, the connection's end is left for the next turn, so that its last messages count."""
        try:
            data, why = self._connection.recv(_READ_BYTES), "it hung up"
        except BlockingIOError:
            return False
        except OSError as error:
            data, why = b"", str(error.strerror)
        if not data and not quietly:
            raise ChannelError(why)
        self._incoming += data
        if data and self.trusted:
            self.heard = time.monotonic()
        return bool(data)

    def _take(self, size: int) -> bytes | None:
        if len(self._incoming) < size:
            return None
        data = bytes(self._incoming[:size])
        del self._incoming[:size]
        return data

    def _derive(self, use: bytes, callers: bool) -> bytes:
        return hmac.digest(self._key, _GREETING + use + bytes([callers]) + self._challenges, "sha256")

    def _shake_hands(self) -> None:
        if not self._challenges:
            if not _GREETING.startswith(self._incoming[: len(_GREETING)]):
                raise ChannelError("what answers there is not the --listen of a collector of this version")
            if (hello := self._take(len(_GREETING) + _CHALLENGE_BYTES)) is None:
                return
            if (theirs := hello[len(_GREETING) :]) == self._challenge:  # TCP can join a local port to itself
                raise ChannelError("only an echo answers")
            self._challenges = self._challenge + theirs if self._calling else theirs + self._challenge
            if self._calling:
                self._outgoing += self._derive(b"proof", True)
        if (proof := self._take(_PROOF_BYTES)) is None:
            return
        right = hmac.compare_digest(proof, self._derive(b"proof", not self._calling))
        if not self._calling:
            self._outgoing += self._derive(b"proof", False) if right else secrets.token_bytes(_PROOF_BYTES)
            self.flush()
        if not right:
            raise WrongKey("its key does not match")
        self._sealing = AESGCM(self._derive(b"frame", self._calling))
        self._opening = AESGCM(self._derive(b"frame", not self._calling))
        self.trusted, self.heard = True, time.monotonic()

    def _next_message(self) -> bytes | None:
        if len(self._incoming) < _LENGTH.size:
            return None
        [length] = _LENGTH.unpack_from(self._incoming)
        if length > self._max_message + _TAG_BYTES:
            raise ChannelError("it sent a message past the size limit")
        if (frame := self._take(_LENGTH.size + length)) is None:
            return None
        try:
            message = self._opening.decrypt(self._received.to_bytes(12, "little"), frame[_LENGTH.size :], None)
        except InvalidTag:
            raise ChannelError("a message was changed on its way") from None
        self._received += 1
        return message

    def close(self) -> None:
        self._connection.close()
