"""How a guarded engine tells the `capture` that started it that its guard is up, or why there is none.

The notes do not go through the collector, which may be in another container, or not there yet.
"""

import contextlib
import json
import os
from typing import NamedTuple

from kvforensics.events.settings import Settings

GUARDED = "guarded"
UNGUARDED = "unguarded"
REFUSED = "refused"


class GuardNote(NamedTuple):
    kind: str
    why: str = ""


def write(settings: Settings, note: GuardNote) -> None:
    """Does nothing where `capture`'s file is not, as on another host."""
    with contextlib.suppress(OSError), open(os.open(settings.guard_notes, os.O_WRONLY | os.O_APPEND), "w") as file:
        file.write(json.dumps(note) + "\n")


def read(settings: Settings) -> list[GuardNote]:
    with contextlib.suppress(OSError), open(settings.guard_notes) as file:
        return [GuardNote(*json.loads(line)) for line in file if line.endswith("\n")]
    return []
