"""Keeps a folder's findings files within their share of --keep. When that is full, the worst findings stay."""

import contextlib
import hashlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kvforensics.check.saved_findings import Severity
from kvforensics.collector.storage.disk_reserve import DiskReserve
from kvforensics.errors import BadInput
from kvforensics.events.gap_reasons import GapReason, gap_info
from kvforensics.events.model import Event, Kind
from kvforensics.store import kept_findings, listing
from kvforensics.store.kept_findings import KeptContents, KeptEntry, KeptFindings

_FILE_PATTERN = re.compile(r"kept-(\d+)\.findings")
# The files may take 1/4 of --keep, and the reserve 1/64, up to these limits.
_BUDGET_DIVISOR = 4
_RESERVE_DIVISOR = 64
_MAX_BYTES = 1 << 26
_MAX_RESERVE_BYTES = 1 << 18
_MAX_FILES = 1000
_SLACK_DIVISOR = 16  # trimming frees an extra 1/16 of the budget, so that the next finding fits too


@dataclass
class _FindingsFile:
    size: int
    severities: list[tuple[int, int]]  # pairs of a segment's number and a severity; a higher one is milder
    unwritten: bytes | None = None

    @property
    def mildest(self) -> int:
        return max((severity for _, severity in self.severities), default=-1)

    @property
    def worst(self) -> int:
        return min((severity for _, severity in self.severities), default=-1)


@dataclass
class _DroppedFindings:
    count: int = 0
    across_tenants: int = 0
    since: float = math.inf
    until: float = 0.0

    def add(self, entry: KeptEntry) -> None:
        self.count += 1
        if entry.severity == Severity.ACROSS_TENANTS:
            self.across_tenants += 1
        self.since = min(self.since, entry.since)
        self.until = max(self.until, entry.until)

    def as_gap(self) -> KeptContents:
        counts = {"dropped": self.count, "across_tenants": self.across_tenants}
        info = gap_info(GapReason.SUMMARIES_DROPPED.message(**counts), since=self.since, until=self.until, **counts)
        return KeptContents({}, gaps=[Event(Kind.GAP, time=self.until, info=info)])


class FindingsFiles:
    def __init__(
        self, folder: Path, keep: int | None, checksums: dict[str, str], make_room: Callable[[int], None]
    ) -> None:
        """`checksums` is shared with the manifest. `make_room` is called with a file's size before it is written."""
        self.budget = min(keep // _BUDGET_DIVISOR, _MAX_BYTES) if keep else _MAX_BYTES
        reserve_bytes = min(keep // _RESERVE_DIVISOR, _MAX_RESERVE_BYTES) if keep else _MAX_RESERVE_BYTES
        self.reserve = DiskReserve(folder, reserve_bytes)
        self.dropped = _DroppedFindings()
        self._folder = folder
        self._checksums = checksums
        self._make_room = make_room
        self._files: dict[str, _FindingsFile] = {}
        self._last_number = 0
        for path in listing.findings_files(folder):
            self._load_existing(path)

    def _load_existing(self, path: Path) -> None:
        """A file that cannot be read is left as it is, for analysis to report."""
        if match := _FILE_PATTERN.fullmatch(path.name):
            self._last_number = max(self._last_number, int(match[1]))
        with contextlib.suppress(BadInput, OSError, LookupError, ValueError):
            self._files[path.name] = _FindingsFile(path.stat().st_size, [])
            file = KeptFindings(path)
            if match:
                self._files[path.name].severities = _pairs(file.info["worst"])
            elif path.name == kept_findings.DROPPED:
                info = file.contents().gaps[0].info
                self.dropped = _DroppedFindings(info["dropped"], info["across_tenants"], info["since"], info["until"])

    @property
    def total_bytes(self) -> int:
        return sum(file.size for file in self._files.values())

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def severities(self) -> dict[int, int]:
        """The severity of each segment's worst finding, by the segment's number."""
        return dict(sorted((pair for file in self._files.values() for pair in file.severities), reverse=True))

    def unwritten_segments(self) -> set[int]:
        return {number for file in self._files.values() if file.unwritten for number, _ in file.severities}

    def new_name(self) -> str:
        self._last_number += 1
        return kept_findings.NAME.format(self._last_number)

    def size(self, name: str) -> int:
        return self._files[name].size if name in self._files else 0

    def put(self, name: str, contents: KeptContents) -> list[KeptEntry]:
        """Replace a file, and trim all files to the budget. Returns the entries of `contents` that were dropped."""
        self._stage(name, contents)
        left_out: list[KeptEntry] = []
        while self.total_bytes > self.budget or len(self._files) > _MAX_FILES:
            # The mildest findings go first, and of those the oldest.
            victim = min(self._files, key=lambda name: (-self._files[name].mildest, name))
            if not self._files[victim].severities:
                break
            trimmed = contents if victim == name else self._read(victim)
            if trimmed is None:
                self._files[victim].severities = []
                continue
            bytes_to_free = max(self.total_bytes - self.budget, 0) + self.budget // _SLACK_DIVISOR
            dropped = _mildest_entries(trimmed.entries, bytes_to_free / self._files[victim].size)
            trimmed = replace(trimmed, entries=[entry for entry in trimmed.entries if entry not in dropped])
            if victim == name:
                contents = trimmed
                left_out += dropped
            for entry in dropped:
                self.dropped.add(entry)
            self._stage(kept_findings.DROPPED, self.dropped.as_gap())
            self._stage(victim, trimmed)
        self.flush()
        return left_out

    def _read(self, name: str) -> KeptContents | None:
        """None for a file that was changed after it was written: rewriting it would hide that from the manifest."""
        with contextlib.suppress(BadInput):
            unwritten = self._files[name].unwritten
            file = KeptFindings(self._folder / name, unwritten)
            checksum = hashlib.sha256(file.data).hexdigest()
            if unwritten or checksum == self._checksums.get(name, checksum):
                return file.contents()
        return None

    def _stage(self, name: str, contents: KeptContents) -> None:
        """Hold a file's new contents until `flush`, or delete the file if they are empty."""
        if contents.entries or contents.gaps:
            data = contents.packed()
            self._files[name] = _FindingsFile(len(data), _pairs(contents.worst()), data)
            return
        del self._files[name]
        self._checksums.pop(name, None)
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()

    def flush(self) -> bool:
        """Write the staged files, worst first. Returns whether everything is on disk now."""
        staged = [(name, file, file.unwritten) for name, file in self._files.items() if file.unwritten]
        for name, file, data in sorted(staged, key=lambda item: item[1].worst):
            self._make_room(file.size)  # the old version is on disk meanwhile
            if not self.reserve.write(self._folder / name, data):
                return False
            self._checksums[name] = hashlib.sha256(data).hexdigest()
            file.unwritten = None
        return True

    def forget_deleted(self) -> None:
        """An operator may delete a file whose findings have been dealt with."""
        present = {path.name for path in listing.findings_files(self._folder)}
        self._files = {name: file for name, file in self._files.items() if name in present or file.unwritten}
        if kept_findings.DROPPED not in self._files:
            self.dropped = _DroppedFindings()


def _pairs(values: list[int]) -> list[tuple[int, int]]:
    return list(zip(values[::2], values[1::2], strict=True))


def _mildest_entries(entries: list[KeptEntry], fraction: float) -> set[KeptEntry]:
    """Up to this fraction of the entries, taken only from those of the mildest severity."""
    mildest = max((entry.severity for entry in entries), default=0)
    candidates = [entry for entry in entries if entry.severity == mildest]
    return set(candidates[: math.ceil(fraction * len(entries))])
