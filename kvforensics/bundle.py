"""Files that ship with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def bundled(name: str) -> Path:
    """A wheel carries these files inside the package; a checkout has them beside it."""
    return _PACKAGE / "bundled" / name if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent / name
