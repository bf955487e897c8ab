"""`import`: a file of events, one JSON object a line, becomes a capture."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from kvforensics.collector.ingest import Ingest, SourceIngest
from kvforensics.errors import BadInput
from kvforensics.events.settings import Settings
from kvforensics.events.vocabulary import Vocabulary
from kvforensics.store import folder as capture_folder
from kvforensics.store import manifest
from kvforensics.store.layout import FIRST_SEGMENT
from kvforensics.store.writer import SegmentWriter

MAX_LINE_CHARACTERS = 1 << 28


def import_events(path: Path, folder: Path, tokens: bool = False) -> int:
    """Returns how many events there were. A file that is refused leaves no capture behind."""
    with _open(path) as lines:
        made = not folder.exists()
        capture_folder.create(folder)
        writer = SegmentWriter(folder / FIRST_SEGMENT)
        try:
            events = _translate(path, lines, writer, tokens)
            writer.close()
        except BaseException:
            writer.discard()
            if made:
                folder.rmdir()
            raise
    manifest.write(folder)
    return events


def _open(path: Path) -> IO[str]:
    try:
        stream: Any = sys.stdin.buffer if str(path) == "-" else path.open("rb")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}; give a file of events, one JSON object a line") from None
    if stream.peek(2)[:2] == b"\x1f\x8b":
        stream = gzip.GzipFile(fileobj=stream)
    return io.TextIOWrapper(stream, encoding=json.detect_encoding(stream.peek(4)[:4]))


def _translate(path: Path, lines: IO[str], writer: SegmentWriter, tokens: bool) -> int:
    shared = Ingest(Settings(tensors="none", tokens=tokens), writer.append)
    shared.start({"origin": "import"})
    source, vocabulary, events = SourceIngest(shared, {"engine": "import"}), Vocabulary(), 0
    cut_off = None
    for number, line in _numbered(path, lines):
        try:
            values = json.loads(line)
        except (ValueError, RecursionError) as error:
            # A runtime that was killed leaves half a line at the very end.
            if events and not line.endswith("\n") and line.lstrip().startswith("{"):
                cut_off = f"the file ends in the middle of line {number}"
                break
            place = f" ({error.msg} at column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
            raise BadInput(f"{path}, line {number}: not JSON{place}; put one whole JSON object on each line") from None
        try:
            if not isinstance(values, dict):
                raise BadInput("not an object; put one event on each line, with no list around them")
            translated = vocabulary.translate(values)
        except BadInput as error:
            raise BadInput(f"{path}, line {number}: {error}") from None
        for event in translated:
            source.feed(event)
        events += 1
        if writer.crowded:
            writer.commit()
    if not events:
        raise BadInput(f"{path} holds no events; see docs/other-runtimes.md for what to write")
    source.close(cut_off, timed=False)
    return events


def _numbered(path: Path, lines: IO[str]) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        while line := lines.readline(MAX_LINE_CHARACTERS):
            number += 1
            if len(line) == MAX_LINE_CHARACTERS:
                raise BadInput(
                    f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters; split the event"
                )
            if line.strip():
                yield number, line
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text; save it as UTF-8, one JSON object a line") from None
    except (OSError, EOFError, zlib.error):
        raise BadInput(f"{path} cannot be read to its end after line {number}; copy or unpack it again") from None
