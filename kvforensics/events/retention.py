"""How long an ended request is remembered, since its late events still count."""

from collections import OrderedDict
from collections.abc import Iterator

MAX_TOKENS = 4_000_000
MAX_REQUESTS = 20_000
MIN_REQUESTS = 16


class EndedRequests:
    def __init__(self) -> None:
        self._lengths: OrderedDict[int, int] = OrderedDict()
        self._tokens = 0

    def retire(self, request: int, length: int) -> Iterator[int]:
        """Note an ended request, and yield those that are now too old to keep."""
        self._tokens += length - self._lengths.pop(request, 0)
        self._lengths[request] = length
        while len(self._lengths) > (MIN_REQUESTS if self._tokens > MAX_TOKENS else MAX_REQUESTS):
            oldest, length = self._lengths.popitem(last=False)
            self._tokens -= length
            yield oldest
