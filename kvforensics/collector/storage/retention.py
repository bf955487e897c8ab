"""A folder's finished segments: seals (compresses and checksums) them, and evicts them to stay within --keep."""

import contextlib
import os
import subprocess
import sys
from collections import deque
from pathlib import Path

from kvforensics.check.saved_findings import Severity
from kvforensics.collector.storage.findings_files import FindingsFiles
from kvforensics.collector.storage.pins import PinFile, segment_numbers
from kvforensics.errors import BadInput
from kvforensics.events.model import Record
from kvforensics.store import manifest, sealing
from kvforensics.store.layout import SEGMENT_NAME
from kvforensics.store.reader import Segment
from kvforensics.store.writer import WRITE_ERRORS

_MAX_INLINE_SEAL_BYTES = 1 << 22  # a larger segment would stall the collector, so a subprocess seals it
_LEFTOVERS = ("segment-*.h5.partial", "*.findings.partial", f"{manifest.NAME}*")


class SegmentRetention:
    def __init__(self, folder: Path, keep: int | None) -> None:
        self._folder = folder
        self._keep = keep
        # The manifest's SHA-256 of each file, by name. It is taken when the file is sealed, so that a later change
        # still shows, and a run can end without reading everything again.
        self.checksums: dict[str, str] = {}
        with contextlib.suppress(BadInput, OSError):
            self.checksums = manifest.listed_in(folder / manifest.NAME)
        for leftover in [path for pattern in _LEFTOVERS for path in folder.glob(pattern)]:
            leftover.unlink()
        self._sizes = {number: self.path(number).stat().st_size for number in segment_numbers(os.listdir(folder))}
        self._open_segment_bytes = 0
        self.findings = FindingsFiles(folder, keep, self.checksums, self._evict_to_fit)
        severities = self.findings.severities()
        self._pins = PinFile(folder, self._sizes, severities)
        self.next_number = max([self._pins.highest, *self._sizes, *severities]) + 1
        self._unsealed: deque[int] = deque()
        self._sealer: subprocess.Popen[bytes] | None = None  # working on the first unsealed segment
        self.sync_with_folder()

    def path(self, number: int) -> Path:
        return self._folder / SEGMENT_NAME.format(number)

    @property
    def total_bytes(self) -> int:
        return sum(self._sizes.values()) + self.findings.total_bytes

    @property
    def segment_count(self) -> int:
        return len(self._sizes)

    def latest_info(self) -> Record:
        """The header of the newest segment that can be read."""
        for number in sorted(self._sizes, reverse=True):
            with contextlib.suppress(BadInput):
                if info := Segment(self.path(number)).info:
                    return info
        return {}

    def add(self, number: int, complete: bool) -> None:
        self.next_number = number + 1
        self._open_segment_bytes = 0
        with contextlib.suppress(FileNotFoundError):
            self._sizes[number] = self.path(number).stat().st_size
            if complete:
                self._unsealed.append(number)

    def sync_with_folder(self) -> None:
        """Notice what an operator has deleted, and retry the writes that the disk refused."""
        self.findings.forget_deleted()
        self.findings.flush()
        self.findings.reserve.fill()
        if self._keep is not None:
            for number in self._sizes.keys() - set(segment_numbers(os.listdir(self._folder))):
                self._remove(number)
            self._pins.write()

    def pin(self, number: int, severity: int) -> None:
        if self._keep is not None:
            self._pins.add(number, severity)

    def pinned(self) -> list[int]:
        """The segments to keep, most important first. With the findings files, they fit in half of --keep.

        Segments with a foreign read come first, worst first, and then their neighbours. Those with other findings
        follow in the same way.
        """
        listed = self._pins.listed()
        leaks = [number for number in listed if self._pins.severity(number) <= Severity.WITHIN_TENANT]
        wanted: list[int] = []
        for group in (leaks, listed):
            wanted += group
            wanted += [number + offset for number in group for offset in (-1, 1)]
        pinned: list[int] = []
        room = (self._keep or 0) // 2 - self.findings.total_bytes
        for number in dict.fromkeys(wanted):
            if number in self._sizes:
                room -= self._sizes[number]
                if room < 0 and pinned:
                    break
                pinned.append(number)
        return pinned

    def make_room(self, open_segment_bytes: int) -> None:
        """Evict until the open segment can grow to this size."""
        self._open_segment_bytes = open_segment_bytes
        self._evict_to_fit(0)

    def _fits(self, extra_bytes: int) -> bool:
        sealing_copy = self._sizes[self._unsealed[0]] if self._unsealed else 0
        needed = self.total_bytes + self.findings.reserve.size + sealing_copy + self._open_segment_bytes + extra_bytes
        return self._keep is None or needed <= self._keep

    def _evict_to_fit(self, extra_bytes: int) -> None:
        if self._fits(extra_bytes):
            return
        pinned = self.pinned()
        for number in [*sorted(self._sizes.keys() - set(pinned)), *reversed(pinned)]:
            self._remove(number)
            if self._fits(extra_bytes):
                return

    def evict_for_full_disk(self) -> None:
        """The disk is full before --keep is: evict the oldest segment without findings, or the least important one.

        Another program may be taking all the space that we free. So some segments always stay: the latest, those with
        the worst leaks, and those whose findings file could not be written.
        """
        if self._keep is None or not self._sizes:
            return
        pinned = self.pinned()
        listed = self._pins.listed()
        worst = min([*map(self._pins.severity, listed), *self.findings.severities().values(), Severity.TENANTS_UNKNOWN])
        protected = {max(self._sizes), *self.findings.unwritten_segments()}
        protected |= {number for number in pinned if number in listed and self._pins.severity(number) <= worst}
        candidates = sorted(self._sizes.keys() - {*pinned, *listed})
        candidates += [number for number in reversed(listed) if number in self._sizes and number not in pinned]
        candidates += reversed(pinned)
        if evictable := [number for number in candidates if number not in protected]:
            self._remove(evictable[0])

    def _remove(self, number: int) -> None:
        if self._sealer and self._unsealed[0] == number:
            self._sealer.kill()
            self.seal_next(wait=True)
        if number in self._unsealed:
            self._unsealed.remove(number)
        self.path(number).unlink(missing_ok=True)
        self.checksums.pop(self.path(number).name, None)
        del self._sizes[number]
        self._pins.remove(number)

    def seal_next(self, wait: bool = False) -> bool:
        """Start or finish sealing one segment. Returns whether any work is left. A failure leaves it unsealed."""
        if not self._unsealed:
            return False
        number = self._unsealed[0]
        path = self.path(number)
        checksum = ""
        if self._sealer:
            if not wait and self._sealer.poll() is None:
                return True
            checksum = self._sealer.communicate()[0].decode().strip()
            self._sealer = None
        else:
            with contextlib.suppress(BadInput, *WRITE_ERRORS):
                if not wait and self._sizes[number] > _MAX_INLINE_SEAL_BYTES:
                    command = [sys.executable, "-P", "-m", sealing.__name__, str(path)]
                    self._sealer = subprocess.Popen(
                        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
                    )
                    return True
                checksum = sealing.write_sealed_copy(path)
        self._unsealed.popleft()
        with contextlib.suppress(OSError):
            if checksum:
                self._sizes[number] = sealing.partial_path(path).replace(path).stat().st_size
                self.checksums[path.name] = checksum
            sealing.partial_path(path).unlink(missing_ok=True)
        return bool(self._unsealed)

    def close(self) -> None:
        self.findings.reserve.release()
        self.make_room(0)
        while self.seal_next(wait=True):
            self.make_room(0)
