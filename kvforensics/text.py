"""Text helpers for every layer: decoding users' files, escaping, counting and aligning.

The libraries are imported where they are used, so that a command which needs none of them starts quickly.
"""

import math
import unicodedata
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

ENCODINGS = ("utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252")
_UNSAFE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")  # controls, format marks, surrogates, line and paragraph breaks
_ALIGNMENTS = {"<": "left", ">": "right"}


class Decoded(NamedTuple):
    text: str  # without its byte order mark
    encoding: str
    guessed: bool  # neither UTF-8 nor named by a byte order mark


def decode(data: bytes, encodings: Sequence[str] = ENCODINGS) -> Decoded | None:
    """Decode a file as its user saved it. Returns None if it is not text in one of the encodings."""
    import charset_normalizer

    matches = charset_normalizer.from_bytes(
        data, cp_isolation=list(encodings), threshold=math.inf, preemptive_behaviour=False
    )
    # The library ranks by how much a text looks like prose, so it can put cp1252 above valid UTF-8 that is full of ids.
    for match in sorted(matches, key=lambda match: match.encoding != "utf_8"):
        text = str(match)
        # UTF-16 is often valid UTF-8 too, but then it has NULs from the start. A later NUL is a stray character.
        if "\0" not in (text[:100] if match.encoding == "utf_8" else text):
            guessed = match.encoding != "utf_8" and not match.bom
            return Decoded(text.removeprefix("\ufeff"), match.encoding, guessed)
    return None


def printable(value: object) -> str:
    """The value as text, with each character escaped that could move a cursor, break a line or reorder text."""
    text = str(value)
    if text.isprintable():
        return text
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in _UNSAFE_CATEGORIES else char for char in text)


def plural(number: int, noun: str) -> str:
    return noun if number == 1 else f"{noun}s"


def counted(number: int, noun: str) -> str:
    """As in "1 request" and "1,200 requests"."""
    return f"{number:,} {plural(number, noun)}"


def first_few(names: Sequence[str], limit: int) -> str:
    """As in "a, b, c and 4 more"."""
    shown = ", ".join(names[:limit])
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown


def run_total(runs: Iterable[Sequence[int]]) -> int:
    """How many slots or positions these [start, stop) runs hold."""
    return sum(stop - start for start, stop in runs)


def format_time(seconds: float, date: bool = True) -> str:
    """Unix seconds in UTC, to the millisecond."""
    pattern = "%Y-%m-%d %H:%M:%S.%f" if date else "%H:%M:%S.%f"
    return datetime.fromtimestamp(seconds, UTC).strftime(pattern)[:-3]


def aligned(rows: Iterable[Sequence[str]], alignment: str = "") -> list[str]:
    """One line a row, with two spaces between columns. A heading is just the first row.

    `alignment` has "<" or ">" for each leading column; the other columns are aligned left.
    """
    from tabulate import tabulate

    cells = [[printable(cell) for cell in row] for row in rows]
    if not cells:
        return []
    columns = [_ALIGNMENTS[mark] for mark in alignment]
    return tabulate(cells, tablefmt="plain", colalign=columns, disable_numparse=True, preserve_whitespace=True).split(
        "\n"
    )


def similar(typed: str, names: Iterable[str]) -> list[str]:
    """The few names that a user may have meant, the likeliest first."""
    from rapidfuzz import process, utils

    found = process.extract(typed, list(dict.fromkeys(names)), processor=utils.default_process, score_cutoff=75)
    return [name for name, _, _ in found]
