"""The two ways in which a command fails. Messages never carry tokens."""

import os


class BadInput(Exception):
    """Something the user gave cannot be used. The message names the cause and the next step."""


class Fault(Exception):
    """kvforensics itself could not do its job."""


def cause_of(error: BaseException) -> str:
    """Not its message, which could quote a token."""
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__
