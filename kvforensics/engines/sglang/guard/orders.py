"""Orders travel with SGLang's own broadcast of requests, so each rank carries them out at the same turn of its loop."""

import re
from dataclasses import dataclass
from typing import Any

from sglang.srt.managers.io_struct import AbortReq

from kvforensics.events.guard import Eviction

_RANK_IN_POOL_NAME = re.compile(r"(dp|pp|cp|tp)\d+")
_NO_REQUEST = "\0kvforensics: no request's id starts with this"


@dataclass(frozen=True)
class Orders:
    """In the list of received requests. No client can send one."""

    orders: list[Any]
    cache_key: str  # a secret, for the `extra_key` of requests that must miss the prefix cache


@dataclass(frozen=True)
class AbortOrder:
    rid: str
    position: int | None  # from where its KV cannot be trusted


@dataclass(frozen=True)
class FenceOrder:
    """Output waits for the next fence, and no step may come to record it."""


def pool_part(eviction: Eviction) -> str:
    """Which of a rank's pools it is for: "" for full attention's, or such as "window", "state", "media" or "host"."""
    return "-".join(word for word in eviction.pool_name.split("-")[1:] if not _RANK_IN_POOL_NAME.fullmatch(word))


class _AbortedId(str):
    def startswith(self, prefix: Any, *bounds: Any) -> bool:
        return prefix == _NO_REQUEST or super().startswith(prefix, *bounds)


def abort_exactly(scheduler: Any, req: Any) -> None:
    """SGLang aborts each request whose id starts with the given one, so "a-1" would take "a-10" with it."""
    req.skip_radix_cache_insert = True
    rid = req.rid
    req.rid = _AbortedId(rid)
    try:
        scheduler.abort_request(AbortReq(rid=_NO_REQUEST))
    finally:
        req.rid = rid
