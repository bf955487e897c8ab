"""The collector's loop: accept probes, drain their rings, commit."""

import contextlib
import json
import os
import select
import socket
import time

from kvforensics.collector.digests import Digests
from kvforensics.collector.evidence import Evidence
from kvforensics.collector.ingest import Ingest, SourceIngest
from kvforensics.events import wire
from kvforensics.events.model import Kind
from kvforensics.events.settings import Settings
from kvforensics.store.writer import SegmentWriter

_POLL_SECONDS = 0.01
_COMMIT_SECONDS = 0.1
_GRACE_SECONDS = 3.0
_FRAMES_A_TURN = 256


class _Peer:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.ring: wire.Ring | None = None
        self.ingest: SourceIngest | None = None  # None for a front end, which only sends labels

    def hung_up(self) -> bool:
        try:
            return not self.connection.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return False
        except OSError:
            return True


class Service:
    def __init__(self, settings: Settings, writer: SegmentWriter, digests: Digests) -> None:
        self._writer = writer
        self._evidence = Evidence(writer.append) if settings.tensors == "findings" else None
        self.ingest = Ingest(settings, self._evidence.store if self._evidence else writer.append, digests)
        self._peers: list[_Peer] = []
        self._receiving: set[_Peer] = set()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(settings.socket)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)

    def run(self, control: int) -> None:
        """Serve until told on `control` that the command has ended. If that pipe just closes, outlast the engines."""
        deadline, orphaned, committed = None, False, 0.0
        while True:
            ending = deadline is not None or orphaned
            busy = self._turn()
            if self._writer.crowded or time.monotonic() - committed > _COMMIT_SECONDS:
                self._writer.commit()
                committed = time.monotonic()
            if ending and not self._peers:
                return
            if deadline is not None and time.monotonic() > deadline:
                break
            if select.select([] if ending else [control], [], [], 0 if busy else _POLL_SECONDS)[0]:
                told = os.read(control, 1)
                deadline, orphaned = time.monotonic() + _GRACE_SECONDS if told else None, not told
        for peer in list(self._peers):
            self._close(peer, running=not peer.hung_up())

    def _turn(self) -> bool:
        self._greet()
        busy = False
        for peer in list(self._peers):
            # Asked first: all that a peer wrote before it hung up is in its ring.
            if peer.hung_up():
                self._close(peer, running=False)
            else:
                busy |= self._drain(peer, _FRAMES_A_TURN)
        return busy

    def _greet(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self._peers.append(_Peer(self._listener.accept()[0]))
        for peer in self._peers:
            if peer.ring is None:
                self._hear_greeting(peer)

    def _hear_greeting(self, peer: _Peer) -> None:
        try:
            greeting, descriptors, _, _ = socket.recv_fds(peer.connection, 1 << 16, 1)
        except OSError:
            return
        if descriptors:
            peer.ring, info = wire.Ring(descriptors[0]), json.loads(greeting)
            os.close(descriptors[0])
            peer.ingest = None if info.get("front_end") else SourceIngest(self.ingest, info)

    def _drain(self, peer: _Peer, most: int) -> bool:
        """Take up to so many frames. Returns whether there may be more."""
        for _ in range(most):
            if peer.ring is None or (frame := peer.ring.peek()) is None:
                return False
            events = wire.decode(frame)
            if peer.ingest is None:
                for event in events:
                    if event.kind == Kind.LABEL:
                        self.ingest.label(event.info)
            else:
                if any(event.kind in (Kind.REQUEST, Kind.LABEL) for event in events):
                    self._read_labels()
                if any(event.kind == Kind.RECEIVE for event in events):
                    self._read_sends(peer)
                for event in events:
                    peer.ingest.feed(event)
                self._ask_for_evidence(peer, peer.ingest)
            peer.ring.consume(frame)
            if self._writer.crowded:
                self._writer.commit()
        return True

    def _read_labels(self) -> None:
        """A front end labels a request before it passes it on, so the label is there by now."""
        self._greet()
        for peer in self._peers:
            while peer.ingest is None and self._drain(peer, _FRAMES_A_TURN):
                pass

    def _read_sends(self, receiver: _Peer) -> None:
        """A sender records a transfer before it starts it, so that record is there by now."""
        self._receiving.add(receiver)
        for peer in self._peers:
            while peer not in self._receiving and self._drain(peer, _FRAMES_A_TURN):
                pass
        self._receiving.remove(receiver)

    def _ask_for_evidence(self, peer: _Peer, ingest: SourceIngest) -> None:
        for pool, runs in self._evidence.wishes() if self._evidence else ():
            local = next(local for local, number in ingest.pools.items() if number == pool)
            # A wish that does not arrive is counted as a skipped tensor in the end.
            with contextlib.suppress(OSError):
                peer.connection.send(json.dumps({"pool": local, "runs": runs.tolist()}).encode())

    def _close(self, peer: _Peer, running: bool) -> None:
        if peer.ring is None:
            self._hear_greeting(peer)
        while self._drain(peer, _FRAMES_A_TURN) and not running:
            pass
        self._peers.remove(peer)
        peer.connection.close()
        if peer.ingest is None or peer.ring is None:
            return
        why = None
        if running:
            why = "an engine was still running when the command ended"
        elif peer.ring.lost or peer.ring.backlog:
            why = "the engine's last events were dropped, as the collector had fallen behind"
        elif cut := len(peer.ingest.live):
            why = f"the engine stopped with {cut} request{'s' * (cut > 1)} in flight, cut short"
        peer.ingest.close(why)
