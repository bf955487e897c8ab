"""Transfers from prefill to decode over NIXL."""

from kvforensics.engines.common import cdiv
from kvforensics.engines.vllm.blocks import GroupPool
from kvforensics.engines.vllm.kv_transfer import ConnectorRecorder, KVLoad, OpenTransfer
from kvforensics.events.runs import expand


class NixlRecorder(ConnectorRecorder):
    """A decode instance pulls the blocks that it lacks. Mamba state is not followed."""

    def offer(self, request: int, remote_id: str, block_tables: list[list[int]], num_tokens: int) -> None:
        for group_id, group_pool in self._blocks.pools.items():
            if group_pool.state_recorder:
                continue
            if block_ids := [block for block in block_tables[group_id] if block]:
                name = self._transfer_name(remote_id.encode(errors="replace"), group_pool)
                position = _first_position(group_pool, block_ids, num_tokens)
                self._probe.send(request, name, group_pool.pool, group_pool.runs(block_ids), position=position)

    def _start_load(self, load: KVLoad) -> None:
        for group_pool in self._blocks.pools.values():
            block_ids = load.block_ids(group_pool, load.start)
            if group_pool.state_recorder or not load.is_async:
                self._unknown_blocks += block_ids
            elif block_ids:
                name = self._transfer_name(load.remote_id.encode(errors="replace"), group_pool)
                self._open(load.request, OpenTransfer(name, group_pool, block_ids))

    def _complete(self, request: int, transfer: OpenTransfer) -> None:
        stop = self._async_loads[request].stop
        first = _first_position(transfer.target, transfer.block_ids, stop)
        self._receive(request, transfer, expand(transfer.runs), range(first, stop), position=first)


def _first_position(group_pool: GroupPool, last_blocks: list[int], num_tokens: int) -> int:
    block_size = group_pool.group.block_size
    return (cdiv(num_tokens, block_size) - len(last_blocks)) * block_size
