"""Writing what engines send for a snapshot, as an ordinary capture. One that fails leaves no file behind."""

import contextlib
import socket
import time
from pathlib import Path

from kvforensics.collector.control import Message
from kvforensics.collector.pipeline import EventPipeline
from kvforensics.collector.probes.connection import ProbeConnection
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.errors import BadInput, Fault
from kvforensics.events.model import Event, Kind
from kvforensics.events.settings import Settings
from kvforensics.store import folder as capture_folder

SNAPSHOT = "this is a snapshot of one step, with no record of who wrote the KV"
_SILENCE_SECONDS = 120.0  # an engine copies it all before it sends any


class SnapshotWriter:
    def __init__(self, output: Path, listener: socket.socket) -> None:
        self._output, self._listener, self._new = output, listener, not output.exists()
        capture_folder.create(output)
        self._others, self._trouble = set(output.iterdir()), ""
        info = {"origin": "capture", "snapshot": True}
        self._pipeline = EventPipeline(output, Settings(tensors="all"), Digests(), info, None, self._warn)
        self.receiving: list[ProbeConnection] = []
        self._heard = 0.0
        self.steps: dict[int, int] = {}  # by engine, once it has begun to send
        # Requests by the client's id, in order.
        self.declared: dict[str, None] = {}
        self.listed: dict[str, None] = {}
        self.tensor_bytes = 0

    def _warn(self, kind: str, sentence: str) -> None:
        self._trouble = sentence.partition(";")[0]

    def _check_disk(self) -> None:
        if self._trouble:
            raise BadInput(f"{self._trouble}; make room, or choose another folder")

    def work(self, seconds: float, engines: list[Message]) -> None:
        """`engines` are as their collector knows them, with the clients' ids and tenants."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                self.receiving.append(ProbeConnection(self._listener.accept()[0]))
                self._heard = time.monotonic()
            if not any([self._hear(peer, engines) for peer in list(self.receiving)]):  # noqa: C419
                time.sleep(0.005)
            self._check_disk()
        if self.receiving and time.monotonic() - self._heard > _SILENCE_SECONDS:
            raise Fault("an engine fell silent in the middle of the snapshot, so nothing is kept; try again")

    def _hear(self, peer: ProbeConnection, engines: list[Message]) -> bool:
        gone = peer.hung_up()
        if peer.greets():
            self._meet(peer, engines)
        if (events := peer.peek()) is None:
            if gone:
                raise Fault("an engine stopped in the middle of the snapshot, so nothing is kept; try again")
            return False
        for event in events:
            self._take(peer, event)
        peer.consume()
        self._pipeline.upkeep()
        self._heard = time.monotonic()
        return True

    def _meet(self, peer: ProbeConnection, engines: list[Message]) -> None:
        number = peer.info.pop("wish")
        self.steps[number] = peer.info.pop("step")
        for request in (request for each in engines if each["number"] == number for request in each["requests"]):
            label = {key: request[key] for key in request.keys() - {"number", "name"}}
            self._pipeline.ingest.labels.add(peer.info["pid"], 0, request["name"], 0.0, label)
        peer.ingest = SourceIngest(self._pipeline.ingest, peer.info)
        if len(self.steps) == 1:
            peer.ingest.feed(Event(Kind.GAP, time=time.time(), info={"why": SNAPSHOT}))

    def _take(self, peer: ProbeConnection, event: Event) -> None:
        assert peer.ingest is not None
        if event.kind == Kind.GAP:
            if "bytes" in event.info:
                size = f"{event.info['bytes'] / 1e6:,.2f} MB"
                raise BadInput(f"one rank's KV is {size}, past its share of --max-size; raise that, or give --request")
            raise Fault(f"the engine's cache could not be read ({event.info['error']}); the engine serves on")
        local = event.request
        peer.ingest.feed(event)
        self.tensor_bytes += len(event.blob)
        if event.kind in (Kind.REQUEST, Kind.TABLE):
            info = peer.ingest.live[local].info
            (self.listed if event.kind == Kind.TABLE else self.declared)[info.get("client_id", info["name"])] = None
        elif event.kind == Kind.IDLE:
            peer.ingest.close()
            peer.connection.close()
            self.receiving.remove(peer)

    def __enter__(self) -> "SnapshotWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for peer in self.receiving:
            peer.connection.close()
        kept = False
        try:
            self._pipeline.close()
            if error_type is None:
                self._check_disk()
                kept = True
        finally:
            for file in () if kept else set(self._output.iterdir()) - self._others:
                file.unlink()
            if self._new and not kept:
                self._output.rmdir()
