"""One worker, watched. Each generator below runs around the engine's method of a like name."""

from typing import Any

from kvforensics.engines.vllm.journal import ATTRIBUTE, Entry
from kvforensics.engines.vllm.recording import Recording, rank_of
from kvforensics.engines.vllm.runners import Runner
from kvforensics.events.model import Event, Kind
from kvforensics.probe.hooks import Watch
from kvforensics.probe.source import Source, connect, describe, report_unrecorded

_NO_JOURNAL = "a vLLM worker's scheduler is not recorded: it runs outside `capture`, or has said why not"


class Session:
    """Recording starts with the scheduler's first step. Earlier ones are the worker's own warm-up."""

    def __init__(self, runner: Runner, source: Source, info: dict[str, Any]) -> None:
        self._runner, self.source, self._info = runner, source, info
        self._recording: Recording | None = None

    def _resume(self) -> Recording | None:
        """Every hook that touches the probe starts with this."""
        if self._recording:
            self._recording.idler.stop()
        return self._recording

    def stop(self) -> None:
        """Let go of our views of the cache."""
        self._resume()
        self._recording = None
        self.source.link.close()

    def _start(self, server: str) -> None:
        """Only the scheduler knows which ranks belong together, so this one now introduces itself again."""
        rank = rank_of(self._runner.config, server)
        if source := connect(self._info | rank.info()):
            self.source.link.close()
            self.source = source
            try:
                self._recording = Recording(source, self._runner, rank)
                return
            except Exception as error:
                report_unrecorded("vllm", f"this cache of vLLM {self._info['version']} is unknown ({describe(error)})")
        self.stop()

    def _started(self, entries: list[Entry]) -> list[Entry]:
        if entries and entries[0][0] == "start":
            self._start(entries[0][1])
            return entries[1:]
        return entries

    def _refuse(self) -> None:
        report_unrecorded("vllm", _NO_JOURNAL)
        self.stop()

    def replay(self, entries: list[Entry]) -> None:
        """From a scheduler in this process, between steps."""
        if self.source.link.open:
            entries = self._started(entries)
            if recording := self._resume():
                recording.replay(entries)
                recording.rest()

    # Steps

    def receive_step(self, wrapper: Any, output: Any) -> Watch:
        if not hasattr(output, ATTRIBUTE):
            self._refuse()
        yield

    def execute_model_or_dummy(self, runner: Any, output: Any, hidden_states: Any, dummy: bool) -> Watch:
        yield from self.dummy_run(runner) if dummy else self.execute_model(runner, output)

    def execute_model(self, runner: Any, output: Any) -> Watch:
        if self._recording and not hasattr(output, ATTRIBUTE):
            self._refuse()
        entries = self._started(getattr(output, ATTRIBUTE, []))
        if recording := self._resume():
            recording.before_step(entries, output)
            self._runner.writes = self._runner.prepared = None
            yield
            self._resume()  # the older runner may have made a dummy run meanwhile
            recording.after_step(output)

    def dummy_run(self, runner: Any) -> Watch:
        if recording := self._resume():
            self._runner.writes = self._runner.prepared = None
            yield
            if self._runner.writes is not None:
                recording.steps.record_dummy()
            recording.rest()

    def update_requests(self, runner: Any, output: Any) -> Watch:
        yield
        if self._recording:
            self._recording.blocks_prepared(output)

    def prepare_attn(self, runner: Any, batch: Any) -> Watch:
        tables, self._runner.writes = yield
        self._runner.prepared = batch, tables

    def get_slot_mappings(self, runner: Any) -> Watch:
        self._runner.writes, _ = yield

    def build_attention_metadata(self, runner: Any) -> Watch:
        self._runner.prepared, _ = yield

    # The cache as a whole

    def sleep(self, worker: Any) -> Watch:
        if recording := self._resume():
            recording.sleep()
        yield

    def discard(self, worker: Any, tags: Any) -> Watch:
        if "kv_cache" in tags:
            yield from self.sleep(worker)

    def lend(self, worker: Any, reclaimable: bool) -> Watch:
        """A weight update may now take the cache's memory."""
        if reclaimable:
            yield from self.sleep(worker)

    def update_weights(self, worker: Any) -> Watch:
        yield
        if self._recording:
            self._recording.weights_changed()

    def shutdown(self, worker: Any) -> Watch:
        """Every step is on record, although the news that the last requests ended may never have come."""
        if recording := self._resume():
            self.source.emit(Event(Kind.IDLE))
            recording.probe.linger()
        self.stop()
        yield
