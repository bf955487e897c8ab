"""What is the same on all parallel ranks of a server. They run the same requests, each on its own share of a pool."""

from collections import Counter
from typing import NamedTuple

from kvforensics.check.results import CheckResults


class RankKey(NamedTuple):
    """A client may use an id again, so the nth key on one rank matches only the nth on another."""

    server: str
    pool_index: int  # 0 for no pool
    request_ids: tuple[str | None, ...]


def pool_indexes(results: CheckResults) -> dict[int, int]:
    """For each pool, which of its process's pools it is, from 1. All ranks declare theirs in one order."""
    declared: Counter[int] = Counter()
    indexes = {}
    for number, pool in results.pools.items():
        declared[pool.source] += 1
        indexes[number] = declared[pool.source]
    return indexes


def rank_key(results: CheckResults, source: int, pool: int, *requests: int) -> RankKey | None:
    """The key of these requests in this pool; either may be 0. None if the source is not a rank of a server."""
    server = results.sources.get(source, {}).get("server")
    if server is None:
        return None
    pool_index = pool_indexes(results)[pool] if pool else 0
    request_ids = tuple(results.requests[request].info.get("name") if request else None for request in requests)
    return RankKey(server, pool_index, request_ids)
