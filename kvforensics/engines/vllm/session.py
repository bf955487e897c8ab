"""One worker, watched. Each generator below runs around the engine's method of a like name."""

from typing import TYPE_CHECKING, Any

from kvforensics.engines.vllm.journal import ATTRIBUTE
from kvforensics.engines.vllm.recording import Recording
from kvforensics.engines.vllm.runners import Runner
from kvforensics.events.model import Event, Kind
from kvforensics.probe.hooks import HookGenerator
from kvforensics.probe.ranks import Rank
from kvforensics.probe.transport.source import EventSource

if TYPE_CHECKING:
    from kvforensics.engines.vllm.follower import Follower


class Session:
    def __init__(self, runner: Runner, source: EventSource, rank: Rank, follower: "Follower") -> None:
        self._runner, self.source, self._follower = runner, source, follower
        self.recording = Recording(source, runner, rank)

    def resume(self) -> Recording:
        """Every hook that touches the probe starts with this."""
        self.recording.idler.stop()
        return self.recording

    # Steps

    def execute_model_or_dummy(self, runner: Any, output: Any, hidden_states: Any, dummy: bool) -> HookGenerator:
        yield from self.dummy_run(runner) if dummy else self.execute_model(runner, output)

    def execute_model(self, runner: Any, output: Any) -> HookGenerator:
        if not hasattr(output, ATTRIBUTE):
            self._follower.expect_journal(output)
            return
        self.resume().before_step(getattr(output, ATTRIBUTE), output)
        self._runner.writes = self._runner.prepared = None
        yield
        self.resume().after_step(output)  # the older runner may have made a dummy run meanwhile

    def dummy_run(self, runner: Any) -> HookGenerator:
        recording = self.resume()
        self._runner.writes = self._runner.prepared = None
        yield
        if self._runner.writes is not None:
            recording.steps.record_dummy()
        recording.rest()

    def update_requests(self, runner: Any, output: Any) -> HookGenerator:
        yield
        self.recording.blocks_prepared(output)

    def prepare_attn(self, runner: Any, batch: Any) -> HookGenerator:
        tables, self._runner.writes = yield
        self._runner.prepared = batch, tables

    def get_slot_mappings(self, runner: Any) -> HookGenerator:
        self._runner.writes, _ = yield

    def build_attention_metadata(self, runner: Any) -> HookGenerator:
        self._runner.prepared, _ = yield

    # The cache as a whole

    def sleep(self, worker: Any) -> HookGenerator:
        self.resume().sleep()
        yield

    def discard(self, worker: Any, tags: Any) -> HookGenerator:
        if "kv_cache" in tags:
            yield from self.sleep(worker)

    def lend(self, worker: Any, reclaimable: bool) -> HookGenerator:
        """A weight update may now take the cache's memory."""
        if reclaimable:
            yield from self.sleep(worker)

    def update_weights(self, worker: Any) -> HookGenerator:
        yield
        self.recording.weights_changed()

    def shutdown(self, worker: Any) -> HookGenerator:
        """Every step is on record, although the news that the last requests ended may never have come."""
        probe = self.resume().probe
        self.source.emit(Event(Kind.IDLE))
        probe.drain()
        self._follower.close()
        yield
