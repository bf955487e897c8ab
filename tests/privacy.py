"""Holding a capture's files to docs/privacy.md."""

import fnmatch
import json
import re
from collections import defaultdict

import h5py
import numpy as np

from kvforensics.events.model import Kind
from tests.support import ROOT


def _rows(heading):
    """The names in the first two cells of each row of a section's table."""
    section = (ROOT / "docs/privacy.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    rows = [line.split("|")[1:3] for line in section.splitlines() if line.startswith("| `")]
    return [[re.findall("`(.+?)`", cell) for cell in row] for row in rows]


def listed_fields():
    fields = defaultdict(set)
    for kinds, names in _rows("Fields of events"):
        for kind in kinds:
            fields[Kind[kind]].update(names)
    return fields


def _names(value):
    if isinstance(value, dict):
        return set(value).union(*map(_names, value.values()))
    return set().union(*map(_names, value)) if isinstance(value, list) else set()


def _unlisted_in(path, fields):
    with h5py.File(path, locking=False, swmr=True) as file:
        events, info = file["events"][: file["committed"][0]], file["info"][:].tobytes()
        yield from ["raw KV"] * bool(len(file["blob"]))
    sizes = np.diff(events["numbers_end"], prepend=0)
    tokens = (events["kind"] == Kind.TOKENS) & (sizes > 0)
    tokens |= (events["kind"] == Kind.DECODE) & (sizes > (4 - events["at"].astype(int)) * events["stop"])
    yield from ["token ids"] * bool(tokens.any())
    stops = events["info_end"].tolist()
    for kind, start, stop in zip(events["kind"].tolist(), [0, *stops], stops, strict=False):
        if stop > start:
            yield from (f"{Kind(kind).name}.{name}" for name in _names(json.loads(info[start:stop])) - fields[kind])


def unlisted(folder):
    """What the capture in this folder stores, and the page does not own up to."""
    patterns, fields = [name for names, _ in _rows("Files in a capture") for name in names], listed_fields()
    found = set()
    for path in folder.iterdir():
        if not any(fnmatch.fnmatch(path.name, pattern) for pattern in patterns):
            found.add(path.name)
        elif path.suffix in (".h5", ".findings"):
            found.update(_unlisted_in(path, fields))
    return found
