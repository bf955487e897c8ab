"""`kvforensics import`: turns a file of events, one JSON object a line, into a capture."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from kvforensics import progress
from kvforensics.collector import disk_space
from kvforensics.collector.event_file import EventLine, TruncatedLine, open_event_file
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.errors import BadInput
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from kvforensics.store import atomic_files, manifest
from kvforensics.store import folder as capture_folder
from kvforensics.store.layout import FIRST_SEGMENT
from kvforensics.store.writer import WRITE_ERRORS, SegmentWriter

_MIN_FREE_BYTES = 1 << 16  # less than any capture takes while it is written


def import_events(path: Path, folder: Path, tokens: bool = False) -> int:
    """Returns the number of events. A file that is refused, or a write that fails, leaves no capture behind."""
    with open_event_file(path) as lines, disk_space.removed_on_failure(folder):
        capture_folder.create(folder)
        disk_space.require(folder, _MIN_FREE_BYTES)
        with _write_errors_as_bad_input(folder):
            writer = SegmentWriter(folder / FIRST_SEGMENT)
        try:
            event_count = _write_events(path, lines, writer, tokens)
            with _write_errors_as_bad_input(folder):
                writer.close()
                manifest.write(folder)
        except BaseException:
            writer.discard()
            raise
    return event_count


@contextlib.contextmanager
def _write_errors_as_bad_input(folder: Path) -> Iterator[None]:
    try:
        yield
    except WRITE_ERRORS as error:
        raise atomic_files.cannot_write(folder, error, disk_space.ADVICE) from None


def _write_events(path: Path, lines: Iterator[EventLine], writer: SegmentWriter, tokens: bool) -> int:
    ingest = Ingest(Settings(tensors="none", tokens=tokens), writer.append)
    ingest.start({"origin": "import"})
    source = SourceIngest(ingest, {"engine": "import"})
    parser = PublicEventParser()
    event_count = 0
    truncation = None
    with progress.bar("Importing", None, " events") as bar:
        for line in lines:
            try:
                events = parser.translate(line.parse())
            except TruncatedLine:
                truncation = GapReason.IMPORT_CUT_OFF.message(line=line.number)
                break
            except BadInput as error:
                raise BadInput(f"{path}, line {line.number}: {error}") from None
            for event in events:
                source.feed(event)
            event_count += 1
            bar.update()
            if writer.is_full:
                with _write_errors_as_bad_input(writer.path.parent):
                    writer.commit()
    if not event_count:
        raise BadInput(f"{path}: {truncation or 'it holds no events'}; see docs/other-runtimes.md for what to write")
    source.close(truncation, timed=False)
    return event_count
