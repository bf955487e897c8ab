"""The file PINNED, which lists the segments with findings, the worst first."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from kvforensics.check.saved_findings import Severity
from kvforensics.store import sealing
from kvforensics.store.folder import PINNED, private_opener
from kvforensics.store.layout import SEGMENT_NAME

_NAME = re.compile(r"segment-(\d+)\.h5")


def segment_numbers(names: Iterable[str]) -> list[int]:
    return [int(match[1]) for match in map(_NAME.fullmatch, names) if match]


class Pins:
    def __init__(self, folder: Path, present: Iterable[int], severities: dict[int, int]) -> None:
        self._path = folder / PINNED
        self._severities = severities
        self._unlisted: set[int] = set()  # the disk had no room for their lines
        self._gone = set(self._lines()) - set(present)
        self.highest = max(self._lines(), default=0)

    def _lines(self) -> list[int]:
        """Read each time, as an operator may delete a line."""
        try:
            return segment_numbers(self._path.read_text("utf-8-sig", "replace").split())
        except OSError:
            return []

    def severity(self, number: int) -> int:
        """A line that an operator or an earlier release wrote may stand for any leak."""
        return self._severities.get(number, Severity.TENANTS_UNKNOWN)

    def listed(self) -> list[int]:
        numbers = {*self._lines(), *self._unlisted} - self._gone
        return sorted(numbers, key=lambda number: (self.severity(number), number))

    def add(self, number: int, severity: int) -> None:
        self._severities[number] = min(severity, self._severities.get(number, severity))
        self._unlisted.add(number)
        self.write()

    def remove(self, number: int) -> None:
        self._severities.pop(number, None)
        self._gone.add(number)
        self.write()

    def write(self) -> None:
        """If the disk refuses, the next call tries again."""
        listed = self.listed()
        with contextlib.suppress(OSError):
            if listed != self._lines():
                with open(sealing.partial_path(self._path), "w", opener=private_opener) as file:
                    file.writelines(f"{SEGMENT_NAME.format(number)}\n" for number in listed)
                sealing.partial_path(self._path).replace(self._path)
            self._unlisted.clear()
            self._gone.clear()
        with contextlib.suppress(OSError):
            sealing.partial_path(self._path).unlink(missing_ok=True)
