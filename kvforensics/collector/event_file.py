"""The lines of a file of events, as people make them: in any Unicode encoding, gzipped or not, perhaps cut off."""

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
_HEAD_BYTES = 4
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through `zstd -dc` to `kvforensics import -`",
    b"\xfd7zX": "compressed with xz; pipe it through `xz -dc` to `kvforensics import -`",
    b"BZh": "compressed with bzip2; pipe it through `bzip2 -dc` to `kvforensics import -`",
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"\x89HDF": "a capture already; give it to `kvforensics analyze`",
}
_UNDECODABLE = "\udc80"  # no encoding gives half a surrogate pair
codecs.register_error("kvforensics-mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


class CutOff(Exception):
    """A runtime that was killed leaves half a line at the very end, and a machine that crashed leaves zeros."""


class EventLine(NamedTuple):
    number: int
    text: str

    def values(self) -> dict[str, Any]:
        last = not self.text.endswith("\n")
        try:
            # Files that were joined end to end each bring their byte order mark.
            values = json.loads(self.text.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            if last and re.match(r"[\s\ufeff]*([{\0]|$)", self.text):
                raise CutOff from None
            self._refuse_undecodable()
            place = f" ({error.msg} at column {error.colno})" if isinstance(error, json.JSONDecodeError) else ""
            raise BadInput(f"not JSON{place}; put one whole JSON object on each line") from None
        self._refuse_undecodable()
        if not isinstance(values, dict):
            raise BadInput("not an object; put one event on each line, with no list around them")
        return values

    def _refuse_undecodable(self) -> None:
        if _UNDECODABLE in self.text:
            raise BadInput(f"not UTF-8 at column {self.text.index(_UNDECODABLE) + 1}; save the file as UTF-8")


class _Rewound(io.RawIOBase):
    """A stream whose first bytes are looked at before it is read, though a pipe may give them one at a time."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.cut_off = stream, False
        self.head = self._left = b"".join(self._some(1) for _ in range(_HEAD_BYTES))

    def _some(self, size: int) -> bytes:
        try:
            return bytes(self._stream.read1(size))
        except EOFError:  # gzip's
            self.cut_off = True
            return b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._left = self._left[: len(buffer)] or self._some(len(buffer)), self._left[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Iterator[EventLine]]:
    """Those that are not blank. `-` is standard input."""
    with contextlib.ExitStack() as files:
        try:
            source = _Rewound(sys.stdin.buffer if str(path) == "-" else files.enter_context(path.open("rb")))
            if source.head.startswith(b"\x1f\x8b"):
                source = _Rewound(gzip.GzipFile(fileobj=io.BufferedReader(source)))
        except (OSError, zlib.error) as error:
            why = getattr(error, "strerror", None) or "its gzip data is damaged"
            raise BadInput(f"cannot read {path}: {why}; give a file of events, one JSON object a line") from None
        for head, what in _OTHER_FORMATS.items():
            if source.head.startswith(head):
                raise BadInput(f"{path} is {what}")
        encoding = json.detect_encoding(source.head)
        yield _numbered(path, io.TextIOWrapper(io.BufferedReader(source), encoding, "kvforensics-mark"), source)


def _numbered(path: Path, lines: IO[str], source: _Rewound) -> Iterator[EventLine]:
    number = 0
    try:
        while line := lines.readline(MAX_LINE_CHARACTERS):
            number += 1
            if len(line) == MAX_LINE_CHARACTERS:
                raise BadInput(
                    f"{path}, line {number}: longer than {MAX_LINE_CHARACTERS:,} characters; split the event"
                )
            if line.lstrip("\ufeff").strip():
                yield EventLine(number, line)
    except (OSError, zlib.error):
        raise BadInput(f"{path} cannot be read to its end after line {number}; copy or unpack it again") from None
    if source.cut_off:
        yield EventLine(number + 1, "")
