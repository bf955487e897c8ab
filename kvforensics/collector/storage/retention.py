"""A folder's finished segments: sealing them, and deciding which must go to stay within a cap."""

import contextlib
import os
import subprocess
import sys
from collections import deque
from pathlib import Path

from kvforensics.check.saved_findings import Severity
from kvforensics.collector.storage.findings_files import FindingsFiles
from kvforensics.collector.storage.pins import Pins, segment_numbers
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.store import manifest, sealing
from kvforensics.store.layout import SEGMENT_NAME
from kvforensics.store.reader import Segment
from kvforensics.store.writer import WRITE_ERRORS

_SEALED_AT_ONCE = 1 << 22  # bytes; a larger one would hold the collector up, and gets a process of its own
_LEFTOVERS = ("segment-*.h5.partial", "*.findings.partial", f"{manifest.NAME}*")


class SegmentRetention:
    def __init__(self, folder: Path, keep: int | None) -> None:
        self._folder, self._keep = folder, keep
        # By name, as each was sealed. So a change since an earlier run still shows, and a run ends without a long read.
        self.digests: dict[str, str] = {}
        with contextlib.suppress(BadInput, OSError):
            self.digests = manifest.listed_in(folder / manifest.NAME)
        for leftover in [each for pattern in _LEFTOVERS for each in folder.glob(pattern)]:
            leftover.unlink()
        self._sizes = {number: self.path(number).stat().st_size for number in segment_numbers(os.listdir(folder))}
        self._open_bytes = 0  # what the segment being written may take
        self.findings = FindingsFiles(folder, keep, self.digests, self._make_room_beside)
        severities = self.findings.severities()
        self._pins = Pins(folder, self._sizes, severities)
        self._last = max([self._pins.highest, *self._sizes, *severities])
        self._unsealed: deque[int] = deque()
        self._sealer: subprocess.Popen[bytes] | None = None  # at work on the first of those
        self.tidy()

    def path(self, number: int) -> Path:
        return self._folder / SEGMENT_NAME.format(number)

    @property
    def next_number(self) -> int:
        return self._last + 1

    @property
    def bytes(self) -> int:
        return sum(self._sizes.values()) + self.findings.total_bytes

    @property
    def segments(self) -> int:
        return len(self._sizes)

    def latest_info(self) -> Record:
        """How the newest segment that can be read was recorded."""
        for number in sorted(self._sizes, reverse=True):
            with contextlib.suppress(BadInput):
                if info := Segment(self.path(number)).info:
                    return info
        return {}

    def add(self, number: int, whole: bool) -> None:
        self._last = number
        self._open_bytes = 0
        with contextlib.suppress(FileNotFoundError):
            self._sizes[number] = self.path(number).stat().st_size
            self._unsealed += [number] * whole

    def tidy(self) -> None:
        """Take note of what an operator has deleted, and write what the disk refused before."""
        self.findings.forget_deleted()
        self.findings.write()
        self.findings.reserve.fill()
        if self._keep is not None:
            for number in self._sizes.keys() - set(segment_numbers(os.listdir(self._folder))):
                self._remove(number)
            self._pins.write()

    # Pins

    def pin(self, number: int, severity: int) -> None:
        if self._keep is not None:
            self._pins.add(number, severity)

    def pinned(self) -> list[int]:
        """Most wanted first, in what the findings files leave of half the cap.

        First come the segments with a foreign read, the worst first, and then the ones before and after those. The
        other findings follow in the same way.
        """
        listed = self._pins.listed()
        leaks = [number for number in listed if self._pins.severity(number) <= Severity.WITHIN_TENANT]
        wanted: list[int] = []
        for group in (leaks, listed):
            wanted += group
            wanted += [number + offset for number in group for offset in (-1, 1)]
        pinned: list[int] = []
        room = (self._keep or 0) // 2 - self.findings.total_bytes
        for number in filter(self._sizes.__contains__, dict.fromkeys(wanted)):
            if (room := room - self._sizes[number]) < 0 and pinned:
                break
            pinned.append(number)
        return pinned

    def make_room(self, open_bytes: int) -> None:
        """For the segment being written, and for the copy that sealing makes."""
        self._open_bytes = open_bytes
        self._make_room_beside(0)

    def _make_room_beside(self, wanted: int) -> None:
        def crowded() -> bool:
            copy = self._sizes[self._unsealed[0]] if self._unsealed else 0
            needed = self.bytes + self.findings.reserve.size + copy + self._open_bytes + wanted
            return self._keep is not None and needed > self._keep

        if crowded():
            pinned = self.pinned()
            for number in [*sorted(self._sizes.keys() - set(pinned)), *reversed(pinned)]:
                self._remove(number)
                if not crowded():
                    return

    def give_up_one(self) -> None:
        """The disk is full before the cap is. The oldest segment without findings goes, or else the least wanted.

        Some other program may be taking all that we free. So the latest segment stays, as do those with the worst of
        the leaks, and those whose findings could not be written down.
        """
        if self._keep is None or not self._sizes:
            return
        pinned, listed = self.pinned(), self._pins.listed()
        worst = min([*map(self._pins.severity, listed), *self.findings.severities().values(), Severity.TENANTS_UNKNOWN])
        staying = {max(self._sizes), *self.findings.unwritten_segments()}
        staying |= {number for number in pinned if number in listed and self._pins.severity(number) <= worst}
        candidates = [*sorted(self._sizes.keys() - {*pinned, *listed})]
        candidates += [number for number in reversed(listed) if number in self._sizes and number not in pinned]
        candidates += reversed(pinned)
        if spare := [number for number in candidates if number not in staying]:
            self._remove(spare[0])

    def _remove(self, number: int) -> None:
        if self._sealer and self._unsealed[0] == number:
            self._sealer.kill()
            self.seal(wait=True)
        self._unsealed = deque(each for each in self._unsealed if each != number)
        self.path(number).unlink(missing_ok=True)
        self.digests.pop(self.path(number).name, None)
        del self._sizes[number]
        self._pins.remove(number)

    # Sealing

    def seal(self, wait: bool = False) -> bool:
        """Take the next step of sealing one segment. Returns whether more is to do. A failure leaves it unsealed."""
        if not self._unsealed:
            return False
        path, digest = self.path(self._unsealed[0]), ""
        if self._sealer:
            if not wait and self._sealer.poll() is None:
                return True
            digest, self._sealer = self._sealer.communicate()[0].decode().strip(), None
        else:
            with contextlib.suppress(BadInput, *WRITE_ERRORS):
                if not wait and self._sizes[self._unsealed[0]] > _SEALED_AT_ONCE:
                    command = [sys.executable, "-P", "-m", sealing.__name__, str(path)]
                    self._sealer = subprocess.Popen(
                        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
                    )
                    return True
                digest = sealing.write_sealed_copy(path)
        number = self._unsealed.popleft()
        with contextlib.suppress(OSError):
            if digest:
                self._sizes[number] = sealing.partial_path(path).replace(path).stat().st_size
                self.digests[path.name] = digest
            sealing.partial_path(path).unlink(missing_ok=True)
        return bool(self._unsealed)
