"""Users' text as it may stand in a file, and the files themselves."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.views import wording
from kvforensics.errors import BadInput
from kvforensics.store import atomic_files


def markdown_text(value: object) -> str:
    """Punctuation that Markdown, its tables, its maths or its automatic links would act on is escaped."""
    text = re.sub(r"[\\`*_\[\]<>|$&~#@!]|:(?=\S*[/:])(?!\d)|(?<=www)\.", r"\\\g<0>", wording.printable(value))
    return re.sub(r"^(\d*)([-+=.)])(?=\s|$)", r"\1\\\2", text)


def csv_cell(text: str) -> str:
    """A spreadsheet takes a cell that starts so for a formula."""
    text = wording.printable(text)
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text


def write_private(path: Path, content: bytes, *captures: Capture) -> None:
    write_all_private({path: content}, *captures)


def write_all_private(files: Mapping[Path, bytes], *captures: Capture) -> None:
    """All of them or none, and never over a file of these captures."""
    evidence = {os.path.realpath(file) for each in captures for file in each._files}
    for path in files:
        if os.path.realpath(path) in evidence:
            raise BadInput(f"{path} is a part of the capture; choose another name")
    atomic_files.write(files)
