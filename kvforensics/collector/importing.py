"""`kvforensics import`: turns a file of events, one JSON object a line, into a capture."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from kvforensics import progress
from kvforensics.collector import disk_space
from kvforensics.collector.event_file import LineBatch, TruncatedLine, open_event_file
from kvforensics.collector.line_translator import LineTranslator
from kvforensics.errors import BadInput
from kvforensics.events.gap_reasons import GapReason
from kvforensics.store import atomic_files, manifest
from kvforensics.store import folder as capture_folder
from kvforensics.store.column_writer import ColumnWriter
from kvforensics.store.layout import FIRST_SEGMENT
from kvforensics.store.writer import WRITE_ERRORS

_MIN_FREE_BYTES = 1 << 16  # less than any capture takes while it is written


def import_events(path: Path, folder: Path, tokens: bool = False) -> int:
    """Returns the number of events. A file that is refused, or a write that fails, leaves no capture behind."""
    with open_event_file(path) as batches, disk_space.removed_on_failure(folder):
        capture_folder.create(folder)
        disk_space.require(folder, _MIN_FREE_BYTES)
        with _write_errors_as_bad_input(folder):
            writer = ColumnWriter(folder / FIRST_SEGMENT)
        try:
            event_count = _write_events(path, batches, writer, tokens)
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


def _write_events(path: Path, batches: Iterator[LineBatch], writer: ColumnWriter, tokens: bool) -> int:
    translator = LineTranslator(path, writer, tokens)
    truncation = None
    with progress.bar("Importing", None, " events") as bar:
        for batch in batches:
            try:
                translator.feed(batch)
            except TruncatedLine as line:
                truncation = GapReason.IMPORT_CUT_OFF.message(line=line.number)
                break
            bar.update(len(batch.texts))
            if writer.is_full:
                with _write_errors_as_bad_input(writer.path.parent):
                    writer.commit()
    if not translator.event_count:
        raise BadInput(f"{path}: {truncation or 'it holds no events'}; see docs/other-runtimes.md for what to write")
    translator.close(truncation)
    return translator.event_count
