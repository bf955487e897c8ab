"""The two ways in which a command fails, and telling of trouble. Messages never carry tokens."""

import contextlib
import os
import sys


class BadInput(Exception):
    """Something the user gave cannot be used. The message names the cause and the next step."""


class Fault(Exception):
    """kvforensics itself could not do its job."""


def cause_of(error: BaseException) -> str:
    """Not its message, which could quote a token."""
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__


def warn(message: str) -> None:
    """On standard error, which may be closed or full."""
    with contextlib.suppress(OSError, ValueError):
        print(f"kvforensics: {message}", file=sys.stderr, flush=True)
