"""Reads the lines of an event file, which may be in any Unicode encoding, gzipped, or cut off at its end."""

import codecs
import contextlib
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from kvforensics.errors import BadInput

MAX_LINE_CHARACTERS = 1 << 28
_BATCH_CHARACTERS = 1 << 23
_HEAD_BYTES = 4
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through `zstd -dc` to `kvforensics import -`",
    b"\xfd7zX": "compressed with xz; pipe it through `xz -dc` to `kvforensics import -`",
    b"BZh": "compressed with bzip2; pipe it through `bzip2 -dc` to `kvforensics import -`",
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x89HDF": "a capture already; give it to `kvforensics analyze`",
}
_UNDECODABLE = "\udc80"  # marks bytes that cannot be decoded: valid text never has half a surrogate pair
codecs.register_error("kvforensics-mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


class TruncatedLine(Exception):
    """The file ends in half a line, as after its writer was killed, or in zeros, as after a machine crashed."""

    def __init__(self, number: int) -> None:
        self.number = number


class EventLine(NamedTuple):
    number: int
    text: str

    def parse(self) -> dict[str, Any]:
        try:
            # Files that were concatenated each bring their own byte order mark.
            fields = json.loads(self.text.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            if not self.text.endswith("\n") and re.match(r"[\s\ufeff]*([{\0]|$)", self.text):
                raise TruncatedLine(self.number) from None
            self._refuse_undecodable()
            place = f" ({error.msg} at column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
            raise BadInput(f"not JSON{place}; put one whole JSON object on each line") from None
        self._refuse_undecodable()
        if not isinstance(fields, dict):
            raise BadInput("not an object; put one event on each line, with no list around them")
        return fields

    def _refuse_undecodable(self) -> None:
        if _UNDECODABLE in self.text:
            raise BadInput(f"not UTF-8 at column {self.text.index(_UNDECODABLE) + 1}; save the file as UTF-8")


class LineBatch(NamedTuple):
    """Consecutive lines, and their numbers in the file."""

    numbers: list[int]
    texts: list[str]

    def line(self, index: int) -> EventLine:
        return EventLine(self.numbers[index], self.texts[index])

    def split(self, size: int) -> Iterator["LineBatch"]:
        for start in range(0, len(self.texts), size):
            yield LineBatch(self.numbers[start : start + size], self.texts[start : start + size])


class _PeekedStream(io.RawIOBase):
    """A stream whose first bytes are available as `head`. A plain peek may return only one byte from a pipe."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.truncated = False
        self.head = b"".join(self._read_some(1) for _ in range(_HEAD_BYTES))
        self._unread_head = self.head

    def _read_some(self, size: int) -> bytes:
        try:
            return bytes(self._stream.read1(size))
        except EOFError:  # from gzip
            self.truncated = True
            return b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread_head[: len(buffer)] or self._read_some(len(buffer))
        self._unread_head = self._unread_head[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def open_event_file(path: Path) -> Iterator[Iterator[LineBatch]]:
    """Gives the lines that are not blank. The path `-` is standard input."""
    with contextlib.ExitStack() as files:
        try:
            stream = _PeekedStream(sys.stdin.buffer if str(path) == "-" else files.enter_context(path.open("rb")))
            if stream.head.startswith(b"\x1f\x8b"):
                stream = _PeekedStream(gzip.GzipFile(fileobj=io.BufferedReader(stream)))
        except (OSError, zlib.error) as error:
            why = getattr(error, "strerror", None) or "its gzip data is damaged"
            raise BadInput(f"cannot read {path}: {why}; give a file of events, one JSON object a line") from None
        for magic, description in _OTHER_FORMATS.items():
            if stream.head.startswith(magic):
                raise BadInput(f"{path} is {description}")
        encoding = json.detect_encoding(stream.head)
        yield _read_lines(path, io.TextIOWrapper(io.BufferedReader(stream), encoding, "kvforensics-mark"), stream)


def _read_lines(path: Path, text: IO[str], stream: _PeekedStream) -> Iterator[LineBatch]:
    """The lines before one that cannot be read come first, so that the earliest error is the one reported."""
    batch = LineBatch([], [])
    characters = 0
    number = 0
    problem = None
    try:
        while line := text.readline(MAX_LINE_CHARACTERS):
            number += 1
            if len(line) == MAX_LINE_CHARACTERS:
                problem = f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters; split the event"
                break
            if line[0] == "{" or line.lstrip("\ufeff").strip():
                batch.numbers.append(number)
                batch.texts.append(line)
                characters += len(line)
            if characters > _BATCH_CHARACTERS:
                yield batch
                batch = LineBatch([], [])
                characters = 0
    except (OSError, zlib.error):
        problem = f"{path} cannot be read to its end after line {number}; copy or unpack it again"
    yield batch
    if problem:
        raise BadInput(problem)
    if stream.truncated:
        yield LineBatch([number + 1], [""])
