"""Records one forward pass of the target model as a step."""

from typing import Any

import torch
from torch import Tensor

from kvforensics.engines.vllm import layout
from kvforensics.engines.vllm.blocks import GroupPool
from kvforensics.engines.vllm.runners import BatchKey, RunnerInputs, RunnerView
from kvforensics.events.raw_step import UnknownLayout
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import PagedBlockTable
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.inputs import StepInputs
from kvforensics.probe.step.recurrent_state import StateIndices

# Each Mamba backend's metadata has one of these sets of fields. Decode rows come first.
_STATE_INDEX_FIELDS = (
    ("non_spec_state_indices_tensor",),
    ("state_indices_tensor_d", "state_indices_tensor_p"),
    ("state_indices_tensor",),
)


class ForwardRecorder:
    def __init__(self, probe: Probe, runner: RunnerView, pools: list[GroupPool], numbers: dict[str, int]) -> None:
        """`numbers` has those of the live requests, by request id."""
        self._probe = probe
        self._runner = runner
        self._numbers = numbers
        self._last_steps: dict[int, tuple[BatchKey, StepInputs]] = {}  # by lane
        self._attention_pools = [pool for pool in pools if not pool.state_recorder]
        self._state_pools = [pool for pool in pools if pool.state_recorder]

    def record(self, lane: int) -> int:
        """Returns the step's number."""
        key = self._runner.batch_key()
        last_key, step_inputs = self._last_steps.get(lane, (None, None))
        if step_inputs is None or key != last_key:
            step_inputs = self._step_inputs(self._runner.inputs())
            self._last_steps[lane] = key, step_inputs
        step = self._probe.step(step_inputs, lane)
        if self._state_pools:
            self._record_states(step, step_inputs)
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

    def _record_states(self, step: int, step_inputs: StepInputs) -> None:
        inputs = self._runner.inputs()
        for group_pool in self._state_pools:
            assert group_pool.state_recorder is not None
            group_pool.state_recorder.record(step, step_inputs, self._state_indices(group_pool, inputs))

    def record_dummy(self) -> None:
        """A dummy run serves no request, and should write only to the null block."""
        for group, pool, _ in self._attention_pools:
            self._probe.record_padding_writes(pool, self._runner.slot_mappings[group.id].clamp(min=0))
        for group, pool, _ in self._state_pools:
            if (metadata := self._backend_metadata(group)) is not None:
                self._probe.record_padding_writes(pool, _state_slots(metadata))

    def _backend_metadata(self, group: layout.CacheGroup) -> Any:
        by_layer = self._runner.attn_metadata() or {}
        return by_layer.get(next(iter(group.layers)))

    def _attention_metadata(self, group_pool: GroupPool, inputs: RunnerInputs) -> AttentionMetadata:
        group, pool, _ = group_pool
        return AttentionMetadata(
            pool,
            self._runner.slot_mappings[group.id],
            PagedBlockTable(inputs.block_tables[group.id], pool.page),
            inputs.seq_lens,
            inputs.query_start_loc,
            window_left=group.params.sliding_window - 1 if group.kind == layout.WINDOW else -1,
            tokens_per_entry=pool.page,
            skips_negative_slots=True,
        )

    def _state_indices(self, group_pool: GroupPool, inputs: RunnerInputs) -> StateIndices:
        group, pool, _ = group_pool
        metadata = self._backend_metadata(group)
        num_reqs = len(inputs.req_ids)
        stops = inputs.seq_lens[:num_reqs].to(torch.int64, copy=True)
        starts = stops - inputs.query_start_loc[: num_reqs + 1].diff()
        slots = _state_slots(metadata)
        write_slots = slots[:num_reqs]
        if len(slots) > num_reqs and not metadata.num_prefills:
            self._probe.record_padding_writes(pool, slots[num_reqs:])
        read_slots = write_slots
        if self._runner.config.cache_config.enable_prefix_caching:
            # A state that crosses into a new block is copied there first, and the old block keeps it for the cache.
            columns = (starts - 1) // group.block_size if inputs.state_columns is None else inputs.state_columns.long()
            block_table = inputs.block_tables[group.id][:num_reqs]
            old_slots = block_table.gather(1, columns.clamp(0, block_table.shape[1] - 1)[:, None])[:, 0]
            crosses = (columns >= 0) & (columns != (stops - 1) // group.block_size)
            read_slots = torch.where(crosses, old_slots, write_slots)
        checkpoint_slots, offsets = _checkpoints(metadata, like=stops)
        return StateIndices(
            read_slots, write_slots, starts, stops, checkpoint_slots, starts + offsets, metadata.num_decodes
        )


def _checkpoints(metadata: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the slot that gets its state within this prefill, or 0, and after how many of the step's tokens."""
    slots = torch.zeros_like(like)
    offsets = torch.zeros_like(like)
    for field in vars(metadata).values():
        if type(field).__name__ == "MambaPrefillCheckpointMetadata":
            # It lists the prefill rows, or all rows, depending on the backend. From 0.36.0 on it does not say which.
            num_rows = len(field.state_indices)
            if num_rows not in (metadata.num_prefills, metadata.num_decodes + metadata.num_prefills):
                raise UnknownLayout
            first = metadata.num_decodes if num_rows == metadata.num_prefills else 0
            slots[first : first + num_rows] = field.state_indices[: len(like) - first]
            offsets[first : first + num_rows] = field.checkpoint_offsets[: len(like) - first]
        elif type(field).__name__.endswith("CheckpointMetadata"):
            raise UnknownLayout
    return slots, offsets


def _state_slots(metadata: Any) -> Tensor:
    """Each row's slot as the Mamba kernels get it."""
    for fields in _STATE_INDEX_FIELDS:
        parts = [getattr(metadata, field) for field in fields if getattr(metadata, field, None) is not None]
        if parts:
            return torch.cat([part if part.ndim == 1 else part[:, 0] for part in parts]).clamp(min=0).long()
    raise UnknownLayout
