"""`import`: a file of events, one JSON object a line, becomes a capture."""

from collections.abc import Iterator
from pathlib import Path

from kvforensics import progress
from kvforensics.collector.event_file import CutOff, Line, opened
from kvforensics.collector.ingest import Ingest, SourceIngest
from kvforensics.errors import BadInput
from kvforensics.events.settings import Settings
from kvforensics.events.vocabulary import Vocabulary
from kvforensics.store import folder as capture_folder
from kvforensics.store import manifest
from kvforensics.store.layout import FIRST_SEGMENT
from kvforensics.store.writer import SegmentWriter


def import_events(path: Path, folder: Path, tokens: bool = False) -> int:
    """Returns how many events there were. A file that is refused leaves no capture behind."""
    with opened(path) as lines:
        made = not folder.exists()
        capture_folder.create(folder)
        writer = SegmentWriter(folder / FIRST_SEGMENT)
        try:
            events = _translate(path, lines, writer, tokens)
            writer.close()
            manifest.write(folder)
        except BaseException:
            writer.discard()
            if made:
                folder.rmdir()
            raise
    return events


def _translate(path: Path, lines: Iterator[Line], writer: SegmentWriter, tokens: bool) -> int:
    shared = Ingest(Settings(tensors="none", tokens=tokens), writer.append)
    shared.start({"origin": "import"})
    source, vocabulary, events = SourceIngest(shared, {"engine": "import"}), Vocabulary(), 0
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
            if writer.crowded:
                writer.commit()
    if not events:
        raise BadInput(f"{path}: {cut_off or 'it holds no events'}; see docs/other-runtimes.md for what to write")
    source.close(cut_off, timed=False)
    return events
