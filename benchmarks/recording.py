"""Simulated engines' events, written as captures."""

from pathlib import Path

from kvforensics.collector.sources.digests import Digests
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.model import Event
from kvforensics.events.settings import Settings
from kvforensics.store import manifest
from kvforensics.store.layout import FIRST_SEGMENT
from kvforensics.store.writer import SegmentWriter


class CaptureWriter:
    def __init__(self, folder: Path, clock_error: float = 0.0, tensors: str = "none") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = SegmentWriter(folder / FIRST_SEGMENT)
        self._clock_error = clock_error
        ingest = Ingest(Settings(tensors=tensors), self._writer.append, Digests(b"one key for all nodes"))
        ingest.start({"origin": "benchmark"})
        self._source = SourceIngest(ingest, {"engine": "simulation"})

    def __call__(self, event: Event) -> None:
        event.time += self._clock_error
        self._source.feed(event)
        if self._writer.is_full:
            self._writer.commit()

    def close(self) -> int:
        """Returns the number of events."""
        self._source.close(timed=False)
        self._writer.close()
        manifest.write(self._writer.path.parent)
        return self._writer.events
