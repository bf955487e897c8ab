"""Keeps an error in the guard's own code from reaching the engine."""

import functools
from collections.abc import Callable

from kvforensics.errors import describe_error, warn


class ErrorCatcher:
    """A context manager for any number of uses. It reports only its first error, as the next step may repeat it."""

    def __init__(self, report: Callable[[str], None]) -> None:
        """`report` gets the error's type and place."""
        self._report = report
        self._has_reported = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        if not self._has_reported:
            self._has_reported = True
            self._report(describe_error(error))
        return True


@functools.cache
def surviving_errors(task: str) -> ErrorCatcher:
    """For work whose failure leaks nothing, such as an eviction: whoever reads the KV that stays is stopped in turn."""
    return ErrorCatcher(lambda error: warn(f"the guard could not {task} ({error}); please report this"))
