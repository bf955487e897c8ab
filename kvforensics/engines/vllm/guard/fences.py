"""The fences of a step, which travel to every worker on the SchedulerOutput.

A step has two. The first follows the journal's entries, so that a finished request's last output waits for the
fingerprints of its release and not for another forward pass. The second follows the pass.
"""

from typing import Any

from kvforensics.probe.guard.fences import FenceRecorder
from kvforensics.probe.transport.source import EventSource

# The guard's id, the step's second fence, and whether output waits for its first. No type of ours, as in the journal.
FENCE_ATTRIBUTE = "_kvforensics_fence"
FENCES_PER_STEP = 2


class WorkerFences:
    def __init__(self, source: EventSource, scheduler_output: Any) -> None:
        """`scheduler_output` is the first of this recording."""
        guard_id, fence, _ = getattr(scheduler_output, FENCE_ATTRIBUTE)
        self._recorder = FenceRecorder(source, guard_id)
        if fence > FENCES_PER_STEP:
            self._recorder.record(fence - FENCES_PER_STEP)

    def after_journal(self, scheduler_output: Any) -> None:
        _, fence, is_awaited = getattr(scheduler_output, FENCE_ATTRIBUTE)
        if is_awaited:
            self._recorder.record(fence - 1)

    def after_pass(self, scheduler_output: Any) -> None:
        _, fence, _ = getattr(scheduler_output, FENCE_ATTRIBUTE)
        self._recorder.record(fence)
