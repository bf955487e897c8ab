"""A case folder holds the notebooks, notes and reports about a capture, apart from the evidence itself."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import pandas as pd

from kvforensics.analysis.capture import Capture, PathLike
from kvforensics.analysis.core import analyze, gateway_log
from kvforensics.analysis.loading.files import CaptureFiles
from kvforensics.analysis.loading.options import LoadOptions
from kvforensics.analysis.reveal.log import case_folder
from kvforensics.bundle import bundled
from kvforensics.errors import BadInput
from kvforensics.report import notes
from kvforensics.store import atomic_files, listing
from kvforensics.store.folder import each_capture, find_captures
from kvforensics.store.inventory import take_inventory
from kvforensics.store.window import ALL_TIME

CASE_FILE = "case.json"
FIRST_NOTEBOOK = "triage.ipynb"
NO_CAPTURE_NOTEBOOK = "first-hour.ipynb"
_ELSEWHERE = "choose another folder with --case"


@dataclass(frozen=True)
class CaseInputs:
    """What case.json holds."""

    captures: list[Path]
    log: Path | None = None  # the gateway's
    columns: dict[str, str] = field(default_factory=dict)
    model: str | None = None  # a folder or a hub name
    after: Path | None = None  # a capture from after the fix
    time_zone: str | None = None  # of the log's times
    date_order: str | None = None

    @property
    def load_options(self) -> LoadOptions:
        return LoadOptions(
            self.log, self.columns, time_zone=self.time_zone, date_order=self.date_order, log_needs_ids=False
        )

    def to_json(self) -> str:
        fields = {"tenants" if name == "log" else name: value for name, value in asdict(self).items()}
        return json.dumps(fields, indent=2, default=str) + "\n"

    def resolved(self, home: Path) -> "CaseInputs":
        """With absolute paths. Relative ones start at `home`."""

        def absolute(path: PathLike) -> Path:
            return (home / Path(path).expanduser()).resolve()

        model = str(absolute(self.model)) if self.model and absolute(self.model).is_dir() else self.model
        captures = list(dict.fromkeys(map(absolute, self.captures)))
        log, after = (path and absolute(path) for path in (self.log, self.after))
        return replace(self, captures=captures, log=log, model=model, after=after)

    def without(self, *names: str) -> "CaseInputs":
        """How a log is read goes with that log."""
        dropped = {*names, *(("columns", "time_zone", "date_order") if "log" in names else ())}
        return CaseInputs(**{name: value for name, value in vars(self).items() if name not in dropped})

    def updated(self, given: "CaseInputs") -> "CaseInputs":
        """What is not given is kept."""
        kept = self if given.log in (None, self.log) else self.without("log")
        return replace(kept, **{name: value for name, value in vars(given).items() if value})


@dataclass(frozen=True, repr=False)
class Case:
    folder: Path
    capture: Capture
    log: Path | None
    columns: dict[str, str]
    model: str | None
    after: Path | None

    def __repr__(self) -> str:
        log = f", with the gateway's log {str(self.log)!r}" if self.log else ""
        return f"The case of {', '.join(repr(str(path)) for path in self.capture.paths)}{log}"


def open_case(
    folder: PathLike = ".",
    *,
    log: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    model: PathLike | None = None,
    after: PathLike | None = None,
    time_zone: str | None = None,
    date_order: str | None = None,
) -> Case:
    """Open what `kvforensics lab` pointed a folder at, or else the capture that lies in it.

    A gateway's `log`, the served `model` and a capture from `after` the fix are kept for all the case's notebooks.
    An empty string drops one.
    """
    home = Path(folder).expanduser().resolve()
    saved = _read_inputs(home)
    if saved is None and not listing.evidence_files(home):
        raise BadInput(f"{home} has no {CASE_FILE} and no capture; make a case with `kvforensics lab PATH`")
    dropped = [name for name, value in {"log": log, "model": model, "after": after}.items() if value == ""]
    model = str(model) if model else None
    given = CaseInputs([], _path(log), dict(columns or {}), model, _path(after), time_zone, date_order).resolved(home)
    inputs = (saved or CaseInputs([home])).without(*dropped).updated(given)
    if given.after:
        find_captures(given.after)  # raises if there is none
    # With MathJax on, Jupyter would typeset a tenant named $x^$ in a table.
    pd.set_option("display.html.use_mathjax", False, "display.max_colwidth", 120, "display.max_columns", 30)
    opened = Capture(analyze(inputs.captures, inputs.load_options))
    if saved and inputs != saved:
        atomic_files.write({home / CASE_FILE: inputs.to_json().encode()}, _ELSEWHERE)
    return Case(home, opened, inputs.log, inputs.columns, inputs.model, inputs.after)


def _path(given: PathLike | None) -> Path | None:
    return Path(given) if given else None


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

    match fields:
        case {"captures": [*captures]} if captures and all(isinstance(name, str) for name in captures):
            texts = [fields.get(name) or None for name in ("tenants", "model", "after", "time_zone", "date_order")]
            columns = fields.get("columns") or {}
            if all(isinstance(each, str | None) for each in texts) and isinstance(columns, dict):
                log, model, after, zone, order = texts
                headers = {name: str(header) for name, header in columns.items()}
                inputs = CaseInputs(list(map(Path, captures)), _path(log), headers, model, _path(after), zone, order)
                return inputs.resolved(folder)
    raise BadInput(f'{path} should be JSON such as {{"captures": ["PATH"]}}; remove it, and run `kvforensics lab`')


def set_up(case: Path, given: CaseInputs) -> list[str]:
    """Adds the notebooks and blank notes that the folder lacks. Returns the names of those that it already had."""
    _validate(given)
    folder = case_folder(case, given.captures)
    inputs = given.resolved(Path.cwd())
    if earlier := _read_inputs(folder):
        # More servers' captures may join a case. Replacing one would leave notes that are about other evidence.
        if not set(each_capture(earlier.captures)) <= set(each_capture(inputs.captures)):
            raise BadInput(
                f"{case} is the case of {', '.join(map(str, earlier.captures))}; {_ELSEWHERE} "
                f"or, if the captures were moved, remove {case / CASE_FILE}"
            )
        inputs = earlier.updated(inputs)
    files = {path.name: path.read_bytes() for path in sorted(bundled("notebooks").glob("*.ipynb"))}
    return _add_files(case, folder, files | {"notes.md": notes.BLANK.encode()}, {CASE_FILE: inputs.to_json().encode()})


def set_up_without_capture(case: Path) -> list[str]:
    notebook = bundled("notebooks") / "no-capture" / NO_CAPTURE_NOTEBOOK
    return _add_files(case, case_folder(case, []), {notebook.name: notebook.read_bytes()}, {})


def _add_files(case: Path, folder: Path, files: dict[str, bytes], replaced: dict[str, bytes]) -> list[str]:
    kept = [name for name in files if os.path.lexists(folder / name)]
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise atomic_files.cannot_write(f"to {case}", error, _ELSEWHERE) from None
    added = {name: content for name, content in files.items() if name not in kept}
    atomic_files.write({folder / name: content for name, content in (added | replaced).items()}, _ELSEWHERE)
    return kept


def _validate(inputs: CaseInputs) -> None:
    """The checks that need no analysis, so that a wrong path is reported here and not in a notebook."""
    files = CaptureFiles(take_inventory(each_capture(inputs.captures), until=0.0), ALL_TIME)
    if not all(map(os.path.exists, inputs.captures)):
        raise files.refusals[0]
    if inputs.after:
        find_captures(inputs.after.expanduser())
    gateway_log(inputs.load_options)
