"""Connectors that offload KV to CPU memory."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from kvforensics.engines.common import cdiv, host_pool
from kvforensics.engines.vllm.blocks import BlockTracker, GroupPool
from kvforensics.engines.vllm.kv_transfer import ConnectorRecorder, KVLoad, OpenTransfer
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.probe import Probe

BlockPairs = Iterable[tuple[int, int]]  # a GPU block and its CPU block


class _CPUCacheRecorder(ConnectorRecorder):
    def __init__(self, probe: Probe, blocks: BlockTracker, shard: str, num_cpu_blocks: int) -> None:
        super().__init__(probe, blocks, shard)
        self._cpu_pools: dict[int, KVPool] = {}  # by group id
        for group_id, gpu in blocks.pools.items():
            slots_per_block = len(gpu.pages([0])) * gpu.pool.page
            self._cpu_pools[group_id] = probe.add_pool(host_pool(gpu.pool, num_cpu_blocks * slots_per_block))
        self._transfer_ids = itertools.count(1)

    def _start_load(self, load: KVLoad) -> None:
        """The connector's own metadata says what it loads."""

    def _by_pool_and_owner(self, pairs: BlockPairs) -> Iterator[tuple[GroupPool, int, list[int], list[int]]]:
        def pools_and_owner(pair: tuple[int, int]) -> tuple[list[GroupPool], int]:
            return self._blocks.possible_pools(pair[0]), self._blocks.owners[pair[0]]

        for (pools, owner), consecutive in itertools.groupby(pairs, pools_and_owner):
            gpu_blocks, cpu_blocks = zip(*consecutive, strict=True)
            for gpu in pools:
                yield gpu, owner, list(gpu_blocks), list(cpu_blocks)

    def _record_store(self, pairs: BlockPairs) -> None:
        for gpu, _, gpu_blocks, cpu_blocks in self._by_pool_and_owner(pairs):
            cpu_pool = self._cpu_pools[gpu.group.id]
            self._probe.copy_pages(0, gpu.pool, gpu.pages(gpu_blocks), cpu_pool, gpu.pages(cpu_blocks))

    def _record_load(self, pairs: BlockPairs, **info: Any) -> None:
        """The copy is recorded as it begins. The slots are not fingerprinted until it is done."""
        for gpu, request, gpu_blocks, cpu_blocks in self._by_pool_and_owner(pairs):
            transfer = OpenTransfer(f"host {next(self._transfer_ids)}", gpu, gpu_blocks)
            cpu_pool = self._cpu_pools[gpu.group.id]
            self._open(request, transfer)
            self._probe.copy_pages(request, cpu_pool, gpu.pages(cpu_blocks), gpu.pool, gpu.pages(gpu_blocks), **info)
            self._blocks.mark_overwritten(gpu, gpu_blocks)
            if request not in self._async_loads:  # it finished within the pass, which may have written there since
                runs = self._open_transfers.pop(request)[0].runs
                self._probe.complete_transfer(transfer.name, gpu.pool, runs, fingerprint=False)


class SimpleCPUOffloadRecorder(_CPUCacheRecorder):
    def record_loads(self, metadata: Any) -> None:
        self._record_load(zip(metadata.load_gpu_blocks, metadata.load_cpu_blocks, strict=True))

    def record_saves(self, metadata: Any) -> None:
        self._record_store(zip(metadata.store_gpu_blocks, metadata.store_cpu_blocks, strict=True))


class OffloadingRecorder(_CPUCacheRecorder):
    """`OffloadingConnector`, whose CPU side keeps several blocks in one chunk."""

    def __init__(self, probe: Probe, blocks: BlockTracker, shard: str, spec: Any) -> None:
        self._blocks_per_chunk = spec.blocks_per_chunk
        num_chunks = spec.num_chunks if hasattr(spec, "num_chunks") else spec.num_blocks
        super().__init__(probe, blocks, shard, num_chunks * self._blocks_per_chunk)
        self._store_jobs: list[Any] = []
        # Where ranks have the same KV, one stores it for all.
        replicated = spec.config.parallel.world_size > 1 and (spec.replicated_layout or spec.config.canonical_layout)
        self._load_info = {"replicated": True} if replicated else {}

    def _block_pairs(self, gpu_spec: Any, cpu_spec: Any) -> Iterator[tuple[int, int]]:
        per_chunk = self._blocks_per_chunk
        gpu_blocks = iter(gpu_spec.block_ids.tolist())
        chunks = cpu_spec.block_ids.tolist()
        first_chunk = 0  # of the current group
        for group_size, block_index in zip(gpu_spec.group_sizes, gpu_spec.block_indices, strict=True):
            offsets = range(block_index % per_chunk, block_index % per_chunk + group_size)
            for offset in offsets:
                yield next(gpu_blocks), chunks[first_chunk + offset // per_chunk] * per_chunk + offset % per_chunk
            if group_size:
                first_chunk += cdiv(offsets.stop, per_chunk)

    def before_step(self, metadata: Any) -> None:
        """A store from blocks that this step reuses is flushed first."""
        self._store_jobs = []
        for job_id, job in metadata.store_jobs.items():
            if job_id in (metadata.jobs_to_flush or ()):
                self._record_store(self._block_pairs(job.src_spec, job.dst_spec))
            else:
                self._store_jobs.append(job)

    def record_loads(self, metadata: Any) -> None:
        for job in metadata.load_jobs.values():
            self._record_load(self._block_pairs(job.dst_spec, job.src_spec), **self._load_info)

    def record_saves(self, metadata: Any) -> None:
        for job in self._store_jobs:
            self._record_store(self._block_pairs(job.src_spec, job.dst_spec))
