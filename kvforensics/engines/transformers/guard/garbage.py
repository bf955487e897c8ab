"""Keeps held outputs from making Python collect garbage while the device is idle.

They outlive their step, so each step would pass the threshold for a collection, which scans all their tokens.
"""

import gc

_OBJECTS_PER_REQUEST = 8  # two steps' outputs, each with up to three lists


class GcThreshold:
    """The process's first threshold. It is left alone if collection is off, or once others have changed it."""

    def __init__(self, batch_size: int) -> None:
        threshold = gc.get_threshold()[0]
        self._usual = max(threshold, _OBJECTS_PER_REQUEST * batch_size) if threshold else 0
        self._replace(threshold, self._usual)

    def postpone_collection(self) -> None:
        self._replace(self._usual, 2 * self._usual)

    def allow_collection(self) -> None:
        self._replace(2 * self._usual, self._usual)

    def _replace(self, old: int, new: int) -> None:
        if gc.get_threshold()[0] == old:
            gc.set_threshold(new)
