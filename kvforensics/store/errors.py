"""What can be wrong with a capture's file. Workers return these to their parent, so they must pickle."""

from pathlib import Path

from kvforensics.errors import BadInput

LIMITS_VARIABLE = "KVFORENSICS_LIMITS"


class SegmentError(BadInput):
    """`valid_events` is how many of the segment's first events can still be used, if that is known."""

    def __init__(self, path: Path, reason: str = "", valid_events: int | None = None) -> None:
        super().__init__(path, reason, valid_events)
        self.path = path
        self.reason = reason
        self.valid_events = valid_events


class DamagedFile(SegmentError):
    def __str__(self) -> str:
        return f"{self.path} is damaged ({self.reason}); copy it again from where it was made"


class FileBusy(SegmentError):
    def __str__(self) -> str:
        return (
            f"{self.path} is open for writing in another tool, or was when that tool died; close it there and open it "
            "only for reading, or copy it again from where it was made"
        )


class InvalidEvent(SegmentError):
    def __str__(self) -> str:
        return (
            f"event {(self.valid_events or 0) + 1} of {self.path} makes no sense ({self.reason}); unless the file was "
            "damaged or edited, this is a bug in kvforensics"
        )


class LimitExceeded(SegmentError):
    def __str__(self) -> str:
        return (
            f"{self.path} {self.reason}, which is past the limit for its size; if you trust it, "
            f"set {LIMITS_VARIABLE}=off"
        )


class CheckFailed(SegmentError):
    def __str__(self) -> str:
        return f"{self.path} could not be checked: {self.reason}"


class FileGone(SegmentError):
    def __str__(self) -> str:
        return (
            f"{self.path} is gone: its recorder has rotated it away, or it was moved; open the capture again, "
            "or keep a copy with `kvforensics export`"
        )
