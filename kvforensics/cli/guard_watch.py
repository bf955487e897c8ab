"""What `capture --guard` does about the notes of the engines in its command."""

import contextlib
import math
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace

from kvforensics.errors import BadInput, warn
from kvforensics.events import guard_notes
from kvforensics.events.settings import STRICT, Settings

_EXIT_SECONDS = 10.0  # for an engine that was refused to end by itself
_NO_GUARD = (
    "NOT GUARDED: no guard came up in the command, so none of its output was held or checked in time. "
    "`kvforensics doctor -- COMMAND` says whether it has a supported engine"
)


@contextlib.contextmanager
def taking_notes(settings: Settings) -> Iterator[Settings]:
    """The settings, with a file for the notes. It is in memory if possible, so that a full disk does not matter."""
    with contextlib.ExitStack() as stack:
        for folder in ("/dev/shm", None) if settings.guard else ():
            with contextlib.suppress(OSError):
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="kvforensics-guard-", dir=folder))
                settings = replace(settings, guard_notes=file.name)
                break
        yield settings


class GuardWatch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._signals = [signal.SIGTERM, signal.SIGKILL]
        self._signal_at = math.inf

    def _refusal(self) -> str | None:
        return next((note.why for note in guard_notes.read(self._settings) if note.kind == guard_notes.REFUSED), None)

    def end_if_refused(self, child: int) -> None:
        """An engine may catch the refusal, or outlive the process that raised it."""
        if self._settings.guard != STRICT or not self._signals or not self._refusal():
            return
        self._signal_at = min(self._signal_at, time.monotonic() + _EXIT_SECONDS)
        if time.monotonic() >= self._signal_at:
            os.kill(child, self._signals.pop(0))
            self._signal_at = math.inf

    def conclude(self) -> None:
        """Call once the command has ended. Says again what the engine's own output has buried."""
        if refusal := self._refusal():
            raise BadInput(refusal)
        notes = guard_notes.read(self._settings)
        for why in dict.fromkeys(note.why for note in notes if note.kind == guard_notes.UNGUARDED):
            warn(f"NOT GUARDED: {why}")
        if self._settings.guard_notes and not notes:
            warn(_NO_GUARD)
