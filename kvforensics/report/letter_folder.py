"""A folder with a letter for each tenant who must be told. A letter that was edited is never replaced."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvforensics.analysis.capture import Capture, analysis_of
from kvforensics.analysis.core import Analysis
from kvforensics.analysis.tenants.notification import tenant_statuses
from kvforensics.report import tenant_letter
from kvforensics.report.output import write_private
from kvforensics.report.phrases import sentence
from kvforensics.store import atomic_files
from kvforensics.text import first_few

_MAX_NAME_LENGTH = 50
_RECORD = ".written.json"  # the digest of each letter as we wrote it


class Letters(NamedTuple):
    files: dict[str, Path]  # by tenant
    written: list[str]  # the tenants whose files were written now
    remarks: list[str]  # for the user who asked for them


def export_letters(capture: Capture, folder: str | Path) -> dict[str, Path]:
    """Write a letter to each tenant that is or may be exposed, or was served wrong KV. Returns each one's file."""
    return write_letters(capture, Path(folder)).files


def write_letters(capture: Capture, folder: Path) -> Letters:
    analysis = analysis_of(capture)
    folder = folder.expanduser()
    told = {folder / _file_name(str(each.tenant)): each for each in tenant_statuses(analysis) if each.must_be_told}
    record = _read_record(folder)
    letters = Letters({}, [], [])
    contents = {}
    for path, content in tenant_letter.render(analysis, told).items():
        tenant = str(told[path].tenant)
        digest = _digest(content)
        target = path
        while _is_edited(target, record, digest) and record.get(target.name) != digest:
            target = target.with_suffix(".new.md")
        letters.files[tenant] = target
        if target != path:
            letters.remarks.append(f"Kept {path.name} as you edited it, but the facts now are in {target.name}.")
        if _is_edited(target, record, digest):
            letters.remarks.append(f"Kept {target.name} as you edited it: its facts are the same.")
        else:
            record[target.name] = digest
            contents[target] = content
            letters.written.append(tenant)
    if contents:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise atomic_files.cannot_write(f"to {folder}", error, "choose another folder") from None
        write_private(contents | {folder / _RECORD: json.dumps(record).encode()}, capture)
    letters.remarks.extend(_what_is_missing(analysis, bool(told)))
    if others := sorted(set(folder.glob("*.md")) - {*told, *letters.files.values()}):
        names = first_few([path.name for path in others], 5)
        letters.remarks.append(f"Not of this analysis, and left as they were: {names}")
    return letters


def _what_is_missing(analysis: Analysis, any_letter: bool) -> list[str]:
    remarks = list(map(sentence, analysis.attribution.shared_letters())) if analysis.attribution and any_letter else []
    unnamed = (status for status in tenant_statuses(analysis) if status.tenant is None)
    if any(status.requests_exposed or status.requests_served_wrong for status in unnamed):
        advice = "This log does not name them." if analysis.log else "The gateway's log can name them."
        remarks.append(f"Some affected requests have no known tenant, and so no letter. {advice}")
    elif not any_letter:
        remarks.append("No letter was written: no tenant is exposed, possibly exposed or was served wrong KV.")
    return remarks


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _is_edited(path: Path, record: dict[str, str], new_digest: str) -> bool:
    """Whether something would be lost with this file."""
    try:
        return path.is_file() and _digest(path.read_bytes()) not in (record.get(path.name), new_digest)
    except OSError:
        return os.path.lexists(path)


def _read_record(folder: Path) -> dict[str, str]:
    """Without it, every letter that differs counts as edited."""
    with suppress(OSError, ValueError):
        if isinstance(record := json.loads((folder / _RECORD).read_bytes()), dict):
            return record
    return {}


def _file_name(tenant: str) -> str:
    """Clients choose these names. Two that differ only in case or punctuation must not share a file."""
    stem = re.sub(r"[\W_]+", "-", tenant.casefold()).strip("-")[:_MAX_NAME_LENGTH]
    if stem == tenant and stem.isascii():
        return f"{stem}.md"
    return f"{stem or 'tenant'}_{_digest(tenant.encode(errors='surrogatepass'))[:12]}.md"
