"""A receiver's connections to the senders' collectors. It reconnects, and warns of silence and of a wrong key."""

import socket
import time
from collections.abc import Callable

from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.live_options import HostPort
from kvforensics.collector.peers import channel, messages
from kvforensics.collector.peers.channel import ChannelError, PeerChannel, WrongKey
from kvforensics.collector.peers.messages import TransferQuery, TransferReply
from kvforensics.collector.peers.resolver import PeerResolver

SILENT = "silent-peer"
KEY_MISMATCH = "key-mismatch"
KEY_ADVICE = "give both the same --key-file. Until then, reads of the KV that passes between them are unverified"
MAX_PEERS = 256
RECONNECT_SECONDS = 0.5


class SenderConnection:
    def __init__(self, address: HostPort, resolved: bool) -> None:
        self.address = address
        self.resolved = resolved  # if not, `address` is still the name
        self.channel: PeerChannel | None = None
        self.problem: str | None = None  # SILENT or KEY_MISMATCH
        self.last_error = "it does not answer" if resolved else "its name does not resolve"
        self.heard_at = time.monotonic()
        self._reconnect_at = 0.0

    @property
    def connected(self) -> bool:
        return bool(self.channel and self.channel.authenticated)

    def connect_if_due(self, key: bytes) -> None:
        if self.channel or not self.resolved or time.monotonic() < self._reconnect_at:
            return
        try:
            connection = socket.socket(socket.AF_INET6 if self.address.is_ipv6 else socket.AF_INET)
            self.channel = PeerChannel(connection, key, server_side=False, max_message_bytes=messages.MAX_REPLY_BYTES)
            connection.connect(self.address)
        except BlockingIOError:
            pass
        except OSError as error:
            raise ChannelError(error.strerror) from None

    def disconnect(self) -> None:
        if self.channel:
            self.channel.close()
        self.channel = None
        self._reconnect_at = time.monotonic() + RECONNECT_SECONDS


class SenderConnections:
    def __init__(
        self,
        names: tuple[HostPort, ...],
        key: bytes,
        alerts: AlertWriter,
        open_queries: Callable[[], list[TransferQuery]],
        on_reply: Callable[[TransferReply], None],
    ) -> None:
        """Each new connection is first sent the `open_queries`."""
        self.by_address: dict[HostPort, SenderConnection] = {}
        self._resolver = PeerResolver(names)
        self._key = key
        self._alerts = alerts
        self._open_queries = open_queries
        self._on_reply = on_reply
        self._unsent: list[TransferQuery] = []
        self._last_resolution: object = None
        self._listed: dict[HostPort, bool] = {}  # the current addresses, and whether each has been resolved
        self._polled_at = time.monotonic()
        self._update_addresses()

    @property
    def may_reply(self) -> bool:
        """False if every sender is silent or has another key, so that waiting is pointless."""
        return any(sender.problem is None for sender in self.by_address.values())

    def broadcast(self, query: TransferQuery) -> None:
        """Every peer gets every query, as an engine does not say which of them is the sender."""
        self._unsent.append(query)

    def _update_addresses(self) -> None:
        resolution = self._resolver.addresses
        if resolution is not self._last_resolution:
            self._last_resolution = resolution
            listed = [(address, bool(found)) for name, found in resolution.items() for address in found or [name]]
            if len(listed) > MAX_PEERS:
                self._alerts.warn("peers", f"--peer names more than {MAX_PEERS} addresses; the rest are left out")
            self._listed = dict(listed[:MAX_PEERS])
            for address, resolved in self._listed.items():
                self.by_address.setdefault(address, SenderConnection(address, resolved)).resolved = resolved
        for address, sender in list(self.by_address.items()):
            # A pod that is shutting down leaves its Kubernetes Service before it stops sending.
            if address not in self._listed and not sender.connected:
                self._clear_problem(sender, "is no longer listed under its name" if sender.resolved else "now resolves")
                self.by_address.pop(address).disconnect()

    def _set_problem(self, sender: SenderConnection, problem: str, description: str) -> None:
        if sender.problem != problem:
            sender.problem = problem
            self._alerts.warn(problem, f"the peer {sender.address} {description}", str(sender.address))

    def _clear_problem(self, sender: SenderConnection, description: str) -> None:
        if sender.problem:
            sender.problem = None
            for kind in (SILENT, KEY_MISMATCH):
                self._alerts.recovered(kind, f"the peer {sender.address} {description}", str(sender.address))

    def _exchange(self, sender: SenderConnection, new_queries: list[bytes]) -> None:
        sender.connect_if_due(self._key)
        if not sender.channel:
            return
        was_connected = sender.connected
        replies = sender.channel.poll()
        if not sender.connected:
            return
        sender.heard_at = sender.channel.heard_at
        self._clear_problem(sender, "answers, with the same key")
        for message in replies:
            self._on_reply(messages.decode_reply(message))
        for message in new_queries if was_connected else messages.encode_queries(self._open_queries()):
            sender.channel.send(message)
        sender.channel.flush()
        if sender.channel.unsent_bytes > messages.MAX_REPLY_BYTES:
            raise ChannelError("it does not read")

    def poll(self) -> None:
        self._update_addresses()
        new_queries = messages.encode_queries(self._unsent)
        self._unsent = []
        now = time.monotonic()
        own_pause = now - self._polled_at
        self._polled_at = now
        for sender in self.by_address.values():
            if own_pause > channel.SILENT_SECONDS / 4:  # this process was stalled, which is not the peer's silence
                sender.heard_at += own_pause
            try:
                self._exchange(sender, new_queries)
            except ChannelError as error:
                sender.disconnect()
                sender.last_error = str(error)
                if isinstance(error, WrongKey):
                    sender.heard_at = now
                    self._set_problem(sender, KEY_MISMATCH, f"has another key; {KEY_ADVICE}")
            if now - sender.heard_at > channel.SILENT_SECONDS:
                consequence = "reads of the KV that it sends are unverified"
                self._set_problem(sender, SILENT, f"is silent ({sender.last_error}); {consequence}")

    def close(self) -> None:
        self._resolver.close()
        for sender in self.by_address.values():
            sender.disconnect()
