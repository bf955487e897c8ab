"""The sender's side of --listen: it keeps what each transfer carried, for the collector that asks."""

import contextlib
import socket
import time
from dataclasses import dataclass

from kvforensics.check import remote
from kvforensics.collector.alerts.writer import AlertWriter
from kvforensics.collector.live.part import Part
from kvforensics.collector.live.recent import Recent, Shelf
from kvforensics.collector.peers import messages
from kvforensics.collector.peers.channel import SILENT_SECONDS, ChannelError, PeerChannel, WrongKey
from kvforensics.collector.peers.messages import TransferQuery, TransferReply
from kvforensics.collector.peers.senders import ADVICE_ON_KEYS, MISMATCH
from kvforensics.collector.pipeline import EventPipeline
from kvforensics.collector.tcp_port import TcpPort
from kvforensics.events.model import Event, Kind

MAX_CALLERS, MAX_STRANGERS = 256, 64
_MAX_WANTED = 8192
_MAX_UNSENT = 1 << 20
_SEND = int(Kind.SEND)


@dataclass
class _Parcel:
    message: bytes
    takers: int = 0


class _Caller:
    def __init__(self, channel: PeerChannel, host: str) -> None:
        self.channel, self.host = channel, host
        self.wanted: Recent[str, bool] = Recent(_MAX_WANTED)  # whether it has given up on the transfer
        self.due: Recent[str, None] = Recent(_MAX_WANTED)


class TransferServer(Part):
    def __init__(self, pipeline: EventPipeline, lines: AlertWriter, port: TcpPort, key: bytes) -> None:
        self.mismatches: Recent[str, float] = Recent(MAX_STRANGERS)  # by host, when it last called
        self._pipeline, self._lines, self._port, self._key = pipeline, lines, port, key
        self._parcels: Shelf[_Parcel] = Shelf()
        self._callers: list[_Caller] = []
        self._listener: socket.socket | None = None
        self._accept()

    @property
    def connected(self) -> int:
        return sum(caller.channel.trusted for caller in self._callers)

    def after_check(self, event: Event) -> None:
        if event.kind == _SEND:
            transfer = event.info["transfer"]
            self._parcels.drop(transfer)
            if event.ref or any(caller.wanted.get(transfer) for caller in self._callers):
                self._pack(transfer)

    def _pack(self, transfer: str) -> None:
        state = self._pipeline.checker.state
        if len(transfer) > messages.MAX_TRANSFER_LENGTH or not (described := remote.describe(state, transfer)):
            return
        if not (
            message := messages.encode_answer(
                TransferReply(described, state.pending_transfers.waiting[transfer].complete)
            )
        ):
            self._lines.warn("peers", "a transfer is too large to tell of; its receiver's reads stay unverified")
            return
        self._parcels.put(transfer, _Parcel(message), len(message))
        for caller in self._callers:
            if transfer in caller.wanted:
                caller.due.put(transfer, None)

    def _grant(self, caller: _Caller, wish: TransferQuery) -> None:
        parcel = self._parcels.get(wish.transfer)
        if wish.verb == messages.FORGET:
            caller.wanted.pop(wish.transfer, None)
            caller.due.pop(wish.transfer, None)
        elif wish.verb == messages.TAKE:
            if parcel:
                parcel.takers += 1
                if parcel.takers >= wish.receivers:
                    self._parcels.drop(wish.transfer)
        else:
            if parcel and (wish.verb == messages.WANT or wish.transfer not in caller.wanted):
                caller.due.put(wish.transfer, None)
            caller.wanted.put(wish.transfer, wish.verb == messages.ABANDON)
            # The pieces sent so far may be all that ever lands.
            begun = self._pipeline.checker.state.pending_transfers.waiting.get(wish.transfer)
            if wish.verb == messages.ABANDON and begun and not begun.complete and not parcel:
                self._pack(wish.transfer)

    def _accept(self) -> None:
        if not self._listener and (listener := self._port.open()):
            listener.setblocking(False)
            self._listener = listener
        with contextlib.suppress(OSError):
            for _ in range(MAX_STRANGERS // 4 if self._listener else 0):
                assert self._listener
                connection, address = self._listener.accept()
                channel = PeerChannel(connection, self._key, calling=False, max_message=messages.MAX_WISHES_BYTES)
                self._callers.append(_Caller(channel, address[0].removeprefix("::ffff:")))
                if len(strangers := [each for each in self._callers if not each.channel.trusted]) > MAX_STRANGERS:
                    self._hang_up(strangers[0])

    def _hang_up(self, caller: _Caller) -> None:
        caller.channel.close()
        self._callers.remove(caller)

    def _serve(self, caller: _Caller) -> None:
        channel, known = caller.channel, caller.channel.trusted
        for message in channel.exchange():
            for wish in messages.decode_wishes(message):
                self._grant(caller, wish)
        if channel.trusted and not known:
            if self.connected > MAX_CALLERS:
                self._lines.warn("peers", f"more than {MAX_CALLERS} collectors call this one; the rest are turned away")
                raise ChannelError
            self._forgive(caller.host, "now has the same key")
        while caller.due and channel.unsent < _MAX_UNSENT:
            if parcel := self._parcels.get(caller.due.popitem(last=False)[0]):
                channel.send(parcel.message)
        channel.flush()

    def _forgive(self, host: str, why: str) -> None:
        if self.mismatches.pop(host, None):
            self._lines.recovered(MISMATCH, f"the collector at {host} {why}", host)

    def poll(self) -> None:
        self._accept()
        for caller in list(self._callers):
            try:
                self._serve(caller)
            except ChannelError as error:
                self._hang_up(caller)
                if isinstance(error, WrongKey):
                    self.mismatches.put(caller.host, time.monotonic())
                    sentence = f"a collector at {caller.host} calls with another key; {ADVICE_ON_KEYS}"
                    self._lines.warn(MISMATCH, sentence, caller.host)
        for host, when in list(self.mismatches.items()):
            if time.monotonic() - when > 3 * SILENT_SECONDS:
                self._forgive(host, "no longer calls with another key")

    def close(self) -> None:
        self.poll()
        for caller in list(self._callers):
            self._hang_up(caller)
        if self._listener:
            self._listener.close()
