"""A receiver's connections to the senders' collectors, and what is wrong with any of them."""

import socket
import time
from collections.abc import Callable

from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.live_options import HostPort
from kvforensics.collector.peers import channel, messages
from kvforensics.collector.peers.channel import ChannelError, PeerChannel, WrongKey
from kvforensics.collector.peers.messages import TransferQuery, TransferReply
from kvforensics.collector.peers.resolver import PeerResolver

SILENT, MISMATCH = "silent-peer", "key-mismatch"
ADVICE_ON_KEYS = "give both the same --key-file. Until then, reads of the KV that passes between them are unverified"
MAX_PEERS = 256
REDIAL_SECONDS = 0.5


class SenderConnection:
    def __init__(self, address: HostPort, resolved: bool) -> None:
        self.address, self.resolved = address, resolved
        self.channel: PeerChannel | None = None
        self.trouble: str | None = None
        self.why = "it does not answer" if resolved else "its name does not resolve"
        self.heard, self.redial = time.monotonic(), 0.0

    @property
    def connected(self) -> bool:
        return bool(self.channel and self.channel.trusted)

    def dial(self, key: bytes) -> None:
        try:
            connection = socket.socket(socket.AF_INET6 if ":" in self.address.host else socket.AF_INET)
            self.channel = PeerChannel(connection, key, calling=True, max_message=messages.MAX_ANSWER_BYTES)
            connection.connect(self.address)
        except BlockingIOError:
            pass
        except OSError as error:
            raise ChannelError(error.strerror) from None

    def hang_up(self) -> None:
        if self.channel:
            self.channel.close()
        self.channel, self.redial = None, time.monotonic() + REDIAL_SECONDS


class SenderConnections:
    def __init__(
        self,
        names: tuple[HostPort, ...],
        key: bytes,
        lines: AlertWriter,
        standing: Callable[[], list[TransferQuery]],
        deliver: Callable[[TransferReply, int], None],
    ) -> None:
        """Each new connection is told the `standing` wishes. `deliver` takes an answer and its size."""
        self.all: dict[HostPort, SenderConnection] = {}
        self._names, self._key, self._lines = PeerResolver(names), key, lines
        self._standing, self._deliver = standing, deliver
        self._wishes: list[TransferQuery] = []
        self._resolved: object = None
        self._listed: dict[HostPort, bool] = {}
        self._polled = time.monotonic()
        self._follow_names()

    @property
    def may_answer(self) -> bool:
        return any(peer.trouble is None for peer in self.all.values())

    def tell(self, wish: TransferQuery) -> None:
        """Every peer hears it: an engine does not say which of them is the sender."""
        self._wishes.append(wish)

    def _follow_names(self) -> None:
        if (resolved := self._names.addresses) is not self._resolved:
            listed = [(each, bool(found)) for name, found in resolved.items() for each in found or [name]]
            if len(listed) > MAX_PEERS:
                self._lines.warn("peers", f"--peer names more than {MAX_PEERS} addresses; the rest are left out")
            self._resolved, self._listed = resolved, dict(listed[:MAX_PEERS])
            for address, found in self._listed.items():
                self.all.setdefault(address, SenderConnection(address, found)).resolved = found
        # One that is shutting down leaves its Service before it stops sending.
        for peer in [each for each in self.all.values() if each.address not in self._listed and not each.connected]:
            self._recover(peer, "is no longer listed under its name" if peer.resolved else "now resolves")
            self.all.pop(peer.address).hang_up()

    def _recover(self, peer: SenderConnection, how: str) -> None:
        for kind in (SILENT, MISMATCH) if peer.trouble else ():
            self._lines.recovered(kind, f"the peer {peer.address} {how}", str(peer.address))
        peer.trouble = None

    def _converse(self, peer: SenderConnection, news: list[bytes]) -> None:
        if not peer.channel and peer.resolved and time.monotonic() >= peer.redial:
            peer.dial(self._key)
        if not (link := peer.channel):
            return
        known, answers = link.trusted, link.exchange()
        if link.trusted:
            peer.heard = link.heard
            self._recover(peer, "answers, with the same key")
            for message in answers:
                self._deliver(messages.decode_answer(message), len(message))
            for message in news if known else messages.encode_wishes(self._standing()):
                link.send(message)
            link.flush()
            if link.unsent > messages.MAX_ANSWER_BYTES:
                raise ChannelError("it does not read")

    def _complain(self, peer: SenderConnection, trouble: str, sentence: str) -> None:
        if peer.trouble != trouble:
            peer.trouble = trouble
            self._lines.warn(trouble, f"the peer {peer.address} {sentence}", str(peer.address))

    def poll(self) -> None:
        self._follow_names()
        news, self._wishes = messages.encode_wishes(self._wishes), []
        now = time.monotonic()
        away, self._polled = now - self._polled, now
        for peer in self.all.values():
            if away > channel.SILENT_SECONDS / 4:  # this collector's own pause is no silence of theirs
                peer.heard += away
            try:
                self._converse(peer, news)
            except ChannelError as error:
                peer.hang_up()
                peer.why = str(error)
                if isinstance(error, WrongKey):
                    peer.heard = now
                    self._complain(peer, MISMATCH, f"has another key; {ADVICE_ON_KEYS}")
            if now - peer.heard > channel.SILENT_SECONDS:
                consequence = "reads of the KV that it sends are unverified"
                self._complain(peer, SILENT, f"is silent ({peer.why}); {consequence}")

    def close(self) -> None:
        self._names.close()
        for peer in self.all.values():
            peer.hang_up()
