"""How each store that the guard knows describes its saves, in the scheduler."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from vllm.v1.outputs import KVConnectorOutput

from kvforensics.engines.common import wrap
from kvforensics.engines.vllm.guard.saves import HeldSaves, Save
from kvforensics.engines.vllm.held_stores import Store

_save_numbers = itertools.count()


def _save_id(request_id: str) -> str:
    """LMCache keeps its state by request id, and a save may run beside another, or after its request has ended."""
    return f"{request_id}-save-{next(_save_numbers)}"


def _blocks_of_slots(connector: Any, slot_mapping: Any) -> list[int]:
    block_size = connector._vllm_config.cache_config.block_size
    block_ids: list[int] = (slot_mapping[::block_size] // block_size).tolist()
    return block_ids


class _ExampleSaves(HeldSaves):
    """It saves a new request's prompt, and does not name the request."""

    def _take(self, metadata: Any, scheduler_output: Any) -> Iterator[Save]:
        entries = [entry for entry in metadata.requests if entry.is_store]
        metadata.requests = [entry for entry in metadata.requests if not entry.is_store]
        for entry in entries:
            block_ids = _blocks_of_slots(self._connector, entry.slot_mapping)
            # It also saves slots that only a later chunk of the prompt fills. With no owner, that save is dropped.
            owners = [
                new.req_id
                for new in scheduler_output.scheduled_new_reqs
                if new.block_ids[0][: len(block_ids)] == block_ids
                and new.num_computed_tokens + scheduler_output.num_scheduled_tokens[new.req_id]
                >= len(entry.slot_mapping)
            ]
            yield Save(entry, owners, block_ids)


class _LMCacheSaves(HeldSaves):
    """An entry is a load and a save in one. It stays in its step, in which the workers act as a `kv_consumer`."""

    def _take(self, metadata: Any, scheduler_output: Any) -> Iterator[Save]:
        role = self._connector._lmcache_engine.kv_role
        for entry in metadata.requests if role != "kv_consumer" else ():
            spec = entry.save_spec
            if role == "kv_producer" or (spec and spec.can_save and spec.skip_leading_tokens < len(entry.token_ids)):
                held = dataclasses.replace(
                    entry, req_id=_save_id(entry.req_id), load_spec=None, save_spec=copy.copy(spec)
                )
                yield Save(held, [entry.req_id], _blocks_of_slots(self._connector, entry.slot_mapping))


class _LMCacheServerSaves(HeldSaves):
    """The server copies in its own time. The workers report each save's end as if it were a finished request's."""

    def __init__(self, connector: Any, scheduler: Any) -> None:
        super().__init__(connector, scheduler)
        self._running: dict[str, Save] = {}
        wrap(scheduler.connector, "update_connector_output", self._update_connector_output)  # a MultiConnector's too

    def _take(self, metadata: Any, scheduler_output: Any) -> Iterator[Save]:
        entries = [entry for entry in metadata.requests if entry.direction == "STORE"]
        metadata.requests = [entry for entry in metadata.requests if entry.direction != "STORE"]
        for entry in entries:
            held = dataclasses.replace(entry, request_id=_save_id(entry.request_id))
            yield Save(held, [entry.request_id], dict.fromkeys(entry.op.flat_block_ids))

    def _start(self, saves: list[Save]) -> Any:
        self._running |= {save.entry.request_id: save for save in saves}
        return self._metadata_for(saves)

    def _has_pending_push_work(self, original: Callable[[], bool], /) -> bool:
        return bool(self._running) or super()._has_pending_push_work(original)

    def _update_connector_output(self, original: Callable[[Any], None], output: Any, /) -> None:
        if ended := self._running.keys() & (output.finished_sending or ()):
            output.finished_sending = output.finished_sending - ended
            for save_id in ended:
                self._unpin(self._running.pop(save_id))
                self._connector.scheduler_adapter.end_session(save_id)
        original(output)


class _MooncakeSaves(HeldSaves):
    """A save is a job that pins its own blocks until the workers report it."""

    def __init__(self, connector: Any, scheduler: Any) -> None:
        super().__init__(connector, scheduler)
        self._jobs = connector.connector_scheduler
        self._requests = scheduler.requests
        self._late_jobs: dict[str, list[int]] = {}  # by request id: those that the workers got after it had finished

    def _take(self, metadata: Any, scheduler_output: Any) -> list[Save]:
        pinned = self._jobs._pinned_saves
        jobs = [job for job in metadata.requests if job.store_job_id in pinned]
        metadata.requests = [job for job in metadata.requests if job.store_job_id not in pinned]
        self._forget_late_jobs(metadata)
        return [Save(job, [job.req_id]) for job in jobs]

    def _start(self, saves: list[Save]) -> Any:
        for job in (save.entry for save in saves):
            if job.req_id not in self._requests or self._requests[job.req_id].is_finished():
                self._late_jobs.setdefault(job.req_id, []).append(job.store_job_id)
        return self._metadata_for(saves, set(), set())  # no unfinished and no preempted requests

    def _drop(self, save: Save) -> None:
        save.block_ids, _ = self._jobs._pinned_saves.pop(save.entry.store_job_id, ((), 0))
        self._unpin(save)

    def _forget_late_jobs(self, metadata: Any) -> None:
        """A worker drops its record of a request's saves only when it hears of its end or its preemption."""
        pinned = self._jobs._pinned_saves.keys()
        if done := {name for name, job_ids in self._late_jobs.items() if pinned.isdisjoint(job_ids)}:
            metadata.preempted_req_ids = metadata.preempted_req_ids | done
            self._late_jobs = {name: job_ids for name, job_ids in self._late_jobs.items() if name not in done}


class _FailedKeys(set[Any]):
    """Of a job that must fail. 0.29.0 has no flag for that."""


class _OffloadingSaves(HeldSaves):
    """The copy to host memory goes ahead, so nothing is pinned.

    A chunk can be loaded or go to a further tier only once all workers have reported its job. We count as one more.
    """

    def __init__(self, connector: Any, scheduler: Any) -> None:
        super().__init__(connector, scheduler)
        jobs = connector.connector_scheduler
        if hasattr(jobs, "_job_statuses"):
            self._statuses = jobs._job_statuses
        else:  # before 0.35.0
            self._statuses = jobs._jobs
            wrap(jobs.manager, "complete_store", _complete_store)

    def _take(self, metadata: Any, scheduler_output: Any) -> Iterator[Save]:
        for job_id, job in metadata.store_jobs.items():
            self._statuses[job_id].pending_count += 1
            yield Save(job_id, [job.req_id])

    def _start(self, saves: list[Save]) -> None:
        from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata

        report = OffloadingWorkerMetadata(completed_jobs={save.entry: 1 for save in saves})
        self._connector.update_connector_output(KVConnectorOutput(kv_connector_worker_meta=report))

    def _drop(self, save: Save) -> None:
        if status := self._statuses.get(save.entry):  # else the connector's cache has been reset
            if hasattr(status, "failed"):
                status.failed = True
            else:
                status.keys = _FailedKeys(status.keys)
        self._start([save])

    def drop_held(self) -> None:
        """They pin nothing, so they can go on waiting."""


def _complete_store(original: Callable[..., None], keys: Any, context: Any, /, success: bool = True) -> None:
    original(keys, context, success and not isinstance(keys, _FailedKeys))


SAVES: dict[Store, type[HeldSaves]] = {
    Store.EXAMPLE: _ExampleSaves,
    Store.LMCACHE: _LMCacheSaves,
    Store.LMCACHE_SERVER: _LMCacheServerSaves,
    Store.MOONCAKE: _MooncakeSaves,
    Store.OFFLOADING: _OffloadingSaves,
}
