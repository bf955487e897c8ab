"""Length-prefixed messages over TLS between two collectors. No call blocks, not even during the handshake."""

import contextlib
import socket
import ssl
import struct
import time

from kvforensics.collector.peers import tls

HEARTBEAT_SECONDS = 1.0
SILENT_SECONDS = 10.0
_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16
_MAX_READS_PER_POLL = 256
# OpenSSL's reasons for when this side refuses the other's certificate, and for when the other side refuses ours.
_CERTIFICATE_REFUSED = ("CERTIFICATE_VERIFY_FAILED", "TLSV1_ALERT_UNKNOWN_CA", "TLSV1_ALERT_DECRYPT_ERROR")


class ChannelError(Exception):
    """The connection must be closed. The message says why."""


class WrongKey(ChannelError):
    pass


class PeerChannel:
    def __init__(self, connection: socket.socket, key: bytes, server_side: bool, max_message_bytes: int) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.authenticated = False
        self.heard_at = time.monotonic()  # does not advance during the handshake, which therefore has a deadline
        self._sent_at = self.heard_at
        self._socket = connection
        self._max_message_bytes = max_message_bytes
        self._tls_input = ssl.MemoryBIO()
        self._tls_output = ssl.MemoryBIO()
        self._tls = tls.context(key, server_side).wrap_bio(self._tls_input, self._tls_output, server_side)
        self._plaintext = bytearray()  # received, and not yet a whole message
        self._unsent = bytearray()  # encrypted, and not yet accepted by the socket
        self._decrypt()  # starts the handshake

    @property
    def unsent_bytes(self) -> int:
        return len(self._unsent) + self._tls_output.pending

    def send(self, message: bytes) -> None:
        """Queue a message until `flush`. An empty one is a heartbeat."""
        self._tls.write(_LENGTH.pack(len(message)) + message)
        self._sent_at = time.monotonic()

    def flush(self) -> None:
        self._unsent += self._tls_output.read()
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError as error:
            raise ChannelError(error.strerror) from None

    def poll(self) -> list[bytes]:
        """Return the messages that have arrived. If there are none, flush."""
        messages: list[bytes] = []
        for _ in range(_MAX_READS_PER_POLL):
            try:
                data = self._receive()
            except ChannelError:
                if messages:  # deliver these first; the next poll finds the connection closed
                    break
                raise
            if not data:
                break
            self._tls_input.write(data)
            self._decrypt()
            messages += self._pop_messages()
            if self.authenticated:
                self.heard_at = time.monotonic()
        if time.monotonic() - self.heard_at > SILENT_SECONDS:
            raise ChannelError("it does not answer")
        if self.authenticated and not self.unsent_bytes and time.monotonic() - self._sent_at > HEARTBEAT_SECONDS:
            self.send(b"")
        if not messages:
            self.flush()
        return messages

    def _receive(self) -> bytes:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return b""
        except OSError as error:
            raise ChannelError(error.strerror) from None
        if not data:
            raise ChannelError("it hung up")
        return data

    def _decrypt(self) -> None:
        """Advance the handshake, and then decrypt all complete TLS records."""
        try:
            if not self.authenticated:
                self._tls.do_handshake()
                self.authenticated = True
            while data := self._tls.read(_READ_BYTES):
                self._plaintext += data
            raise ChannelError("it hung up")
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError as error:
            with contextlib.suppress(ChannelError):
                self.flush()  # TLS's alert tells the other side why
            if self.authenticated:
                raise ChannelError("a message was changed on its way") from None
            if self._tls.selected_alpn_protocol() == tls.PROTOCOL and error.reason in _CERTIFICATE_REFUSED:
                raise WrongKey("its key does not match") from None
            raise ChannelError("what answers there is not the --listen of a collector of this version") from None

    def _pop_messages(self) -> list[bytes]:
        messages = []
        while len(self._plaintext) >= _LENGTH.size:
            [length] = _LENGTH.unpack_from(self._plaintext)
            if length > self._max_message_bytes:
                raise ChannelError("it sent a message past the size limit")
            end = _LENGTH.size + length
            if len(self._plaintext) < end:
                break
            if length:
                messages.append(bytes(self._plaintext[_LENGTH.size : end]))
            del self._plaintext[:end]
        return messages

    def close(self) -> None:
        self._socket.close()
