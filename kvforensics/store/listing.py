"""Which files of a folder belong to its capture."""

from pathlib import Path

SEGMENT_SUFFIX = ".h5"
FINDINGS_SUFFIX = ".findings"
_APPLE_DOUBLE = "._"  # macOS keeps a file's attributes under this prefix, in archives and on other systems' disks


def _matching(folder: Path, pattern: str) -> list[Path]:
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith(_APPLE_DOUBLE))


def segment_files(folder: Path) -> list[Path]:
    return _matching(folder, f"*{SEGMENT_SUFFIX}")


def findings_files(folder: Path) -> list[Path]:
    """The files in which a flight recorder keeps findings for longer than their segments."""
    return _matching(folder, f"*{FINDINGS_SUFFIX}")


def evidence_files(folder: Path) -> list[Path]:
    """The files that are analysed, which are also the ones that a manifest covers."""
    return [*segment_files(folder), *findings_files(folder)]


def captures_in(folder: Path) -> list[Path]:
    """Its subfolders that hold a capture."""
    files = [*_matching(folder, f"*/*{SEGMENT_SUFFIX}"), *_matching(folder, f"*/*{FINDINGS_SUFFIX}")]
    return sorted({file.parent for file in files})
