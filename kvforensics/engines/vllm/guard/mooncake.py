"""Mooncake's store gets a step's KV only once that step is checked.

From 0.35.0 on, a save is a job that pins its blocks and may go with any step, so it can be held like output.
"""

import functools
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

from kvforensics.probe.guard.output_guard import Output, OutputGuard
from kvforensics.probe.guard.requests import GuardedRequest


class HeldSaves:
    """The engine keeps stepping while a job has pinned blocks."""

    def __init__(self, connector_scheduler: Any, requests: dict[str, Any]) -> None:
        """`requests` is the scheduler's."""
        self._pinned_saves = connector_scheduler._pinned_saves
        self._block_pool = connector_scheduler._gpu_block_pool
        self._requests = requests
        self._metadata: Any = None  # of the step that is being scheduled
        self._released: deque[tuple[Any, bool]] = deque()  # jobs, and whether their request was stopped
        self._late_jobs: dict[str, list[int]] = {}  # by request id: those that the workers got after it had finished

    def build_connector_meta(self, original: Callable[[Any], Any], scheduler_output: Any, /) -> Any:
        self._metadata = original(scheduler_output)
        return self._metadata

    def after_schedule(self, guard: OutputGuard, fence: int, requests: Mapping[str, GuardedRequest]) -> None:
        metadata = self._metadata
        jobs = metadata.requests
        metadata.requests = []
        for job in jobs:
            if job.store_job_id in self._pinned_saves and (request := requests.get(job.req_id)):
                guard.hold(Output(fence, [request], [0], (), functools.partial(_release, self._released, job)))
            else:
                metadata.requests.append(job)
        while self._released:
            job, is_stopped = self._released.popleft()
            if is_stopped:
                block_ids, _ = self._pinned_saves.pop(job.store_job_id)
                self._block_pool.free_blocks([self._block_pool.blocks[block_id] for block_id in reversed(block_ids)])
                continue
            metadata.requests.append(job)
            if job.req_id not in self._requests or self._requests[job.req_id].is_finished():
                self._late_jobs.setdefault(job.req_id, []).append(job.store_job_id)
        self._forget_late_jobs(metadata)

    def _forget_late_jobs(self, metadata: Any) -> None:
        """A worker drops its record of a request's saves only when it hears of its end or its preemption."""
        done = {name for name, job_ids in self._late_jobs.items() if self._pinned_saves.keys().isdisjoint(job_ids)}
        if done:
            metadata.preempted_req_ids = metadata.preempted_req_ids | done
            self._late_jobs = {name: job_ids for name, job_ids in self._late_jobs.items() if name not in done}


def _release(released: deque[tuple[Any, bool]], job: Any, stopped: Collection[GuardedRequest]) -> None:
    released.append((job, bool(stopped)))
