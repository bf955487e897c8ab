"""Records one forward pass of the target model as a step."""

from kvforensics.engines.vllm import context_parallel, layout
from kvforensics.engines.vllm.blocks import GroupPool
from kvforensics.engines.vllm.recurrent import MambaRecorder
from kvforensics.engines.vllm.runners import BatchKey, RunnerInputs, RunnerView
from kvforensics.engines.vllm.tail_ring import TailRing
from kvforensics.events.gap_reasons import GapReason
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import PagedBlockTable
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.inputs import StepInputs


class ForwardRecorder:
    def __init__(self, probe: Probe, runner: RunnerView, pools: list[GroupPool], numbers: dict[str, int]) -> None:
        """`numbers` has those of the live requests, by request id."""
        self._probe = probe
        self._runner = runner
        self._numbers = numbers
        self._last_steps: dict[int, tuple[BatchKey, StepInputs]] = {}  # by lane
        self._attention_pools = [pool for pool in pools if not pool.state_recorder]
        state_pools = [pool for pool in pools if pool.state_recorder]
        self.mamba = MambaRecorder(probe, runner, state_pools) if state_pools else None
        rings = [pool for pool in pools if pool.group.kind == layout.RING]
        self._rings = {pool.group.id: TailRing(pool, runner.model_runner) for pool in rings}
        self._num_stages = runner.config.parallel_config.pipeline_parallel_size
        self._pcp_manager = getattr(runner.model_runner, "pcp_manager", None)
        shard = next((pool.group.shard for pool in pools if pool.group.shard), None)
        self._sharded_lengths = context_parallel.ShardedLengths(shard, runner.model_runner) if shard else None
        if mode := runner.unverified_mode():
            probe.gap(GapReason.MODE_UNMODELLED.message(engine="vLLM", mode=mode))

    def record(self, lane: int) -> int:
        """Returns the step's number."""
        runner = self._runner
        if len(runner.microbatches) > 1:
            return self._record_microbatches(lane)
        if self._pcp_manager:
            local, block_tables = runner.prepared
            runner.select(context_parallel.whole_requests(self._pcp_manager, local, block_tables, runner.slot_mappings))
            self._last_steps.clear()  # its tensors are new in each step
        return self._record_batch(lane)

    def _record_microbatches(self, lane: int) -> int:
        """Each is a step: in every layer, the first attends before the second has written its KV."""
        # All have run by now, so a fingerprint must not be judged before the last one's writes are on record.
        with self._probe.source.d2h_queue.paused():
            for index, microbatch in enumerate(self._runner.microbatches):
                self._runner.select(microbatch)
                if microbatch[0].num_tokens:
                    step = self._record_batch(lane + index * self._num_stages)
                else:  # it lies in the padding up to another replica's batch
                    self.record_dummy()
        return step

    def _record_batch(self, lane: int) -> int:
        if self._sharded_lengths:
            self._sharded_lengths.update(self._runner.prepared[0])
        for ring in self._rings.values():
            ring.update(self._runner.attn_metadata())
        key = self._runner.batch_key()
        last_key, step_inputs = self._last_steps.get(lane, (None, None))
        if step_inputs is None or key != last_key:
            step_inputs = self._step_inputs(self._runner.inputs())
            self._last_steps[lane] = key, step_inputs
        step = self._probe.step(step_inputs, lane)
        if self.mamba:
            self.mamba.record(step, step_inputs)
        return step

    def forget_batches(self) -> None:
        """Call when a request is admitted. It may have an earlier one's id, or be back in another table row."""
        self._last_steps.clear()

    def _step_inputs(self, inputs: RunnerInputs) -> StepInputs:
        return StepInputs(
            list(map(self._numbers.__getitem__, inputs.req_ids)),
            inputs.input_ids,
            inputs.positions,
            inputs.query_start_loc,
            attn_metadata=[self._attention_metadata(pool, inputs) for pool in self._attention_pools],
            max_seq_lens=self._runner.max_seq_lens,
            token_ids_of=None,  # the journal has the tokens of a prefix hit
            table_rows=inputs.table_rows,
            reusable=True,
        )

    def record_dummy(self) -> None:
        """A dummy run serves no request, and should write only to the null block."""
        for group, pool, _ in self._attention_pools:
            self._probe.record_padding_writes(pool, self._runner.slot_mappings[group.id].clamp(min=0))
        if self.mamba:
            self.mamba.record_dummy()

    def _attention_metadata(self, group_pool: GroupPool, inputs: RunnerInputs) -> AttentionMetadata:
        group, pool, _ = group_pool
        if group.id in self._rings:
            return self._rings[group.id].attention_metadata(inputs)
        stops = self._sharded_lengths.stops if self._sharded_lengths and group.shard else None
        return AttentionMetadata(
            pool,
            self._runner.slot_mappings[group.id],
            PagedBlockTable(inputs.block_tables[group.id], pool.page, stops),
            inputs.seq_lens,
            inputs.query_start_loc,
            window_left=group.params.sliding_window - 1 if group.kind == layout.WINDOW else -1,
            tokens_per_entry=pool.page,
            skips_negative_slots=True,
            chunk_size=group.params.attention_chunk_size if group.kind == layout.CHUNKED else 0,
        )
