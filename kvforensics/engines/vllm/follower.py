"""Starts and stops a worker's session. A worker is recorded while it gets a journal and a collector listens."""

from collections.abc import Callable
from typing import Any

from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group

from kvforensics.engines.vllm.journal import JOURNAL_ATTRIBUTE, JournalEntry
from kvforensics.engines.vllm.runners import RunnerView
from kvforensics.engines.vllm.session import WorkerSession
from kvforensics.events.gap_reasons import GapReason
from kvforensics.probe.ranks import Rank
from kvforensics.probe.transport.client import CollectorClient, report_unrecorded
from kvforensics.probe.transport.source import EventSource

_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
_UNRECORDED = GapReason.WORKER_UNRECORDED.message()


class JournalFollower:
    """Recording starts with the scheduler's first step. Earlier ones are the worker's own warm-up."""

    def __init__(
        self, runner: RunnerView, info: dict[str, Any], route_hooks: Callable[[WorkerSession | None], None]
    ) -> None:
        self._runner = runner
        self._info = info
        self._route_hooks = route_hooks
        self._client = CollectorClient(info, self._start_session, self._end_session)
        self._session: WorkerSession | None = None
        self._server_id = ""
        self._num_steps = 0
        # A collector on another host than the scheduler's may restart while the journal goes on.
        self._live_requests: dict[int, JournalEntry] = {}  # their "arrive" entries
        self._closed = False

    def _rank(self) -> Rank:
        parallel = self._runner.config.parallel_config
        is_replica = parallel.data_parallel_size > 1 or parallel.data_parallel_index
        replica = parallel.data_parallel_index if is_replica else None
        role = _ROLES.get(getattr(self._runner.config.kv_transfer_config, "kv_role", ""), "kv")
        tp = get_tp_group()
        pp = get_pp_group()
        pcp = get_pcp_group()  # its ranks each have a copy of the same heads, and are numbered on
        rank = pcp.rank_in_group * tp.world_size + tp.rank_in_group
        ranks = pcp.world_size * tp.world_size
        return Rank(role, self._server_id, replica, rank, ranks, pp.rank_in_group, pp.world_size)

    def _start_session(self, source: EventSource) -> None:
        self._session = WorkerSession(source, self._runner, self._rank(), self.require_journal, self.close)
        self._session.replay(
            [(*entry, labels | {"after_gap": True}) for *entry, labels in self._live_requests.values()]
        )
        self._route_hooks(self._session)

    def _end_session(self) -> None:
        """Drops our views of the KV cache."""
        if self._session:
            self._session.drainer.stop()
        self._session = None
        self._route_hooks(None)

    def close(self) -> None:
        self._closed = True
        self._client.close()

    def require_journal(self, scheduler_output: Any) -> None:
        if not hasattr(scheduler_output, JOURNAL_ATTRIBUTE) and not self._closed:
            report_unrecorded("vllm", GapReason.SCHEDULER_UNRECORDED.message())
            self.close()

    def before_step(self, scheduler_output: Any) -> None:
        """Runs before the session's own hooks on `execute_model`."""
        if not hasattr(scheduler_output, JOURNAL_ATTRIBUTE) or self._closed:
            return
        self._num_steps += 1
        entries = getattr(scheduler_output, JOURNAL_ATTRIBUTE)
        if entries is None:
            self._client.disconnect(_UNRECORDED)
            self._client.served = True
        else:
            self._follow(entries)
        if self._session:
            self._session.probe.engine_step = self._num_steps

    def deliver(self, entries: list[JournalEntry]) -> None:
        """Called between steps, by a scheduler in this process."""
        if not self._closed:
            self._follow(entries)
        if session := self._session:
            session.drainer.stop()
            session.replay(entries)
            session.flush()

    def _follow(self, entries: list[JournalEntry]) -> None:
        if self._session:
            self._session.drainer.stop()
        is_new_journal = bool(entries) and entries[0][0] == "start"
        if is_new_journal:
            self._client.disconnect(_UNRECORDED)
            self._server_id = entries[0][1]  # only the scheduler knows which ranks belong together
            self._live_requests = {}
            self._client.info = self._info | self._rank().info()
        self._client.poll(at_once=is_new_journal)
        for entry in entries:
            if entry[0] == "arrive":
                self._live_requests[entry[1]] = entry
                self._client.served = True
            elif entry[0] == "end":
                self._live_requests.pop(entry[1], None)
