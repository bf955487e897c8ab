"""Any connector that we do not know. The scheduler says which blocks it fills, and their bytes say with what."""

from typing import Any

from kvforensics.engines.common import cdiv
from kvforensics.engines.vllm.blocks import BlockTracker, GroupPool
from kvforensics.engines.vllm.kv_transfer import ConnectorRecorder, KVLoad, OpenTransfer, on_device
from kvforensics.events.model import Kind
from kvforensics.events.runs import expand
from kvforensics.probe.hooks import attach_always
from kvforensics.probe.probe import Probe

_WATCHER_ATTRIBUTE = "_kvforensics_load_errors"


class _StepErrors:
    """The blocks that one step's loads could not fill. In a `d2h_queue`, it holds back the step until that is known."""

    def __init__(self) -> None:
        self.block_ids: set[int] = set()
        self.are_known = False

    def query(self) -> bool:
        return self.are_known


class _LoadErrorWatcher:
    """vLLM asks a connector for its failed loads after sampling, and then discards what it computed from them."""

    def __init__(self, connector: Any) -> None:
        self.errors = _StepErrors()
        attach_always(connector, "get_block_ids_with_load_errors", self._note, after=True)

    @classmethod
    def of(cls, connector: Any) -> "_LoadErrorWatcher":
        """A connector outlives a recording, and is hooked only once."""
        if _WATCHER_ATTRIBUTE not in vars(connector):
            setattr(connector, _WATCHER_ATTRIBUTE, cls(connector))
        watcher: _LoadErrorWatcher = getattr(connector, _WATCHER_ATTRIBUTE)
        return watcher

    def _note(self, block_ids: set[int] | None) -> None:
        self.errors.block_ids.update(block_ids or ())
        self.errors.are_known = True

    def start_step(self) -> None:
        self.errors.are_known = True
        self.errors = _StepErrors()


class StoreRecorder(ConnectorRecorder):
    """Saves are not recorded: the checker takes any write for one."""

    def __init__(self, probe: Probe, blocks: BlockTracker, shard: str, connector: Any) -> None:
        super().__init__(probe, blocks, shard)
        self._connector = connector
        self._watcher = _LoadErrorWatcher.of(connector)
        self._loads_in_step: list[KVLoad] = []

    def before_step(self, metadata: Any) -> None:
        self._watcher.start_step()

    def _start_load(self, load: KVLoad) -> None:
        if not load.is_async:
            self._loads_in_step.append(load)
            for group_pool in self._blocks.pools.values():
                if group_pool.state_recorder:  # the pass updates a state before we could see it
                    self._unknown_blocks += load.block_ids(group_pool, 0)
            return
        for group_pool in self._blocks.pools.values():
            if block_ids := load.block_ids(group_pool, load.start):
                name = self._probe.start_load(load.request, group_pool.pool, group_pool.runs(block_ids))
                self._open_transfers.setdefault(load.request, []).append(OpenTransfer(name, group_pool, block_ids))

    def _complete(self, request: int, transfer: OpenTransfer) -> None:
        self._record(self._async_loads[request], transfer.target, transfer.name)
        self._probe.release_receive_slots(transfer.target.pool, transfer.runs)
        self._blocks.mark_overwritten(transfer.target, transfer.block_ids)

    def record_loads(self, metadata: Any) -> None:
        loads = self._loads_in_step
        if not loads:
            return
        self._loads_in_step = []
        errors = self._watcher.errors
        queue = self._probe.source.d2h_queue
        queue.enqueue(errors, lambda: None)
        for load in loads:
            for group_pool in self._blocks.pools.values():
                if not group_pool.state_recorder:
                    self._record(load, group_pool)
        queue.enqueue(None, lambda: self._blocks.record(Kind.OVERLAY, 0, sorted(errors.block_ids)))

    def record_saves(self, metadata: Any) -> None:
        # On a CPU, a recheck that a held-back step starts would otherwise overtake that step's reads.
        if self._probe.source.d2h_queue.waiting:
            self._probe.source.d2h_queue.enqueue(None, lambda: None)

    def _record(self, load: KVLoad, group_pool: GroupPool, name: str | None = None) -> None:
        """A store works in chunks of its own, so it may load a part of the prefix hit again."""
        block_ids = load.block_ids(group_pool, load.start if group_pool.state_recorder else 0)
        if not block_ids:
            return
        pool = group_pool.pool
        slots = expand(group_pool.runs(block_ids))
        block_size = group_pool.group.block_size
        first = (cdiv(load.stop, block_size) - len(block_ids)) * block_size
        if group_pool.state_recorder:
            first = load.stop - 1
        elif len(slots) == len(block_ids) * block_size:  # else other ranks have some of the positions
            slots = slots[: load.stop - first]
        indices = on_device(pool, slots)
        self._probe.load(load.request, pool, indices, range(first, load.stop), name)
