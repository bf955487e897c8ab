"""Users' text as it may stand in a file, and the files themselves."""

import os
import re
from pathlib import Path

from kvforensics.analysis import wording
from kvforensics.analysis.capture import Capture
from kvforensics.errors import BadInput


def markdown_text(value: object) -> str:
    """Punctuation that Markdown, its tables, its maths or its automatic links would act on is escaped."""
    text = re.sub(r"[\\`*_\[\]<>|$&~#@!]|:(?=\S*[/:])(?!\d)|(?<=www)\.", r"\\\g<0>", wording.printable(value))
    return re.sub(r"^(\d*)([-+=.)])(?=\s|$)", r"\1\\\2", text)


def csv_cell(text: str) -> str:
    """A spreadsheet takes a cell that starts so for a formula."""
    text = wording.printable(text)
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text


def write_private(path: Path, content: bytes, *captures: Capture) -> None:
    if path.exists() and any(path.samefile(file) for each in captures for file in each._files):
        raise BadInput(f"{path} is a part of the capture; choose another name")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A file that is replaced keeps its mode, and may now hold more than it did.
        if path.is_file():
            path.chmod(0o600)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(content)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}; choose another place") from None
