"""Finds new blocks at the ends of the scheduler's block tables, which is far cheaper than a hook on each allocation."""

import operator
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any


def only_appends(managers: Sequence[Any]) -> bool:
    """Whether there is one cache group, whose tables grow only at their ends and are freed only whole."""
    return [type(manager).__name__ for manager in managers] == ["FullAttentionManager"]


class TableGrowth:
    def __init__(self, manager: Any) -> None:
        tables: dict[str, list[Any]] = manager.req_to_blocks
        self._tables = tables
        self._free_queue = manager.block_pool.free_block_queue
        self._num_free: int | None = None  # at the last `take`, unless `search_next_time` was called since
        self._lengths = {request_id: len(table) for request_id, table in tables.items()}  # as far as they are known

    def note_prefix_hit(self, request_id: str, num_blocks: int) -> None:
        """The request's table has just been started with cached blocks, which are not new."""
        self._lengths[request_id] = num_blocks

    def note_release(self, request_id: str) -> None:
        if request_id not in self._tables:
            self._lengths.pop(request_id, None)

    def search_next_time(self) -> None:
        """Call when blocks are freed or requests are admitted, so that neither can hide the other in the free count."""
        self._num_free = None

    def recount(self) -> None:
        """Call if no table has grown since the last `take`. It saves a search for each request that ends."""
        self._num_free = self._free_queue.num_free_blocks

    def take(self, likely: Iterable[str] = ()) -> dict[str, list[Any]]:
        """The blocks that each table has gained since the last call.

        `likely` only saves time: the other tables are searched unless these requests explain all that left the pool.
        """
        gained = self._take_from(likely)
        num_free_before = self._num_free
        self._num_free = self._free_queue.num_free_blocks
        if num_free_before == self._num_free + sum(map(len, gained.values())):
            return gained
        tables = self._tables
        lengths = self._lengths
        differs = map(operator.ne, map(len, tables.values()), map(lengths.get, tables))
        gained |= self._take_from(compress(tables, differs))
        if len(lengths) > len(tables):
            for request_id in lengths.keys() - tables.keys():
                del lengths[request_id]
        return gained

    def _take_from(self, request_ids: Iterable[str]) -> dict[str, list[Any]]:
        gained = {}
        for request_id in request_ids:
            if (table := self._tables.get(request_id)) is not None:
                if blocks := table[self._lengths.get(request_id, 0) :]:
                    gained[request_id] = blocks
                self._lengths[request_id] = len(table)
        return gained
