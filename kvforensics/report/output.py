"""Writing output files: private, never over a capture, and with users' text escaped for Markdown or a spreadsheet."""

import csv
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TextIO

from kvforensics.analysis.capture import Capture
from kvforensics.errors import BadInput
from kvforensics.store import atomic_files, listing, manifest
from kvforensics.store.folder import PINNED
from kvforensics.text import printable


def markdown_text(value: object) -> str:
    """Escapes the punctuation that Markdown, its tables, its maths or its automatic links would act on."""
    text = re.sub(r"[\\`*_\[\]<>|$&~#@!]|:(?=\S*[/:])(?!\d)|(?<=www)\.", r"\\\g<0>", printable(value))
    return re.sub(r"^(\d*)([-+=.)])(?=\s|$)", r"\1\\\2", text)


def write_csv(file: TextIO, rows: Iterable[Iterable[object]], line_end: str = "\r\n") -> None:
    # Quoted throughout, for spreadsheets that split at semicolons.
    writer = csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator=line_end)
    writer.writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: object) -> str:
    text = printable(value)
    looks_like_formula = text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if looks_like_formula else text


def write_private(files: Mapping[Path, bytes], *captures: Capture) -> None:
    """Writes all of the files or none. Refuses the files of these captures, and any that a capture could have."""
    evidence = {os.path.realpath(file) for capture in captures for file in capture.analysis.files}
    for path in files:
        target = Path(os.path.realpath(path))
        if str(target) in evidence:
            raise BadInput(f"{path} is a part of the capture; choose another name")
        if target.suffix in (listing.SEGMENT_SUFFIX, listing.FINDINGS_SUFFIX) or target.name in (manifest.NAME, PINNED):
            raise BadInput(f"{path} has the name of a capture's file; choose another name")
    atomic_files.write(files)
