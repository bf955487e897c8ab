"""A copy of a capture that can be given to strangers. docs/sharing.md says what it still shows."""

import os
from collections.abc import Iterable
from pathlib import Path

from kvforensics.analysis.capture import Capture
from kvforensics.analysis.redaction.exporting import export


def export_redacted(
    capture: Capture, folder: str | os.PathLike[str], findings: Iterable[str] | None = None, minimal: bool = True
) -> Path:
    """Write a redacted copy into a new folder, and return that.

    A minimal copy has only the requests that `findings` need: by default, the first of each kind and cause.
    """
    return export(capture, Path(folder), findings, minimal).folder
