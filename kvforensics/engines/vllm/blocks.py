"""From blocks to pools. All groups draw on one set of blocks, and lay their own layers over the same memory."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from kvforensics.engines.vllm import layout
from kvforensics.engines.vllm.runners import Runner
from kvforensics.events.model import Kind
from kvforensics.events.runs import Array
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank
from kvforensics.probe.step.recurrent_state import RecurrentStateRecorder

_UNUSED, _UNKNOWN = -1, -2  # the latter: it may have been allocated before this session began


class Watched(NamedTuple):
    group: layout.Group
    pool: KVPool
    recurrence: RecurrentStateRecorder | None

    def pages(self, blocks: Iterable[int]) -> list[int]:
        split = 1 if self.recurrence else self.group.block // self.pool.page
        return [block * split + part for block in blocks for part in range(split)]

    def runs(self, blocks: Iterable[int]) -> Array:
        return self.pool.page_runs(self.pages(blocks))


class Blocks:
    def __init__(self, probe: Probe, runner: Runner, rank: Rank) -> None:
        self._probe, count, groups = probe, runner.engine.kv_cache_config.num_blocks, layout.groups(runner.engine)
        context_length = runner.config.model_config.max_model_len
        self.watched: dict[int, Watched] = {}  # by the group's number
        gaps: set[str] = set()
        for group, part in zip(groups, layout.names(groups), strict=True):
            pool, its_gaps = layout.pool(rank.pool_name(part), group, count, runner.page(group), context_length)
            probe.add_pool(pool)
            gaps.update(its_gaps)
            recurrence = probe.recurrence(pool, holds_checkpoints=True) if group.kind == layout.STATE else None
            self.watched[group.number] = Watched(group, pool, recurrence)
        for gap in sorted(gaps):
            probe.gap(gap)
        only = len(runner.engine.kv_cache_config.kv_cache_groups) == 1
        self._groups = [(0 if only else _UNKNOWN) if probe.source.warm else _UNUSED] * count
        self.holders = [0] * count  # whom each was last allocated to
        self._forks: dict[tuple[int, int], int] = {}

    def of(self, block: int) -> Watched | None:
        return self.watched.get(self._groups[block])

    def candidates(self, block: int) -> list[Watched]:
        """The pools whose KV it may hold."""
        return [watched for group, watched in self.watched.items() if self._groups[block] in (group, _UNKNOWN)]

    def _split(self, blocks: list[int]) -> Iterator[tuple[Watched, list[int]]]:
        for group, watched in self.watched.items():
            if its := [block for block in blocks if self._groups[block] in (group, _UNKNOWN)]:
                yield watched, its

    def on(self, kind: Kind, request: int, blocks: list[int]) -> None:
        for watched, its in self._split(blocks):
            self._probe.record_pages(kind, watched.pool, request, watched.pages(its))
            if watched.recurrence and kind == Kind.OVERLAY:
                self.filled(watched, its)

    def filled(self, watched: Watched, blocks: list[int]) -> None:
        """By something other than a step."""
        if recurrence := watched.recurrence:
            self._probe.source.d2h_queue.submit((), lambda: recurrence.filled(np.array(blocks)))

    def allocate(self, request: int, group: int, blocks: list[int]) -> None:
        if unknown := [block for block in blocks if self._groups[block] == _UNKNOWN]:
            self.on(Kind.OVERLAY, 0, unknown)
        moved = [block for block in blocks if self._groups[block] not in (group, _UNUSED, _UNKNOWN)]
        unwatched = [block for block in moved if not self.of(block)]
        if watched := self.watched.get(group):
            for former, its in self._split(moved):
                self._probe.hand_over(former.pool, former.pages(its), watched.pool, watched.pages(its))
                self.filled(watched, its)
        else:
            self.on(Kind.OVERLAY, 0, moved)
        for block in blocks:
            self._groups[block], self.holders[block] = group, request
        self.on(Kind.OVERLAY, 0, unwatched)
        if group != _UNKNOWN:
            self.on(Kind.ALLOC, request, blocks)

    def grow(self, requests: list[int], blocks: list[int]) -> None:
        """One block for each request, where there is only one group."""
        watched = self.watched.get(0)
        if watched is None or watched.recurrence or watched.group.block != watched.pool.page:
            for request, block in zip(requests, blocks, strict=True):
                self.allocate(request, 0, [block])
            return
        for request, block in zip(requests, blocks, strict=True):
            self._groups[block], self.holders[block] = 0, request
        self._probe.grow(watched.pool, np.array(requests), np.array(blocks))

    def fork(self, request: int, shared: int, own: int) -> None:
        """A hit ended within a block. The request holds that one until the worker has copied it."""
        self._forks[shared, own] = request

    def copy(self, origin: int, block: int) -> None:
        request = self._forks.pop((origin, block), 0)
        if not request:
            self.allocate(0, self._groups[origin], [block])
        if watched := self.of(block if self._groups[origin] == _UNKNOWN else origin):
            self._probe.copy(request, watched.pool, watched.pages([origin]), watched.pool, watched.pages([block]))
            self.filled(watched, [block])
        if request:
            self.on(Kind.RELEASE, request, [origin])

    def drop_forks(self) -> None:
        """Of requests whose copy was called off."""
        for (origin, _), request in self._forks.items():
            self.on(Kind.RELEASE, request, [origin])
        self._forks.clear()
