"""The file PINNED, which lists the segments with findings, worst first."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from kvforensics.check.saved_findings import Severity
from kvforensics.store import sealing
from kvforensics.store.folder import PINNED, private_opener
from kvforensics.store.layout import SEGMENT_NAME

_SEGMENT_PATTERN = re.compile(r"segment-(\d+)\.h5")


def segment_numbers(names: Iterable[str]) -> list[int]:
    return [int(match[1]) for match in map(_SEGMENT_PATTERN.fullmatch, names) if match]


class PinFile:
    def __init__(self, folder: Path, present: Iterable[int], severities: dict[int, int]) -> None:
        self._path = folder / PINNED
        self._severities = severities
        # Changes that are not in the file yet, as the disk may be full.
        self._added: set[int] = set()
        self._removed = set(self._read()) - set(present)
        self.highest = max(self._read(), default=0)

    def _read(self) -> list[int]:
        """Never cached, as an operator may delete a line."""
        try:
            return segment_numbers(self._path.read_text("utf-8-sig", "replace").split())
        except OSError:
            return []

    def severity(self, number: int) -> int:
        """A line that an operator or an earlier release wrote may stand for any leak."""
        return self._severities.get(number, Severity.TENANTS_UNKNOWN)

    def listed(self) -> list[int]:
        numbers = {*self._read(), *self._added} - self._removed
        return sorted(numbers, key=lambda number: (self.severity(number), number))

    def add(self, number: int, severity: int) -> None:
        self._severities[number] = min(severity, self._severities.get(number, severity))
        self._added.add(number)
        self.write()

    def remove(self, number: int) -> None:
        self._severities.pop(number, None)
        self._removed.add(number)
        self.write()

    def write(self) -> None:
        """If the disk refuses, the next call tries again."""
        listed = self.listed()
        draft = sealing.partial_path(self._path)
        with contextlib.suppress(OSError):
            if listed != self._read():
                with open(draft, "w", opener=private_opener) as file:
                    file.writelines(f"{SEGMENT_NAME.format(number)}\n" for number in listed)
                draft.replace(self._path)
            self._added.clear()
            self._removed.clear()
        with contextlib.suppress(OSError):
            draft.unlink()
