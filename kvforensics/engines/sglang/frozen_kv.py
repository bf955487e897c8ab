"""FROZEN_KV_MTP: a draft model, such as Gemma 4's assistant, that has no cache and attends to the target's.

It runs just before the verify step, and reads the same requests' committed positions through tables of its own.
Those are checked as further copies of that step's tables.
"""

from typing import Any

from kvforensics.engines.sglang import backends
from kvforensics.engines.sglang.backends import BackendMetadata, KernelTables, UnreadableTable
from kvforensics.events.gap_reasons import GapReason


class AssistantTables:
    def __init__(self, draft_worker: Any) -> None:
        self.runner = draft_worker.draft_model_runner
        self._worker = draft_worker
        self._metadata: BackendMetadata | None = None  # of the drafts that are about to be verified

    def note_forward(self, forward_batch: Any) -> None:
        self._metadata = BackendMetadata(self._worker.draft_attn_backend, forward_batch.forward_mode)

    def note_replay(self, graph_runner: Any) -> None:
        self._metadata = backends.captured_metadata(graph_runner)

    def add_to(self, target: KernelTables) -> KernelTables:
        """The verify step's tables, and the assistant's."""
        metadata = self._metadata
        self._metadata = None
        if self._worker.topk > 1:  # it has a row for each branch
            raise UnreadableTable(GapReason.BACKEND_TABLE_UNREAD.message(backend="FROZEN_KV_MTP with a tree of drafts"))
        if metadata is None:
            raise UnreadableTable(GapReason.DECODE_GRAPH_UNREAD.message())
        own = metadata.tables()
        swa = None if target.swa is None or own.swa is None else [*own.swa, *target.swa]
        # The target's come last, so that where both are wrong, the finding names what reached the output.
        return target._replace(full=[*own.full, *target.full], swa=swa)


def assistant_tables(scheduler: Any) -> AssistantTables | None:
    if type(scheduler.draft_worker).__name__ != "FrozenKVMTPWorkerV2":
        return None
    return AssistantTables(scheduler.draft_worker.draft_worker)
