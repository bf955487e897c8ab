"""A number for each request of a batch, without a pass over the batch in Python."""

from collections.abc import Callable

import numpy as np

from kvforensics.events.runs import Array

_PLACES = 1 << 14  # requests are numbered in order, so those of one batch seldom share a place
_NONE = -1


class Lookup:
    """Remembers what `find` said."""

    def __init__(self, find: Callable[[int], int]) -> None:
        self._find = find
        self._requests, self._values = np.full((2, _PLACES), _NONE)

    def __call__(self, requests: Array) -> Array:
        places = requests & (_PLACES - 1)
        values: Array = self._values[places]
        for index in (self._requests[places] != requests).nonzero()[0].tolist():
            request = requests.item(index)
            values[index] = self._values[request % _PLACES] = self._find(request)
            self._requests[request % _PLACES] = request
        return values

    def forget(self, request: int) -> None:
        self._requests[request % _PLACES] = _NONE

    def clear(self) -> None:
        self._requests[:] = _NONE
