"""--listen, on the sending node: keeps a summary of each transfer, and gives it to the collectors that ask."""

import contextlib
import socket
import time
from dataclasses import dataclass, field

from cachetools import FIFOCache, TTLCache

from kvforensics.check.peer_transfers import summarize_for_peer
from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.peers import messages
from kvforensics.collector.peers.channel import SILENT_SECONDS, ChannelError, PeerChannel, WrongKey
from kvforensics.collector.peers.messages import TransferQuery, TransferReply
from kvforensics.collector.peers.senders import KEY_ADVICE, KEY_MISMATCH, MAX_PEERS
from kvforensics.collector.pipeline import EventPipeline, PipelineObserver
from kvforensics.collector.tcp_port import TcpPort
from kvforensics.events.model import Event, Kind

MAX_UNAUTHENTICATED = 64
_MAX_ACCEPTS_PER_POLL = MAX_UNAUTHENTICATED // 4  # so that a flood leaves a real peer time for its handshake
_MAX_WANTED = 8192
_MAX_UNSENT_BYTES = 1 << 20
_SEND = int(Kind.SEND)


@dataclass
class _EncodedReply:
    message: bytes
    taken_by: int = 0  # how many ranks have received the transfer


@dataclass(eq=False)
class _ReceiverConnection:
    channel: PeerChannel
    host: str
    # The transfers that it has asked for (True if abandoned), and those whose replies it is still to be sent.
    wanted: "FIFOCache[str, bool]" = field(default_factory=lambda: FIFOCache(_MAX_WANTED))
    due: "FIFOCache[str, None]" = field(default_factory=lambda: FIFOCache(_MAX_WANTED))


class TransferServer(PipelineObserver):
    def __init__(self, pipeline: EventPipeline, alerts: AlertWriter, port: TcpPort, key: bytes) -> None:
        self.key_mismatches: FIFOCache[str, float] = FIFOCache(MAX_UNAUTHENTICATED)  # by host, its last attempt
        self._pipeline = pipeline
        self._alerts = alerts
        self._port = port
        self._key = key
        self._replies: TTLCache[str, _EncodedReply] = messages.reply_cache(lambda reply: len(reply.message))
        self._receivers: list[_ReceiverConnection] = []
        self._listener: socket.socket | None = None
        self._accept()

    @property
    def connected_count(self) -> int:
        return sum(receiver.channel.authenticated for receiver in self._receivers)

    def after_check(self, event: Event) -> None:
        if event.kind == _SEND:
            transfer = event.info["transfer"]
            self._replies.pop(transfer, None)
            is_last_piece = event.ref
            if is_last_piece or any(receiver.wanted.get(transfer) for receiver in self._receivers):
                self._prepare_reply(transfer)

    def _prepare_reply(self, transfer: str) -> None:
        state = self._pipeline.state
        if len(transfer) > messages.MAX_TRANSFER_ID_LENGTH or transfer not in state.pending_transfers.waiting:
            return
        message = messages.encode_reply(TransferReply(transfer, summarize_for_peer(state, transfer)))
        if not message:
            self._alerts.warn("peers", "a transfer is too large to tell of; its receiver's reads stay unverified")
            return
        self._replies[transfer] = _EncodedReply(message)
        for receiver in self._receivers:
            if transfer in receiver.wanted:
                receiver.due[transfer] = None

    def _handle_query(self, receiver: _ReceiverConnection, query: TransferQuery) -> None:
        transfer = query.transfer
        reply = self._replies.get(transfer)
        if query.verb == messages.FORGET:
            receiver.wanted.pop(transfer, None)
            receiver.due.pop(transfer, None)
        elif query.verb == messages.TAKE:
            if reply:
                reply.taken_by += 1
                if reply.taken_by >= query.receivers:
                    self._replies.pop(transfer, None)
        else:
            abandoned = query.verb == messages.ABANDON
            if reply and not (abandoned and transfer in receiver.wanted):
                receiver.due[transfer] = None
            receiver.wanted[transfer] = abandoned
            # Of an abandoned transfer, the pieces sent so far may be all that ever arrives.
            pending = self._pipeline.state.pending_transfers.waiting.get(transfer)
            if abandoned and pending and not pending.complete and not reply:
                self._prepare_reply(transfer)

    def _accept(self) -> None:
        self._listener = self._listener or self._port.try_listen()
        if not self._listener:
            return
        self._listener.setblocking(False)
        with contextlib.suppress(OSError):  # nobody is waiting, or no descriptor is free
            for _ in range(_MAX_ACCEPTS_PER_POLL):
                connection, address = self._listener.accept()
                self._add_receiver(connection, address[0].removeprefix("::ffff:"))

    def _add_receiver(self, connection: socket.socket, host: str) -> None:
        try:
            channel = PeerChannel(connection, self._key, server_side=True, max_message_bytes=messages.MAX_QUERIES_BYTES)
        except OSError as error:
            connection.close()
            self._alerts.warn("peers", f"cannot set up TLS for --listen ({error.strerror}); peers are turned away")
            return
        self._receivers.append(_ReceiverConnection(channel, host))
        unauthenticated = [receiver for receiver in self._receivers if not receiver.channel.authenticated]
        if len(unauthenticated) > MAX_UNAUTHENTICATED:
            self._disconnect(unauthenticated[0])

    def _disconnect(self, receiver: _ReceiverConnection) -> None:
        receiver.channel.close()
        self._receivers.remove(receiver)

    def _serve(self, receiver: _ReceiverConnection) -> None:
        channel = receiver.channel
        was_authenticated = channel.authenticated
        for message in channel.poll():
            for query in messages.decode_queries(message):
                self._handle_query(receiver, query)
        if channel.authenticated and not was_authenticated:
            if self.connected_count > MAX_PEERS:
                self._alerts.warn("peers", f"more than {MAX_PEERS} collectors call this one; the rest are turned away")
                raise ChannelError
            self._clear_mismatch(receiver.host, "now has the same key")
        while receiver.due and channel.unsent_bytes < _MAX_UNSENT_BYTES:
            transfer, _ = receiver.due.popitem()
            if reply := self._replies.get(transfer):
                channel.send(reply.message)
        channel.flush()

    def _clear_mismatch(self, host: str, description: str) -> None:
        if self.key_mismatches.pop(host, None):
            self._alerts.recovered(KEY_MISMATCH, f"the collector at {host} {description}", host)

    def poll(self) -> None:
        self._accept()
        for receiver in list(self._receivers):
            try:
                self._serve(receiver)
            except ChannelError as error:
                self._disconnect(receiver)
                if isinstance(error, WrongKey):
                    self.key_mismatches[receiver.host] = time.monotonic()
                    message = f"a collector at {receiver.host} calls with another key; {KEY_ADVICE}"
                    self._alerts.warn(KEY_MISMATCH, message, receiver.host)
        for host, last_attempt in list(self.key_mismatches.items()):
            if time.monotonic() - last_attempt > 3 * SILENT_SECONDS:
                self._clear_mismatch(host, "no longer calls with another key")

    def close(self) -> None:
        self.poll()
        for receiver in list(self._receivers):
            self._disconnect(receiver)
        if self._listener:
            self._listener.close()
