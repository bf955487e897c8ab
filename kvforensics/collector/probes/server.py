"""The probes' side of a collector: accept them, and drain their rings into the ledger."""

import contextlib
import math
import socket
import time
from collections.abc import Callable, Collection

from kvforensics.collector import directories
from kvforensics.collector.probes import shutdown
from kvforensics.collector.probes.connection import ProbeConnection
from kvforensics.collector.probes.tensor_fetcher import TensorFetcher
from kvforensics.collector.sources.credential_names import CredentialNames
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.model import Event, Kind
from kvforensics.events.settings import Settings

_FRAMES_A_TURN = 256
_TURN_SECONDS = 0.05


class ProbeServer:
    def __init__(
        self,
        path: str,
        ingest: Ingest,
        upkeep: Callable[[], None] = lambda: None,
        holds: Callable[[list[Event]], bool] = lambda events: False,
        evidence: TensorFetcher | None = None,
    ) -> None:
        self._path, self._ingest, self._upkeep, self._holds, self._evidence = path, ingest, upkeep, holds, evidence
        self._address = Settings(socket=path)
        self.peers: list[ProbeConnection] = []
        self._receiving: set[ProbeConnection] = set()
        self._listener: socket.socket | None = None

    @property
    def credential_names(self) -> CredentialNames:
        return self._ingest.credential_names

    @property
    def recording(self) -> bool:
        return self._listener is not None

    @property
    def engines(self) -> list[ProbeConnection]:
        """Processes, or ranks, that have a pool."""
        return [peer for peer in self.peers if peer.ingest and peer.ingest.pools]

    @property
    def backlog(self) -> int:
        return sum(peer.ring.backlog for peer in self.peers if peer.ring)

    def lag(self) -> float:
        oldest = min(filter(None, (peer.unread_since() for peer in self.peers if peer.ingest)), default=0.0)
        return oldest and max(0.0, time.time() - oldest)

    def start(self) -> None:
        self._listener = self._listener or directories.listen(self._path)

    def stop(self, why: str | None = None) -> None:
        """`why` is said of each engine that is still running. Without it, they are told that this is meant."""
        self._greet()
        if self._listener:
            self._listener.close()
            self._listener = None
        running = [peer for peer in self.peers if not peer.hung_up()]
        for peer in self.peers if why is None else ():
            peer.tell({"stop": True})
        # Taken now, as a running engine goes on writing.
        ends = {peer: peer.consumed + peer.ring.backlog for peer in self.peers if peer.ring}
        for peer, end in ends.items():
            while peer.consumed < end and self._drain(peer, patient=False):
                pass
        for peer in self.peers:
            if peer not in running:
                peer.drained_at = time.monotonic()
        self._ingest.store_unclaimed_labels(math.inf)
        self._close(list(self.peers), running, why)

    def turn(self) -> bool:
        """Returns whether more is waiting."""
        self._greet()
        busy = False
        for peer in list(self.peers):
            # Asked first: all that a peer wrote before it hung up is in its ring.
            gone = peer.hung_up()
            busy |= self._drain(peer)
            if gone and not self._meet(peer) and peer.peek() is None:
                peer.drained_at = peer.drained_at or time.monotonic()
        if drained := [peer for peer in self.peers if peer.drained_at]:
            self._close([peer for peer in drained if not shutdown.is_undecided(peer, self.peers, self._address)])
        if not busy:  # else the requests that they are for may be unread
            self._ingest.store_unclaimed_labels(time.time())
        return busy

    def _greet(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._listener:
                self.peers.append(ProbeConnection(self._listener.accept()[0]))
        for peer in self.peers:
            self._meet(peer)

    def _meet(self, peer: ProbeConnection) -> bool:
        if (greets := peer.greets()) and not peer.info.get("front_end"):
            peer.ingest = SourceIngest(self._ingest, dict(peer.info))
        return greets

    def _drain(self, peer: ProbeConnection, patient: bool = True) -> bool:
        """Take a turn's worth of frames. Returns whether there may be more."""
        deadline = time.monotonic() + _TURN_SECONDS
        for _ in range(_FRAMES_A_TURN):
            if (events := peer.peek()) is None or (patient and peer.ingest and self._holds(events)):
                return False
            self._take(peer, events)
            peer.consume()
            self._upkeep()
            if time.monotonic() > deadline:
                break
        return True

    def _take(self, peer: ProbeConnection, events: list[Event]) -> None:
        if peer.ingest is None:
            for event in events:
                if event.kind == Kind.LABEL:
                    self._ingest.label(event)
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

    def _read_sends(self, receiver: ProbeConnection) -> None:
        """A sender records a transfer before it starts it, so that record is there by now."""
        self._receiving.add(receiver)
        for peer in self.peers:
            while peer not in self._receiving and self._drain(peer):
                pass
        self._receiving.remove(receiver)

    def _ask_for_evidence(self, evidence: TensorFetcher) -> None:
        """A wish that does not arrive is counted as a skipped tensor in the end."""
        for pool, runs in evidence.wishes():
            for peer in self.peers:
                for local, number in peer.ingest.pools.items() if peer.ingest else ():
                    if number == pool:
                        peer.tell({"pool": local, "runs": runs.tolist()})

    def _close(
        self, peers: list[ProbeConnection], running: Collection[ProbeConnection] = (), why: str | None = None
    ) -> None:
        # Decided for all first, as ranks are compared with each other.
        whole = [peer for peer in peers if peer.drained_at and shutdown.lost_nothing(peer, self.peers, self._address)]
        for peer in peers:
            if peer.ingest and peer in whole:
                peer.ingest.end_all(time.time())
            self._close_one(peer, peer in running, why)

    def _close_one(self, peer: ProbeConnection, running: bool, why: str | None) -> None:
        self.peers.remove(peer)
        peer.connection.close()
        if peer.ingest is None or peer.ring is None:
            return
        cut = len(peer.ingest.live)
        in_flight = f"with {cut} request{'s' * (cut > 1)} in flight, cut short"
        if running and why:
            missing: str | None = why
        elif peer.ring.lost or (peer.ring.backlog and not running):
            missing = "the engine's last events were dropped, as the collector had fallen behind"
        else:
            missing = f"{'recording was' if running else 'the engine'} stopped {in_flight}" if cut else None
        peer.ingest.close(missing, left_running=running)
