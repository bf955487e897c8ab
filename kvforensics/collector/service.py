"""The probes' side of a collector: accept them, and drain their rings into the ledger."""

import contextlib
import socket
import time
from collections.abc import Callable

from kvforensics.collector import premises
from kvforensics.collector.evidence import Evidence
from kvforensics.collector.ingest import SourceIngest
from kvforensics.collector.ledger import Ledger
from kvforensics.collector.peer import Peer
from kvforensics.events.model import Event, Kind
from kvforensics.events.settings import Settings

_FRAMES_A_TURN = 256
_TURN_SECONDS = 0.05


class Service:
    def __init__(self, settings: Settings, ledger: Ledger, holds: Callable[[list[Event]], bool]) -> None:
        self._settings, self._ledger, self._holds = settings, ledger, holds
        self._evidence = Evidence(ledger) if settings.tensors == "findings" else None
        ledger.observers += [self._evidence] if self._evidence else []
        self.peers: list[Peer] = []
        self._receiving: set[Peer] = set()
        self._listener: socket.socket | None = None

    @property
    def recording(self) -> bool:
        return self._listener is not None

    @property
    def engines(self) -> int:
        """Processes, or ranks, that have a pool."""
        return sum(bool(peer.ingest and peer.ingest.pools) for peer in self.peers)

    @property
    def backlog(self) -> int:
        return sum(peer.ring.backlog for peer in self.peers if peer.ring)

    def lag(self) -> float:
        oldest = min(filter(None, (peer.unread_since() for peer in self.peers if peer.ingest)), default=0.0)
        return oldest and max(0.0, time.time() - oldest)

    def start(self) -> None:
        self._listener = self._listener or premises.listen(self._settings.socket)

    def stop(self, why: str) -> None:
        """`why` is said of each engine that is still running."""
        self._greet()
        if self._listener:
            self._listener.close()
            self._listener = None
        for peer in list(self.peers):
            self._close(peer, None if peer.hung_up() else why)

    def turn(self) -> bool:
        """Returns whether more is waiting."""
        self._greet()
        busy = False
        for peer in list(self.peers):
            # Asked first: all that a peer wrote before it hung up is in its ring.
            gone = peer.hung_up()
            busy |= self._drain(peer)
            if gone and peer.peek() is None:
                self._close(peer)
        return busy

    def _greet(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._listener:
                self.peers.append(Peer(self._listener.accept()[0]))
        for peer in self.peers:
            self._hear_greeting(peer)

    def _hear_greeting(self, peer: Peer) -> None:
        if peer.ring is None and (info := peer.greeting()) is not None and not info.get("front_end"):
            peer.ingest = SourceIngest(self._ledger.ingest, info)

    def _drain(self, peer: Peer, patient: bool = True) -> bool:
        """Take a turn's worth of frames. Returns whether there may be more."""
        deadline = time.monotonic() + _TURN_SECONDS
        for _ in range(_FRAMES_A_TURN):
            if (events := peer.peek()) is None or (patient and peer.ingest and self._holds(events)):
                return False
            self._take(peer, events)
            peer.consume()
            self._ledger.upkeep()
            if time.monotonic() > deadline:
                break
        return True

    def _take(self, peer: Peer, events: list[Event]) -> None:
        if peer.ingest is None:
            for event in events:
                if event.kind == Kind.LABEL:
                    self._ledger.ingest.label(event.info)
            return
        kinds = {event.kind for event in events}
        if Kind.REQUEST in kinds or Kind.LABEL in kinds:
            self._read_labels()
        if Kind.RECEIVE in kinds:
            self._read_sends(peer)
        for event in events:
            peer.ingest.feed(event)
        if self._evidence:
            self._ask_for_evidence(self._evidence)

    def _read_labels(self) -> None:
        """A front end labels a request before it passes it on, so the label is there by now."""
        self._greet()
        for peer in self.peers:
            while peer.ingest is None and self._drain(peer):
                pass

    def _read_sends(self, receiver: Peer) -> None:
        """A sender records a transfer before it starts it, so that record is there by now."""
        self._receiving.add(receiver)
        for peer in self.peers:
            while peer not in self._receiving and self._drain(peer):
                pass
        self._receiving.remove(receiver)

    def _ask_for_evidence(self, evidence: Evidence) -> None:
        """A wish that does not arrive is counted as a skipped tensor in the end."""
        for pool, runs in evidence.wishes():
            for peer in self.peers:
                for local, number in peer.ingest.pools.items() if peer.ingest else ():
                    if number == pool:
                        peer.tell({"pool": local, "runs": runs.tolist()})

    def _close(self, peer: Peer, why: str | None = None) -> None:
        self._hear_greeting(peer)
        self._drain(peer, patient=False)
        self.peers.remove(peer)
        peer.connection.close()
        if peer.ingest is None or peer.ring is None:
            return
        if why is None and (peer.ring.lost or peer.ring.backlog):
            why = "the engine's last events were dropped, as the collector had fallen behind"
        elif why is None and (cut := len(peer.ingest.live)):
            why = f"the engine stopped with {cut} request{'s' * (cut > 1)} in flight, cut short"
        peer.ingest.close(why)
