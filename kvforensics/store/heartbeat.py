"""How a reader tells an idle collector from one that is stopped, stuck or cannot write.

The time is the modification time of an empty file, which is set in one step and needs no room on the disk.
"""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kvforensics.store.folder import is_recording

NAME = "HEARTBEAT"
_EVERY_SECONDS = 0.25
_PATIENCE_SECONDS = 4.0  # a collector commits once a second


class Heartbeat:
    def __init__(self, folder: Path) -> None:
        self._path = folder / NAME
        self._last = 0.0
        self.remove()

    def beat(self, until: float) -> None:
        """Announce that everything the collector received before `until` is committed."""
        if abs(until - self._last) < _EVERY_SECONDS:
            return
        with contextlib.suppress(OSError):
            if self._path.exists():
                os.utime(self._path, (until, until))
            else:
                # A new file is stamped with the current time, which would claim too much.
                draft = self._path.with_suffix(".partial")
                draft.touch(mode=0o600)
                os.utime(draft, (until, until))
                draft.replace(self._path)
            self._last = until

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()


def observed_until(folder: Path) -> float | None:
    """The time up to which a running collector has committed all that it received. None if no collector runs.

    Ask before opening the segments, so that they hold all of that. The time stands still on standby, and while the
    collector is behind, stopped or unable to write.
    """
    try:
        until = (folder / NAME).stat().st_mtime
    except OSError:
        until = 0.0
    return until if is_recording(folder) else None


@dataclass(frozen=True)
class CommitProgress:
    """How far a running collector has committed."""

    until: float
    keeps_up: bool  # it got as far as was asked. If not, it is stopped, behind, on standby or unable to write


def await_recorders(paths: Iterable[Path], until: float) -> dict[Path, CommitProgress]:
    """Wait for these folders' collectors to commit what they received up to `until`. Open the segments afterwards."""
    wanted = min(until, time.time())
    deadline = time.monotonic() + _PATIENCE_SECONDS
    progress = {}
    for path in paths:
        while path.is_dir() and (reached := observed_until(path)) is not None:
            if reached >= wanted or time.monotonic() > deadline:
                progress[path] = CommitProgress(reached, keeps_up=reached >= wanted)
                break
            time.sleep(0.05)
    return progress
