"""The prompts whose requests the guard has stopped for a wrong read."""

from collections import OrderedDict

from kvforensics.engines.common import lru_put

_STOPS_BEFORE_SKIPPING_CACHE = 2


class StoppedPrompts:
    """Knows the latest of them, each by a hash that the adapter chooses."""

    def __init__(self) -> None:
        self._stops: OrderedDict[int, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._stops)

    def __contains__(self, prompt_hash: int) -> bool:
        return prompt_hash in self._stops

    def count_stop(self, prompt_hash: int) -> None:
        """Once for each request, however often it is stopped."""
        lru_put(self._stops, prompt_hash, self._stops.get(prompt_hash, 0) + 1)

    def skips_prefix_cache(self, prompt_hash: int) -> bool:
        """An eviction does not help a retry while another prompt keeps filling the same key."""
        return self._stops.get(prompt_hash, 0) >= _STOPS_BEFORE_SKIPPING_CACHE
