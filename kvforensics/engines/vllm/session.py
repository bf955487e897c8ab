"""One worker's stream of events: the scheduler's journal, interleaved with the worker's own steps.

The methods that take a runner or a worker are hooks (see `hooks`).
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from kvforensics.engines.media_pool import MediaPool
from kvforensics.engines.vllm import layout
from kvforensics.engines.vllm.blocks import BlockTracker
from kvforensics.engines.vllm.connectors import connector_recorder, store_shard
from kvforensics.engines.vllm.journal import JOURNAL_ATTRIBUTE, JournalEntry
from kvforensics.engines.vllm.kv_transfer import KVLoad
from kvforensics.engines.vllm.runners import RunnerView
from kvforensics.engines.vllm.steps import ForwardRecorder
from kvforensics.events.gap_reasons import GapReason
from kvforensics.events.model import Event, Kind
from kvforensics.events.wire import Integers
from kvforensics.probe.hooks import HookGenerator, after
from kvforensics.probe.idle import IdleDrainer
from kvforensics.probe.lora import LoraChecksums
from kvforensics.probe.probe import Probe
from kvforensics.probe.ranks import Rank
from kvforensics.probe.transport.source import EventSource

if TYPE_CHECKING:
    from kvforensics.engines.vllm.guard.fences import WorkerFences

_MAX_WAITING_RESULTS = 2  # what is still waiting when a worker is killed is lost


class WorkerSession:
    """While the worker is idle, `drainer` uses the probe on another thread. Stop it before touching the probe."""

    def __init__(
        self,
        source: EventSource,
        runner: RunnerView,
        rank: Rank,
        on_missing_journal: Callable[[Any], None],
        on_shutdown: Callable[[], None],
    ) -> None:
        self.source = source
        self.probe = Probe(source)
        self.probe.store_shard = store_shard(runner.config, rank)
        self._runner = runner
        self._pp_size = rank.stages
        self._on_missing_journal = on_missing_journal
        self._on_shutdown = on_shutdown
        self._blocks = BlockTracker(self.probe, runner, rank)
        self._numbers: dict[str, int] = {}  # of live requests, by request id
        self._forward = ForwardRecorder(self.probe, runner, list(self._blocks.pools.values()), self._numbers)
        self._sends_kv_on_request = source.settings.tensors == "findings"
        self._has_connector = runner.config.kv_transfer_config is not None
        self._connector = connector_recorder(self.probe, self._blocks, runner.config, rank)
        self._media = MediaPool(self.probe, rank.pool_name("media"))
        self.drainer = IdleDrainer(self.probe, runner.model_runner.device)
        self._loras = LoraChecksums(_lora_weights)
        self._lora_ids: dict[int, int] = {}  # by request
        self._awaiting_lora: dict[int, Integers] = {}  # this step's admitted LoRA requests, and their cached tokens
        self._fences: WorkerFences | None = None
        self._num_steps = 0
        self._has_cached_kv = False
        self._has_stale_kv = False  # cached under weights that have since been replaced

    def flush(self) -> None:
        """Call before returning to the engine, which may block for good if it has no request."""
        self.source.flush()
        if not self._numbers:
            self.drainer.start()
        if self._fences:  # output waits for these results, and a paused engine takes no further step
            self.drainer.poll_when_quiet()

    # The journal

    def replay(self, entries: list[JournalEntry]) -> None:
        for entry in entries:
            match entry:
                case "grow", numbers, block_ids:
                    self._blocks.append_blocks(numbers, block_ids)
                case "allocate", number, group_id, block_ids:
                    self._blocks.allocate(number, group_id, block_ids)
                case "claim", number, kind, block_ids:  # a SHARE or a RELEASE
                    self._blocks.record(Kind(kind), number, block_ids)
                    if kind == Kind.RELEASE:
                        self._connector.cancel_load(number)
                case "arrive", number, request_id, num_prompt_tokens, lora_id, labels:
                    self._add_request(number, request_id, num_prompt_tokens, lora_id, labels)
                case "admit", number, cached_tokens, runs_now:  # it gets the KV of these without computing it
                    self._forward.forget_batches()
                    if number in self._lora_ids and runs_now:
                        self._awaiting_lora[number] = cached_tokens
                    elif len(cached_tokens):
                        self.probe.add_tokens(number, cached_tokens)
                case "end", number, request_id, status:
                    self._numbers.pop(request_id, None)
                    self._lora_ids.pop(number, None)
                    self.probe.end_request(number, status)
                case "fork", number, src_block, dst_block:  # copy-on-write
                    self._blocks.expect_cow(number, src_block, dst_block)
                case "load", *fields:
                    self._connector.expect_load(KVLoad(*fields))
                case "loaded", number, succeeded:
                    self._connector.finish_load(number, succeeded)
                case "offer", number, remote_id, block_tables, num_tokens:
                    self._connector.offer(number, remote_id, block_tables, num_tokens)
                case "limit_tokens", number, tokens:  # only these tokens are known; later positions are unverified
                    if number in self._awaiting_lora:
                        self._awaiting_lora[number] = tokens
                    else:
                        self.probe.add_tokens(number, tokens)
                case "bring_media", number, position, item_id:
                    self._media.queue_write(number, position, item_id)
                case "borrow_media", number, start, stop, item_id:
                    self._media.queue_read(number, start, stop, item_id)
                case ("reset",):  # of the prefix cache
                    self._has_cached_kv = False
                    self._has_stale_kv = False
                case ("lose",):
                    self.source.skip(GapReason.SCHEDULER_EVENTS_LOST.message())
                case "start", _:
                    pass  # the follower has acted on it
                case _:
                    raise ValueError("unknown journal entry")

    def _add_request(self, number: int, request_id: str, num_tokens: int, lora_id: int, labels: dict[str, Any]) -> None:
        context = None if lora_id else ""  # a LoRA's checksum is known only once a pass has loaded it
        self._numbers[request_id] = self.probe.add_request(request_id, num_tokens, context, number=number, **labels)
        if lora_id:
            self._lora_ids[number] = lora_id

    # Steps

    def execute_model_or_dummy(self, runner: Any, scheduler_output: Any, _: Any, dummy_run: bool) -> HookGenerator:
        return self.dummy_run(runner) if dummy_run else self.execute_model(runner, scheduler_output)

    def execute_model(self, runner: Any, scheduler_output: Any) -> HookGenerator:
        if not hasattr(scheduler_output, JOURNAL_ATTRIBUTE):
            self._on_missing_journal(scheduler_output)
            return
        self.drainer.stop()
        if not self._num_steps and self.source.settings.guard:
            self._start_fences(scheduler_output)
        fences = self._fences
        # Mostly the flush after the pass does as well, and saves a poll.
        is_behind = len(self.source.d2h_queue.waiting) > (0 if fences else _MAX_WAITING_RESULTS)
        if is_behind or self._sends_kv_on_request or self.source.link.commands:
            self.probe.poll()
        metadata = scheduler_output.kv_connector_metadata
        if self._has_connector:
            self._connector.before_step(metadata)
        if entries := getattr(scheduler_output, JOURNAL_ATTRIBUTE):
            self.replay(entries)
        if fences:
            fences.after_journal(scheduler_output)
        self._runner.clear()
        yield
        self.drainer.stop()  # the older runner may have made a dummy run meanwhile
        if self._awaiting_lora:
            self._identify_loras()
        if self._has_connector:
            self._connector.record_unknown_loads()
            self._connector.record_loads(metadata)
        if scheduler_output.total_num_scheduled_tokens:
            self._record_forward()
        self._num_steps += 1
        if self._has_connector:
            self._connector.record_saves(metadata)
        if fences:
            fences.after_pass(scheduler_output)
        self.flush()

    def _start_fences(self, scheduler_output: Any) -> None:
        from kvforensics.engines.vllm.guard.fences import FENCE_ATTRIBUTE, WorkerFences

        if self._fences is None and hasattr(scheduler_output, FENCE_ATTRIBUTE):  # else the core is not guarded
            self._fences = WorkerFences(self.source, scheduler_output)

    def _identify_loras(self) -> None:
        loaded = self._runner.model_runner.lora_manager._adapter_manager.list_adapters()
        while self._awaiting_lora:
            number, tokens = self._awaiting_lora.popitem()
            self.probe.set_context(number, self._loras.context(loaded.get(self._lora_ids[number])), tokens)

    def _record_forward(self) -> None:
        if self._has_stale_kv:
            self.probe.hazard("kv-kept-across-weight-update")
        self._has_cached_kv = True
        self._has_stale_kv = False
        # With pipeline parallelism, the same batch comes back every `pp_size` steps.
        step = self._forward.record(lane=self._num_steps % self._pp_size)
        self._media.record(step)
        self._runner.clear()  # so that the engine's tensors live no longer than they would without us

    def dummy_run(self, runner: Any) -> HookGenerator:
        self.drainer.stop()
        self._runner.clear()
        yield
        if self._runner.slot_mappings is not None:
            self._forward.record_dummy()
        self.flush()

    @after
    def update_requests(self, runner: Any, scheduler_output: Any, _: Any) -> None:
        if zeroed := scheduler_output.new_block_ids_to_zero:
            self._blocks.record(Kind.SCRUB, 0, zeroed)
        for src_block, dst_block in scheduler_output.kv_cache_block_copies or ():
            self._blocks.copy(src_block, dst_block)
        self._blocks.release_cancelled_cow()

    @after
    def prepare_attn(self, runner: Any, input_batch: Any, result: Any) -> None:
        block_tables, self._runner.slot_mappings = result
        self._runner.prepared = input_batch, block_tables

    @after
    def prepare_microbatch(self, model_state: Any, batch: Any, _: Any, tables: Any, slots: Any, result: Any) -> None:
        self._runner.microbatches.append((batch, tables, slots))

    @after
    def postprocess_sampled(self, runner: Any, idx_mapping: Tensor, _: Any) -> None:
        if self._forward.mamba and layout.saves_draft_states(self._runner.config):
            self.drainer.stop()
            self._forward.mamba.record_sampled(idx_mapping)
            self.flush()

    @after
    def get_slot_mappings(self, runner: Any, result: Any) -> None:
        self._runner.slot_mappings, _ = result

    @after
    def build_attention_metadata(self, runner: Any, result: Any) -> None:
        self._runner.prepared, _ = result

    # The cache as a whole

    def sleep(self, worker: Any) -> None:
        self.drainer.stop()
        for group_pool in self._blocks.pools.values():
            self.probe.sleep(group_pool.pool)
        self.flush()

    def discard(self, worker: Any, tags: Any) -> None:
        if "kv_cache" in tags:
            self.sleep(worker)

    def set_kv_cache_reclaimable(self, worker: Any, reclaimable: bool) -> None:
        """A weight update may now take the cache's memory."""
        if reclaimable:
            self.sleep(worker)

    @after
    def update_weights(self, worker: Any, _: Any) -> None:
        may_be_reused = self._runner.config.cache_config.enable_prefix_caching or bool(self._numbers)
        self._has_stale_kv = self._has_cached_kv and may_be_reused

    def shutdown(self, worker: Any) -> None:
        """IDLE says that every step is recorded, even if the last requests' "end" entries never came."""
        self.drainer.stop()
        self.source.emit(Event(Kind.IDLE))
        self.probe.drain()
        self._on_shutdown()


def _lora_weights(lora_model: Any) -> tuple[object, list[Tensor]]:
    """Its settings and tensors. For packed modules, `lora_a` and `lora_b` are lists."""
    settings = []
    tensors = []
    for name, weights in sorted(lora_model.loras.items()):
        lora_a, lora_b = (half if isinstance(half, list) else [half] for half in (weights.lora_a, weights.lora_b))
        settings.append((name, weights.scaling, [tensor is None for tensor in lora_a]))
        tensors += [tensor for tensor in lora_a + lora_b if tensor is not None]
    for name, module in sorted(getattr(lora_model, "modules_to_save", {}).items()):
        tensors += [value for value in vars(module).values() if isinstance(value, Tensor)]
        settings.append((name, None, []))
    return settings, tensors
