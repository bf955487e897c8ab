"""A folder's findings files, within their share of the cap. When that is full the worst findings stay."""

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
from kvforensics.events.model import Event, Kind
from kvforensics.store import kept_findings, listing
from kvforensics.store.kept_findings import KeptContents, KeptEntry, KeptFindings

_NAME = re.compile(r"kept-(\d+)\.findings")
_SHARE, _RESERVE_SHARE = 4, 64  # of the cap
_MAX_BYTES = 1 << 26
_MAX_RESERVE_BYTES = 1 << 18
_MAX_FILES = 1000
_SLACK = 16  # a trim frees this share more than it must, so that the next finding does not need another


@dataclass
class _File:
    size: int
    worst: list[tuple[int, int]]  # a segment's number and a severity that it has
    unwritten: bytes | None = None

    @property
    def mildest(self) -> int:
        return max((severity for _, severity in self.worst), default=-1)


@dataclass
class _Loss:
    summaries: int = 0
    across_tenants: int = 0
    since: float = math.inf
    until: float = 0.0

    def add(self, entry: KeptEntry) -> None:
        self.summaries += 1
        self.across_tenants += entry.severity == Severity.ACROSS_TENANTS
        self.since = min(self.since, entry.since)
        self.until = max(self.until, entry.until)

    def __str__(self) -> str:
        return (
            f"summaries of findings were dropped to stay within --keep: {self.summaries:,} in all, "
            f"{self.across_tenants:,} of them across tenants. Such a finding shows only while its segment is here"
        )

    def contents(self) -> KeptContents:
        counts = {"dropped": self.summaries, "across_tenants": self.across_tenants}
        info = {"why": str(self), "since": self.since, "until": self.until, **counts}
        return KeptContents({}, gaps=[Event(Kind.GAP, time=self.until, info=info)])


class FindingsFiles:
    def __init__(
        self, folder: Path, keep: int | None, digests: dict[str, str], make_room: Callable[[int], None]
    ) -> None:
        """`digests` is what the manifest will have, by name. `make_room` is asked before a file is written."""
        self._folder, self._digests, self._make_room = folder, digests, make_room
        self.share = min(keep // _SHARE, _MAX_BYTES) if keep else _MAX_BYTES
        self.reserve = DiskReserve(
            folder, min(keep // _RESERVE_SHARE, _MAX_RESERVE_BYTES) if keep else _MAX_RESERVE_BYTES
        )
        self._files: dict[str, _File] = {}
        self._loss = _Loss()
        self._last = 0
        for path in listing.findings_files(folder):
            self._take_over(path)

    def _take_over(self, path: Path) -> None:
        """One that cannot be read is left as it is, for analysis to report."""
        if match := _NAME.fullmatch(path.name):
            self._last = max(self._last, int(match[1]))
        with contextlib.suppress(BadInput, OSError, LookupError, ValueError):
            self._files[path.name] = _File(path.stat().st_size, [])
            file = KeptFindings(path)
            if match:
                self._files[path.name].worst = _pairs(file.info["worst"])
            elif path.name == kept_findings.DROPPED:
                info = file.contents().gaps[0].info
                self._loss = _Loss(info["dropped"], info["across_tenants"], info["since"], info["until"])

    @property
    def total_bytes(self) -> int:
        return sum(each.size for each in self._files.values())

    @property
    def loss(self) -> str | None:
        return str(self._loss) if self._loss.summaries else None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def severities(self) -> dict[int, int]:
        """By a segment's number, that of its worst finding."""
        pairs = sorted((pair for each in self._files.values() for pair in each.worst), reverse=True)
        return dict(pairs)

    def unwritten_segments(self) -> set[int]:
        return {number for each in self._files.values() if each.unwritten for number, _ in each.worst}

    def new_name(self) -> str:
        self._last += 1
        return kept_findings.NAME.format(self._last)

    def size(self, name: str) -> int:
        return self._files[name].size if name in self._files else 0

    def put(self, name: str, contents: KeptContents) -> list[KeptEntry]:
        """Returns the entries of `contents` that there was no room for."""
        self._hold(name, contents)
        left_out: list[KeptEntry] = []
        while (excess := self.total_bytes - self.share) > 0 or len(self._files) > _MAX_FILES:
            # The mildest findings go first, and of those the oldest.
            victim = min(self._files, key=lambda each: (-self._files[each].mildest, each))
            if not self._files[victim].worst:
                break
            its = contents if victim == name else self._read(victim)
            if its is None:
                self._files[victim].worst = []
                continue
            dropped = _mildest(its.entries, (max(excess, 0) + self.share // _SLACK) / self._files[victim].size)
            its = replace(its, entries=[each for each in its.entries if each not in dropped])
            if victim == name:
                contents = its
                left_out += dropped
            for entry in dropped:
                self._loss.add(entry)
            self._hold(kept_findings.DROPPED, self._loss.contents())
            self._hold(victim, its)
        self.write()
        return left_out

    def _read(self, name: str) -> KeptContents | None:
        """Nothing of a file that was changed since it was written: rewriting it would hide that from the manifest."""
        with contextlib.suppress(BadInput):
            unwritten = self._files[name].unwritten
            file = KeptFindings(self._folder / name, unwritten)
            digest = hashlib.sha256(file.data).hexdigest()
            if unwritten or digest == self._digests.get(name, digest):
                return file.contents()
        return None

    def _hold(self, name: str, contents: KeptContents) -> None:
        if contents.entries or contents.gaps:
            data = contents.packed()
            self._files[name] = _File(len(data), _pairs(contents.worst()), data)
            return
        del self._files[name]
        self._digests.pop(name, None)
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()

    def write(self) -> bool:
        """What is only in memory so far, the worst first. Returns whether all is on disk now."""
        waiting = [(name, file) for name, file in self._files.items() if file.unwritten]
        waiting.sort(key=lambda pair: min((severity for _, severity in pair[1].worst), default=-1))
        for name, file in waiting:
            assert file.unwritten is not None
            self._make_room(file.size)  # its earlier version is there meanwhile
            if not self.reserve.write(self._folder / name, file.unwritten):
                return False
            self._digests[name] = hashlib.sha256(file.unwritten).hexdigest()
            file.unwritten = None
        return True

    def forget_deleted(self) -> None:
        """An operator may delete a file whose findings are dealt with."""
        present = {path.name for path in listing.findings_files(self._folder)}
        self._files = {name: file for name, file in self._files.items() if name in present or file.unwritten}
        if kept_findings.DROPPED not in self._files:
            self._loss = _Loss()


def _pairs(values: list[int]) -> list[tuple[int, int]]:
    return list(zip(values[::2], values[1::2], strict=True))


def _mildest(entries: list[KeptEntry], share: float) -> set[KeptEntry]:
    """About that share of the entries, but only of the mildest severity."""
    mildest = max((each.severity for each in entries), default=0)
    return set([each for each in entries if each.severity == mildest][: math.ceil(share * len(entries))])
