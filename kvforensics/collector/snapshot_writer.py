"""Writes what engines send for a snapshot as an ordinary capture. A snapshot that fails leaves no file behind."""

import contextlib
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from kvforensics.collector.pipeline import EventPipeline
from kvforensics.collector.probes.connection import ProbeConnection
from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import SourceIngest
from kvforensics.collector.sources.labels import label_fields
from kvforensics.errors import BadInput, Fault
from kvforensics.events.gap_reasons import GapReason, gap_info
from kvforensics.events.model import Event, Kind, Record
from kvforensics.events.settings import Settings
from kvforensics.store import folder as capture_folder

_SILENCE_SECONDS = 120.0  # long, because an engine copies all the KV before it sends any


@dataclass(frozen=True)
class ConnectedEngine:
    """An engine process or rank, as its collector lists it."""

    number: int
    info: Record
    requests: list[Record]  # those in flight, with their clients' ids and tenants

    @property
    def name(self) -> str | None:
        return self.info.get("engine")

    @property
    def server(self) -> str:
        return str(self.info.get("server", self.number))

    @property
    def rank_count(self) -> int:
        return int(self.info.get("ranks", 1))


class SnapshotWriter:
    def __init__(self, output: Path, listener: socket.socket) -> None:
        self.probes: list[ProbeConnection] = []  # those that are still sending
        self.steps: dict[int, int] = {}  # by the number of each engine that has started sending
        # Ordered sets of client ids: all requests in flight, and those with a block table in the step.
        self.declared_ids: dict[str, None] = {}
        self.saved_ids: dict[str, None] = {}
        self.tensor_bytes = 0
        self._output = output
        self._listener = listener
        self._output_existed = output.exists()
        capture_folder.create(output)
        self._existing_files = set(output.iterdir())
        self._disk_error = ""
        self._heard_at = 0.0
        info = {"origin": "capture", "snapshot": True}
        self._pipeline = EventPipeline(output, Settings(tensors="all"), Digests(), info, None, self._on_warning)

    def _on_warning(self, kind: str, message: str) -> None:
        self._disk_error = message.partition(";")[0]

    def _raise_disk_error(self) -> None:
        if self._disk_error:
            raise BadInput(f"{self._disk_error}; make room, or choose another folder")

    def receive(self, seconds: float, engines: list[ConnectedEngine]) -> None:
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                self.probes.append(ProbeConnection(self._listener.accept()[0]))
                self._heard_at = time.monotonic()
            got_frames = [self._read_frame(probe, engines) for probe in list(self.probes)]
            if not any(got_frames):
                time.sleep(0.005)
            self._raise_disk_error()
        if self.probes and time.monotonic() - self._heard_at > _SILENCE_SECONDS:
            raise Fault("an engine fell silent in the middle of the snapshot, so nothing is kept; try again")

    def _read_frame(self, probe: ProbeConnection, engines: list[ConnectedEngine]) -> bool:
        disconnected = probe.is_disconnected()
        if probe.receive_handshake():
            self._add_source(probe, engines)
        frame = probe.peek()
        if frame is None:
            if disconnected:
                raise Fault("an engine stopped in the middle of the snapshot, so nothing is kept; try again")
            return False
        for event in frame:
            self._store(probe, event)
        probe.consume()
        self._pipeline.upkeep()
        self._heard_at = time.monotonic()
        return True

    def _add_source(self, probe: ProbeConnection, engines: list[ConnectedEngine]) -> None:
        number = probe.info.pop("wish")  # the `engine` of the SnapshotRequest that the probe answers
        self.steps[number] = probe.info.pop("step")
        ingest = self._pipeline.ingest
        for engine in engines:
            if engine.number == number:
                for request in engine.requests:
                    ingest.labels.add(probe.info["pid"], 0, request["name"], 0.0, label_fields(request))
        probe.ingest = SourceIngest(ingest, probe.info)
        if len(self.steps) == 1:
            probe.ingest.feed(Event(Kind.GAP, time=time.time(), info=gap_info(GapReason.SNAPSHOT.message())))

    def _store(self, probe: ProbeConnection, event: Event) -> None:
        assert probe.ingest is not None
        if event.kind == Kind.GAP:
            if "bytes" in event.info:
                size = f"{event.info['bytes'] / 1e6:,.2f} MB"
                raise BadInput(f"one rank's KV is {size}, past its share of --max-size; raise that, or give --request")
            raise Fault(f"the engine's cache could not be read ({event.info['error']}); the engine serves on")
        local_number = event.request
        probe.ingest.feed(event)
        self.tensor_bytes += len(event.blob)
        if event.kind in (Kind.REQUEST, Kind.TABLE):
            info = probe.ingest.in_flight[local_number].info
            ids = self.saved_ids if event.kind == Kind.TABLE else self.declared_ids
            ids[info.get("client_id", info["name"])] = None
        elif event.kind == Kind.IDLE:
            probe.ingest.close()
            probe.socket.close()
            self.probes.remove(probe)

    def __enter__(self) -> "SnapshotWriter":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for probe in self.probes:
            probe.socket.close()
        succeeded = False
        try:
            self._pipeline.close()
            if error_type is None:
                self._raise_disk_error()
                succeeded = True
        finally:
            if not succeeded:
                for path in set(self._output.iterdir()) - self._existing_files:
                    path.unlink()
                if not self._output_existed:
                    self._output.rmdir()
