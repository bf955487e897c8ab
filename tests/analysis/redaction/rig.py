"""Captures to redact, and what a copy's findings are in the original's terms."""

import h5py

import kvforensics
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from kvforensics.store.layout import FIRST_SEGMENT
from kvforensics.store.writer import SegmentWriter
from tests.check.test_twin import batched


def recorded(folder, events, capture_info=None, source_info=None, closed=True):
    """Public events, batched decode steps and our own events alike, a second apart and with their tokens."""
    folder.mkdir()
    writer = SegmentWriter(folder / FIRST_SEGMENT)
    vocabulary = PublicEventParser()
    ingest = Ingest(Settings(tokens=True), writer.append)
    ingest.start(capture_info or {})
    source = SourceIngest(ingest, source_info or {"engine": "import"})
    for index, event in enumerate(events):
        if isinstance(event, dict):
            ours = batched(event) if event["event"] == "decode" else vocabulary.translate(event)
        else:
            ours = [event]
        for each in ours:
            each.time = 1.7e9 + index
            source.feed(each)
    writer.close()
    if not closed:
        with h5py.File(writer.path, "r+") as file:
            file["committed"][1] = 0
    return kvforensics.open(folder)


def shape(finding):
    """All of a finding that needs no names: parties are numbered as they occur in it."""
    parties = {None: None}

    def party(who):
        return parties.setdefault(who and who["request"], len(parties))

    witness = [(line["role"], party(line["by"]), line["slots"]) for line in finding["witness"]]
    measures = [finding[key] for key in ("kind", "cause", "positions", "writer_positions", "slots", "steps")]
    return *measures, witness, *(party(finding[role]) for role in ("reader", "writer", "left_by"))


def shapes(capture):
    return [shape(each) for each in capture.to_dict()["findings"]]


def events_of(folder):
    return [event for stream in kvforensics.open(folder).analysis.streams for event in stream.stored.events()]


def all_bytes(folder):
    """The files' names, their bytes as they lie, and their datasets decompressed."""
    found = [file.name.encode() + file.read_bytes() for file in folder.iterdir()]
    for path in folder.glob("*.h5"):
        with h5py.File(path) as file:
            found += [file[name][:].tobytes() for name in file]
    return b"".join(found)
