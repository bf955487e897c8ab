"""A case folder holds the notebooks, notes and reports about a capture, apart from the evidence itself."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kvforensics.analysis import capture
from kvforensics.analysis.capture import Capture, PathLike
from kvforensics.analysis.loading.attribution import Attribution
from kvforensics.analysis.loading.files import CaptureFiles
from kvforensics.analysis.loading.options import LoadOptions
from kvforensics.analysis.reveal.log import case_folder
from kvforensics.bundle import bundled
from kvforensics.errors import BadInput
from kvforensics.gateway.log import read_log
from kvforensics.report import notes
from kvforensics.store import atomic_files, listing
from kvforensics.store.inventory import take_inventory
from kvforensics.store.window import ALL_TIME

CASE_FILE = "case.json"
FIRST_NOTEBOOK = "triage.ipynb"
_ELSEWHERE = "choose another folder with --case"


@dataclass(frozen=True)
class CaseInputs:
    """What case.json holds: the captures, and the gateway's log with the names of its columns."""

    captures: list[Path]
    log: Path | None
    columns: dict[str, str]

    def to_json(self) -> str:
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


def open_case(folder: PathLike = ".") -> Case:
    """Open what `kvforensics lab` pointed a folder at, or else the capture that lies in it."""
    home = Path(folder).expanduser().resolve()
    inputs = _read_inputs(home)
    if inputs is None:
        if not listing.evidence_files(home):
            raise BadInput(f"{home} has no {CASE_FILE} and no capture; make a case with `kvforensics lab PATH`")
        inputs = CaseInputs([home], None, {})
    # With MathJax on, Jupyter would typeset a tenant named $x^$ in a table.
    pd.set_option("display.html.use_mathjax", False, "display.max_colwidth", 120, "display.max_columns", 30)
    opened = capture.open(*inputs.captures, tenants=inputs.log, columns=inputs.columns)
    return Case(home, opened, inputs.log, inputs.columns)


def _read_inputs(folder: Path) -> CaseInputs | None:
    """Relative paths start at the folder, so a case and its captures can be moved together."""
    path = folder / CASE_FILE
    try:
        fields = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}; a case is private to whoever made it") from None
    except ValueError:
        fields = None

    def resolved(name: str) -> Path:
        return (folder / Path(name).expanduser()).resolve()

    match fields:
        case {"captures": [*captures]} if captures and all(isinstance(name, str) for name in captures):
            log = fields.get("tenants") or ""
            columns = fields.get("columns") or {}
            if isinstance(log, str) and isinstance(columns, dict):
                headers = {name: str(header) for name, header in columns.items()}
                return CaseInputs(list(map(resolved, captures)), resolved(log) if log else None, headers)
    raise BadInput(f'{path} should be JSON such as {{"captures": ["PATH"]}}; remove it, and run `kvforensics lab`')


def set_up(case: Path, given: CaseInputs) -> list[str]:
    """Adds the notebooks and blank notes that the folder lacks. Returns the names of those that it already had."""
    _validate(given)
    folder = case_folder(case, given.captures)
    captures = list(dict.fromkeys(path.resolve() for path in given.captures))
    inputs = CaseInputs(captures, given.log.resolve() if given.log else None, given.columns)
    if earlier := _read_inputs(folder):
        # More servers' captures may join a case. Replacing one would leave notes that are about other evidence.
        if not set(earlier.captures) <= set(captures):
            raise BadInput(
                f"{case} is the case of {', '.join(map(str, earlier.captures))}; {_ELSEWHERE} "
                f"or, if the captures were moved, remove {case / CASE_FILE}"
            )
        if not inputs.log:
            inputs = CaseInputs(captures, earlier.log, earlier.columns)
    files = {path.name: path.read_bytes() for path in sorted(bundled("notebooks").glob("*.ipynb"))}
    files["notes.md"] = notes.BLANK.encode()
    kept = [name for name in files if os.path.lexists(folder / name)]
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise atomic_files.cannot_write(f"to {case}", error, _ELSEWHERE) from None
    added = {folder / name: content for name, content in files.items() if name not in kept}
    atomic_files.write(added | {folder / CASE_FILE: inputs.to_json().encode()}, _ELSEWHERE)
    return kept


def _validate(inputs: CaseInputs) -> None:
    """The checks that need no analysis, so that a wrong path is reported here and not in a notebook."""
    files = CaptureFiles(take_inventory(inputs.captures, until=0.0), ALL_TIME)
    if not all(map(os.path.exists, inputs.captures)):
        raise files.refusals[0]
    options = LoadOptions(tenants=inputs.log, columns=inputs.columns)
    if options.log:
        Attribution(read_log(options.log, options.columns))
