"""The two ways in which a command fails, and how errors are worded. Messages never contain tokens."""

import contextlib
import os
import sys
import traceback


class BadInput(Exception):
    """Something the user gave cannot be used. The message names the cause and the next step."""


class Fault(Exception):
    """kvforensics itself could not do its job."""


def cause_of(error: BaseException) -> str:
    """The operating system's words for it, or else its type. Its message is left out, as it could quote a token."""
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__


def describe_error(error: BaseException) -> str:
    """Its type, and where it was raised. Its message is left out, as it could quote a customer's tokens."""
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {os.path.basename(frames[-1].filename)}:{frames[-1].lineno}" if frames else ""
    return type(error).__name__ + place


def warn(message: str) -> None:
    """Print to standard error. Never raises, even if that is closed or full."""
    with contextlib.suppress(OSError, ValueError):
        print(f"kvforensics: {message}", file=sys.stderr, flush=True)
