"""A case: the folder in which notebooks, notes and reports are kept, apart from the evidence."""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kvforensics.analysis.capture import Capture, PathLike
from kvforensics.errors import BadInput
from kvforensics.store import listing

POINTER = "case.json"


@dataclass(frozen=True)
class CaseInputs:
    """What a case is about."""

    captures: list[Path]
    log: Path | None
    columns: dict[str, str]

    def text(self) -> str:
        log = str(self.log) if self.log else None
        fields = {"captures": list(map(str, self.captures)), "tenants": log, "columns": self.columns}
        return json.dumps(fields, indent=2) + "\n"


@dataclass(frozen=True, repr=False)
class Case:
    folder: Path
    capture: Capture
    log: Path | None
    columns: dict[str, str]

    def __repr__(self) -> str:
        log = f", with the gateway's log {str(self.log)!r}" if self.log else ""
        return f"The case of {', '.join(repr(str(path)) for path in self.capture.paths)}{log}"


def evidence_of(folder: Path) -> CaseInputs | None:
    """Relative paths start at the folder, so a case and its captures can be moved together."""
    pointer = folder / POINTER
    try:
        fields = json.loads(pointer.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise BadInput(f"cannot read {pointer}: {error.strerror}; a case is private to whoever made it") from None
    except ValueError:
        fields = None
    match fields:
        case {"captures": [*captures]} if captures and all(isinstance(each, str) for each in captures):
            log, columns = fields.get("tenants") or "", fields.get("columns") or {}
            if isinstance(log, str) and isinstance(columns, dict):
                paths = [(folder / Path(each).expanduser()).resolve() for each in (log, *captures)]
                return CaseInputs(paths[1:], paths[0] if log else None, {key: str(columns[key]) for key in columns})
    raise BadInput(f'{pointer} should be JSON such as {{"captures": ["PATH"]}}; remove it, and run `kvforensics lab`')


def open_case(folder: PathLike = ".") -> Case:
    """Open what `kvforensics lab` pointed a folder at, or else the capture that lies in it."""
    home = Path(folder).expanduser().resolve()
    evidence = evidence_of(home)
    if evidence is None:
        if not listing.evidence_files(home):
            raise BadInput(f"{home} has no {POINTER} and no capture; make a case with `kvforensics lab PATH`")
        evidence = CaseInputs([home], None, {})
    # Jupyter would typeset a tenant named $x^$ in a table.
    pd.set_option("display.html.use_mathjax", False, "display.max_colwidth", 120, "display.max_columns", 30)
    capture = Capture(*evidence.captures, tenants=evidence.log, columns=evidence.columns)
    return Case(home, capture, evidence.log, evidence.columns)
