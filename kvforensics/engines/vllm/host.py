"""Connectors that keep KV in host memory. Its bytes are not looked at: a wrong one shows when it is loaded back."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from kvforensics.engines.vllm.blocks import Blocks, Watched
from kvforensics.engines.vllm.transfers import Connector, Load, Opening
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe

Pairs = Iterable[tuple[int, int]]  # a device's block, and the host's


class HostTier(Connector):
    def __init__(self, probe: Probe, blocks: Blocks, share: str, host_blocks: int) -> None:
        super().__init__(probe, blocks, share)
        self._hosts: dict[int, KVPool] = {}
        for number, watched in blocks.watched.items():
            pool, slots = watched.pool, host_blocks * len(watched.pages([0])) * watched.pool.page
            host = KVPool(f"{pool.name}-host", slots, pool.page, pool.page, recurrent=pool.recurrent)
            self._hosts[number] = probe.add_pool(host)
        self._transfers = itertools.count(1)

    def load(self, load: Load) -> None:
        """The connector's own metadata says what it loads."""

    def _grouped(self, pairs: Pairs) -> Iterator[tuple[Watched, int, list[int], list[int]]]:
        """Stretches with one group and one holder."""
        for (candidates, holder), its in itertools.groupby(
            pairs, lambda pair: (self.blocks.candidates(pair[0]), self.blocks.holders[pair[0]])
        ):
            blocks, host_blocks = zip(*its, strict=True)
            for watched in candidates:
                yield watched, holder, list(blocks), list(host_blocks)

    def save(self, pairs: Pairs) -> None:
        for watched, _, blocks, host_blocks in self._grouped(pairs):
            self.probe.copy(
                0, watched.pool, watched.pages(blocks), self._hosts[watched.group.number], watched.pages(host_blocks)
            )

    def fetch(self, pairs: Pairs, **info: Any) -> None:
        """Recorded as it begins. The slots are not looked at until it is done."""
        for watched, request, blocks, host_blocks in self._grouped(pairs):
            opening, host = Opening(f"host {next(self._transfers)}", watched, blocks), self._hosts[watched.group.number]
            self.open(request, opening)
            self.probe.copy(request, host, watched.pages(host_blocks), watched.pool, watched.pages(blocks), **info)
            self.blocks.filled(watched, blocks)
            if request not in self.awaited:  # it landed within the pass, which may have written there since
                self.probe.complete(opening.transfer, watched.pool, self.opened.pop(request)[0].runs, look=False)


class SimpleOffloading(HostTier):
    def after_loads(self, metadata: Any) -> None:
        self.fetch(zip(metadata.load_gpu_blocks, metadata.load_cpu_blocks, strict=True))

    def after_saves(self, metadata: Any) -> None:
        self.save(zip(metadata.store_gpu_blocks, metadata.store_cpu_blocks, strict=True))


class Offloading(HostTier):
    """The host keeps blocks in chunks."""

    def __init__(self, probe: Probe, blocks: Blocks, share: str, spec: Any) -> None:
        self._chunk, chunks = spec.blocks_per_chunk, spec.num_chunks if hasattr(spec, "num_chunks") else spec.num_blocks
        super().__init__(probe, blocks, share, chunks * self._chunk)
        self._saves: list[Any] = []
        # Where ranks have the same KV, one saves it for all.
        shared = spec.config.parallel.world_size > 1 and (spec.replicated_layout or spec.config.canonical_layout)
        self._sharing = {"replicated": True} if shared else {}

    def _pairs(self, device: Any, host: Any) -> Iterator[tuple[int, int]]:
        blocks, chunks, done = iter(device.block_ids.tolist()), host.block_ids.tolist(), 0
        for size, first in zip(device.group_sizes, device.block_indices, strict=True):
            places = range(first % self._chunk, first % self._chunk + size)
            for place in places:
                yield next(blocks), chunks[done + place // self._chunk] * self._chunk + place % self._chunk
            done += -(-places.stop // self._chunk) if size else 0

    def before_step(self, metadata: Any) -> None:
        """A save from blocks that this step reuses is done first."""
        self._saves = []
        for number, job in metadata.store_jobs.items():
            if number in (metadata.jobs_to_flush or ()):
                self.save(self._pairs(job.src_spec, job.dst_spec))
            else:
                self._saves.append(job)

    def after_loads(self, metadata: Any) -> None:
        for job in metadata.load_jobs.values():
            self.fetch(self._pairs(job.dst_spec, job.src_spec), **self._sharing)

    def after_saves(self, metadata: Any) -> None:
        for job in self._saves:
            self.save(self._pairs(job.src_spec, job.dst_spec))
