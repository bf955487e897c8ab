"""A folder's finished segments: sealing them, and deciding which must go to stay within a cap."""

import contextlib
import os
import re
import subprocess
import sys
from collections import deque
from pathlib import Path

from kvforensics.errors import BadInput
from kvforensics.store import folder as capture_folder
from kvforensics.store import manifest, sealing
from kvforensics.store.layout import SEGMENT_NAME
from kvforensics.store.reader import Segment
from kvforensics.store.writer import WRITE_ERRORS

_NAME = re.compile(r"segment-(\d+)\.h5")
_SEALED_AT_ONCE = 1 << 22  # bytes; a larger one would hold the collector up, and gets a process of its own
_MAX_PINS = 1000


def _numbers(names: list[str]) -> list[int]:
    return [int(match[1]) for match in map(_NAME.fullmatch, names) if match]


class Shelf:
    def __init__(self, folder: Path, keep: int | None) -> None:
        self._folder, self._keep = folder, keep
        # By name, as each was sealed. So a change since an earlier run still shows, and a run ends without a long read.
        self.digests: dict[str, str] = {}
        with contextlib.suppress(BadInput, OSError):
            self.digests = manifest.listed_in(folder / manifest.NAME)
        for leftover in [*folder.glob("segment-*.h5.partial"), *folder.glob(f"{manifest.NAME}*")]:
            leftover.unlink()
        self._sizes = {number: self.path(number).stat().st_size for number in _numbers(os.listdir(folder))}
        self._unlisted: list[int] = []  # pins that the disk had no room for
        self._last = max([0, *self._sizes, *self._findings()])
        self._unsealed: deque[int] = deque()
        self._sealer: subprocess.Popen[bytes] | None = None  # at work on the first of those

    def path(self, number: int) -> Path:
        return self._folder / SEGMENT_NAME.format(number)

    @property
    def next_number(self) -> int:
        return self._last + 1

    @property
    def bytes(self) -> int:
        return sum(self._sizes.values())

    @property
    def segments(self) -> int:
        return len(self._sizes)

    def latest_run(self) -> str | None:
        """The id of the run that wrote the newest segment that can be read."""
        for number in sorted(self._sizes, reverse=True):
            with contextlib.suppress(BadInput):
                if run := Segment(self.path(number)).info.get("run"):
                    return str(run)
        return None

    def add(self, number: int, whole: bool) -> None:
        self._last = number
        with contextlib.suppress(FileNotFoundError):
            self._sizes[number] = self.path(number).stat().st_size
            self._unsealed += [number] * whole

    # Pins

    def _findings(self) -> list[int]:
        """The segments that have one, earliest first. Read each time, as an operator may delete a line."""
        try:
            listed = _numbers((self._folder / capture_folder.PINNED).read_text("utf-8-sig", "replace").split())
        except OSError:
            listed = []
        return list(dict.fromkeys([*listed, *self._unlisted]))

    def pin(self, number: int) -> None:
        if self._keep is None or number in (findings := self._findings()):
            return
        # Those that did not fit are long gone.
        present = [each for each in findings if each in self._sizes or each > self._last]
        self._unlisted = [*present[:_MAX_PINS], number]
        listing = self._folder / capture_folder.PINNED
        with contextlib.suppress(OSError):
            with open(sealing.partial(listing), "w", opener=capture_folder.private) as file:
                file.writelines(f"{self.path(each).name}\n" for each in self._unlisted)
            sealing.partial(listing).replace(listing)
            self._unlisted = []

    def pinned(self) -> list[int]:
        """Most wanted first: each finding's own segment, the one before and the one after, in up to half the cap."""
        around = dict.fromkeys(number + offset for number in self._findings() for offset in (0, -1, 1))
        pinned: list[int] = []
        room = (self._keep or 0) // 2
        for number in filter(self._sizes.__contains__, around):
            if (room := room - self._sizes[number]) < 0 and pinned:
                break
            pinned.append(number)
        return pinned

    def make_room(self, wanted: int) -> None:
        """For so many bytes beside the shelf's own, and for the copy that sealing makes."""

        def crowded() -> bool:
            copy = self._sizes[self._unsealed[0]] if self._unsealed else 0
            return self._keep is not None and self.bytes + copy + wanted > self._keep

        if crowded():
            pinned = self.pinned()
            for number in [*sorted(self._sizes.keys() - set(pinned)), *reversed(pinned)]:
                self._remove(number)
                if not crowded():
                    return

    def give_up_oldest(self) -> None:
        """The disk is full before the cap is. The latest segment and the pinned ones stay."""
        if self._keep is not None and (spare := sorted(self._sizes.keys() - set(self.pinned()))[:-1]):
            self._remove(spare[0])

    def _remove(self, number: int) -> None:
        if self._sealer and self._unsealed[0] == number:
            self._sealer.kill()
            self.seal(wait=True)
        self._unsealed = deque(each for each in self._unsealed if each != number)
        self.path(number).unlink(missing_ok=True)
        self.digests.pop(self.path(number).name, None)
        del self._sizes[number]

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
                digest = sealing.beside(path)
        number = self._unsealed.popleft()
        with contextlib.suppress(OSError):
            if digest:
                self._sizes[number] = sealing.partial(path).replace(path).stat().st_size
                self.digests[path.name] = digest
            sealing.partial(path).unlink(missing_ok=True)
        return bool(self._unsealed)
