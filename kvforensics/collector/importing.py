"""`import`: a file of events, one JSON object a line, becomes a capture."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from kvforensics import progress
from kvforensics.collector import disk_space
from kvforensics.collector.event_file import CutOff, EventLine, opened
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.errors import BadInput
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from kvforensics.store import atomic_files, manifest
from kvforensics.store import folder as capture_folder
from kvforensics.store.layout import FIRST_SEGMENT
from kvforensics.store.writer import WRITE_ERRORS, SegmentWriter

_LEAST_BYTES = 1 << 16  # less than any capture takes while it is written


def import_events(path: Path, folder: Path, tokens: bool = False) -> int:
    """Returns how many events there were. A file that is refused, or a write that fails, leaves no capture behind."""
    with opened(path) as lines, disk_space.removed_on_failure(folder):
        capture_folder.create(folder)
        disk_space.require(folder, _LEAST_BYTES)
        with _writing(folder):
            writer = SegmentWriter(folder / FIRST_SEGMENT)
        try:
            events = _translate(path, lines, writer, tokens)
            with _writing(folder):
                writer.close()
                manifest.write(folder)
        except BaseException:
            writer.discard()
            raise
    return events


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except WRITE_ERRORS as error:
        raise atomic_files.cannot_write(folder, error, disk_space.ELSEWHERE) from None


def _translate(path: Path, lines: Iterator[EventLine], writer: SegmentWriter, tokens: bool) -> int:
    shared = Ingest(Settings(tensors="none", tokens=tokens), writer.append)
    shared.start({"origin": "import"})
    source, vocabulary, events = SourceIngest(shared, {"engine": "import"}), PublicEventParser(), 0
    cut_off = None
    with progress.bar("Importing", None, " events") as bar:
        for line in lines:
            try:
                translated = vocabulary.translate(line.values())
            except CutOff:
                cut_off = f"the file ends in the middle of line {line.number}"
                break
            except BadInput as error:
                raise BadInput(f"{path}, line {line.number}: {error}") from None
            for event in translated:
                source.feed(event)
            events += 1
            bar.update()
            if writer.is_full:
                with _writing(writer.path.parent):
                    writer.commit()
    if not events:
        raise BadInput(f"{path}: {cut_off or 'it holds no events'}; see docs/other-runtimes.md for what to write")
    source.close(cut_off, timed=False)
    return events
