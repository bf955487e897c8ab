"""What can be wrong with a file. These travel between processes."""

import os
from pathlib import Path

from kvforensics.errors import BadInput

LIMITS = "KVFORENSICS_LIMITS"


def limits_lifted() -> bool:
    return os.environ.get(LIMITS) == "off"


class SegmentError(BadInput):
    """`sound` is how many of the segment's events may be used, where that is known."""

    def __init__(self, path: Path, what: str = "", sound: int | None = None) -> None:
        super().__init__(path, what, sound)
        self.path, self.what, self.sound = path, what, sound


class DamagedFile(SegmentError):
    def __str__(self) -> str:
        return f"{self.path} is damaged ({self.what}); copy it again from where it was made"


class FileBusy(SegmentError):
    def __str__(self) -> str:
        return (
            f"{self.path} is open for writing in another tool, or was when that tool died; close it there and open it "
            "only for reading, or copy it again from where it was made"
        )


class InvalidEvent(SegmentError):
    def __str__(self) -> str:
        return (
            f"event {(self.sound or 0) + 1} of {self.path} makes no sense ({self.what}); unless the file was "
            "damaged or edited, this is a bug in kvforensics"
        )


class LimitExceeded(SegmentError):
    def __str__(self) -> str:
        return f"{self.path} {self.what}, which is past the limit for its size; if you trust it, set {LIMITS}=off"


class CheckFailed(SegmentError):
    def __str__(self) -> str:
        return f"{self.path} could not be checked: {self.what}"


class FileGone(SegmentError):
    def __str__(self) -> str:
        return (
            f"{self.path} is gone: its recorder has rotated it away, or it was moved; open the capture again, "
            "or keep a copy with `kvforensics export`"
        )
