"""What the recorders of all KV connectors share."""

from typing import Any, NamedTuple

import torch

from kvforensics.engines.common import cdiv
from kvforensics.engines.vllm.blocks import BlockTracker, GroupPool
from kvforensics.events.model import Kind
from kvforensics.events.runs import Array
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device.buffers import upload
from kvforensics.probe.probe import Probe


class KVLoad(NamedTuple):
    """The scheduler expects a connector to fill a request's positions `start` to `stop`."""

    request: int
    start: int
    stop: int
    block_tables: list[list[int]]  # by group
    remote_id: str
    is_async: bool  # the request does not run until the connector says that it is done
    connector: int = 0  # which of a MultiConnector's loads it

    def block_ids(self, group_pool: GroupPool, start: int) -> list[int]:
        """Without null blocks: those that a window has passed, and all of a Mamba group's but the last."""
        group = group_pool.group
        table = self.block_tables[group.id]
        return [block for block in table[start // group.block_size : cdiv(self.stop, group.block_size)] if block]


class OpenTransfer(NamedTuple):
    name: str
    target: GroupPool
    block_ids: list[int]

    @property
    def runs(self) -> Array:
        return self.target.runs(self.block_ids)


def on_device(pool: KVPool, slots: Array) -> torch.Tensor:
    return torch.from_numpy(slots) if pool.kv is None else upload(slots, pool.kv.device)


def num_kv_heads(model_config: Any) -> int:
    """Over all ranks. Latents count as one head."""
    return 1 if model_config.use_mla else int(model_config.get_total_num_kv_heads())


class ConnectorRecorder:
    """By itself, it knows nothing of what is loaded: all of a loading request's blocks become unknown."""

    def __init__(self, probe: Probe, blocks: BlockTracker, shard: str) -> None:
        self._probe = probe
        self._blocks = blocks
        self._shard = shard
        self._open_transfers: dict[int, list[OpenTransfer]] = {}  # by request
        self._async_loads: dict[int, KVLoad] = {}  # by request
        self._unknown_blocks: list[int] = []

    def before_step(self, metadata: Any) -> None:
        """Called before the step's journal entries are recorded."""

    def record_loads(self, metadata: Any) -> None:
        """Called once the forward pass is enqueued, before its writes and reads are recorded."""

    def record_saves(self, metadata: Any) -> None:
        """Called after the pass's writes and reads are recorded."""

    def offer(self, request: int, remote_id: str, block_tables: list[list[int]], num_tokens: int) -> None:
        """A finished request keeps these blocks for another instance to fetch."""

    def expect_load(self, load: KVLoad) -> None:
        if load.is_async:
            self._async_loads[load.request] = load
        self._start_load(load)

    def _start_load(self, load: KVLoad) -> None:
        for group_pool in self._blocks.pools.values():
            self._unknown_blocks += load.block_ids(group_pool, 0)

    def record_unknown_loads(self) -> None:
        """Call after the pass, as the worker may have zeroed those blocks or copied into them before the load."""
        self._blocks.record(Kind.OVERLAY, 0, self._unknown_blocks)
        self._unknown_blocks = []

    def finish_load(self, request: int, succeeded: bool) -> None:
        for transfer in self._open_transfers.pop(request, ()):
            if succeeded:
                self._complete(request, transfer)
            else:
                self._abandon(transfer)
                self._blocks.record(Kind.OVERLAY, 0, transfer.block_ids)
        self._async_loads.pop(request, None)

    def cancel_load(self, request: int) -> None:
        """The request has freed blocks. If a load still writes to them, their fingerprints will show it."""
        self._async_loads.pop(request, None)
        for transfer in self._open_transfers.pop(request, ()):
            self._abandon(transfer)

    def _open(self, request: int, transfer: OpenTransfer) -> None:
        self._open_transfers.setdefault(request, []).append(transfer)
        self._probe.reserve_receive_slots(request, transfer.name, transfer.target.pool, transfer.runs)

    def _complete(self, request: int, transfer: OpenTransfer) -> None:
        self._probe.complete_transfer(transfer.name, transfer.target.pool, transfer.runs)

    def _abandon(self, transfer: OpenTransfer) -> None:
        self._probe.abandon_transfer(transfer.name)
        self._probe.release_receive_slots(transfer.target.pool, transfer.runs)
