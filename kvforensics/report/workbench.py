"""Setting up a case folder: the notebooks, blank notes, and which evidence they are about."""

import os
from pathlib import Path

from kvforensics.analysis.loading import files as intake
from kvforensics.analysis.loading.attribution import Attribution
from kvforensics.analysis.reveal.log import case_folder
from kvforensics.bundle import bundled
from kvforensics.errors import BadInput
from kvforensics.gateway.log import read_log
from kvforensics.report import notes
from kvforensics.report.case_folder import POINTER, CaseInputs, evidence_of
from kvforensics.store import atomic_files

FIRST_NOTEBOOK = "triage.ipynb"


def _check(evidence: CaseInputs) -> None:
    """All that can be told without analysing it, so that a wrong path is not first seen in a notebook."""
    if not (taken := intake.take(evidence.captures)).segments or not all(map(os.path.exists, evidence.captures)):
        raise taken.refusals[0]
    if evidence.log:
        Attribution(read_log(evidence.log, evidence.columns))
    elif evidence.columns:
        raise BadInput("columns are those of a gateway's log; give that too, with --tenants")


def set_up(case: Path, given: CaseInputs) -> list[str]:
    """Adds what the folder lacks, and returns the names of the files that it already had."""
    _check(given)
    folder = case_folder(case, given.captures)
    captures = list(dict.fromkeys(path.resolve() for path in given.captures))
    evidence = CaseInputs(captures, given.log.resolve() if given.log else None, given.columns)
    if earlier := evidence_of(folder):
        # More servers' captures may join a case. Other evidence would sit under notes that are not about it.
        if not set(earlier.captures) <= set(captures):
            raise BadInput(
                f"{case} is the case of {', '.join(map(str, earlier.captures))}; choose another folder with --case "
                f"or, if the captures were moved, remove {case / POINTER}"
            )
        if not evidence.log:
            evidence = CaseInputs(captures, earlier.log, earlier.columns)
    files = {path.name: path.read_bytes() for path in sorted(bundled("notebooks").glob("*.ipynb"))}
    files["notes.md"] = notes.BLANK.encode()
    kept = [name for name in files if os.path.lexists(folder / name)]
    elsewhere = "choose another folder with --case"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise atomic_files.cannot_write(f"to {case}", error, elsewhere) from None
    added = {folder / name: content for name, content in files.items() if name not in kept}
    atomic_files.write(added | {folder / POINTER: evidence.text().encode()}, elsewhere)
    return kept
