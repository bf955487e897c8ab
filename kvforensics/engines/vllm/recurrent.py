"""Which blocks the kernels of a Mamba group read and write, from the metadata that they get.

With drafts, a request has a block for each token of a step, which gets the SSM state after that token. The next step
starts from the block of the last accepted token. The convolution's state for all of them is in the first block.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvforensics.engines.vllm import layout
from kvforensics.engines.vllm.blocks import GroupPool
from kvforensics.engines.vllm.runners import RunnerInputs, RunnerView
from kvforensics.events.raw_step import UnknownLayout
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.inputs import StepInputs
from kvforensics.probe.step.recurrent_state import StateIndices

# Each Mamba backend's metadata has one of these sets of fields. Decode rows come first.
_STATE_INDEX_FIELDS = (
    ("non_spec_state_indices_tensor",),
    ("state_indices_tensor_d", "state_indices_tensor_p"),
    ("state_indices_tensor",),
)


class _DraftRows(NamedTuple):
    """By batch row."""

    slots: Tensor  # a column for each token of the step; zeros unless the row verifies drafts
    accepted: Tensor  # how many drafts the row's last step accepted, or 0
    is_spec: Tensor
    non_spec_rows: Tensor  # the row's place in the metadata's other tensors


class MambaRecorder:
    def __init__(self, probe: Probe, runner: RunnerView, pools: list[GroupPool]) -> None:
        self._probe = probe
        self._runner = runner
        self._pools = pools
        self._has_drafts = runner.config.speculative_config is not None
        self._caches_prefixes = runner.config.cache_config.enable_prefix_caching
        self._unsampled: tuple[int, list[int]] | None = None  # the last step and its requests

    def record(self, step: int, step_inputs: StepInputs) -> None:
        inputs = self._runner.inputs()
        for group, pool, recorder in self._pools:
            assert recorder is not None
            metadata = self._metadata(group)
            if not metadata.num_prefills and len(padding := _padding_slots(metadata, len(inputs.req_ids))):
                self._probe.record_padding_writes(pool, padding)
            recorder.record(step, step_inputs, self._state_indices(group, metadata, inputs))
        self._unsampled = step, step_inputs.requests

    def record_dummy(self) -> None:
        self._unsampled = None
        for group, pool, _ in self._pools:
            if (metadata := self._metadata(group)) is not None:
                self._probe.record_padding_writes(pool, _all_slots(metadata))

    def record_sampled(self, idx_mapping: Tensor) -> None:
        """If accepted drafts have reached the end of a block, their state there has been saved for the prefix cache."""
        if self._unsampled is None:
            return
        step, requests = self._unsampled
        self._unsampled = None
        runner = self._runner.model_runner
        accepted = runner.model_state._mamba_ctx.num_accepted_tokens_snapshot[idx_mapping].long() - 1
        columns = runner.model_state._mamba_state_idx_gpu[idx_mapping].long()
        lengths = runner.req_states.num_computed_tokens.gpu[idx_mapping].long()
        for group, _, recorder in self._pools:
            assert recorder is not None
            stops = lengths - lengths % group.block_size
            drafts_before_stop = stops - (lengths - accepted)
            src_columns = columns + drafts_before_stop
            dst_columns = stops // group.block_size - 1
            is_saved = (drafts_before_stop >= 0) & (src_columns != dst_columns)
            block_table = runner.block_tables.block_tables[group.id].gpu
            dst_slots = _blocks_at(block_table, idx_mapping, dst_columns) * is_saved
            recorder.record_saves(step, requests, _blocks_at(block_table, idx_mapping, src_columns), dst_slots, stops)

    def _metadata(self, group: layout.CacheGroup) -> Any:
        by_layer = self._runner.attn_metadata() or {}
        return by_layer.get(next(iter(group.layers)))

    def _state_indices(self, group: layout.CacheGroup, metadata: Any, inputs: RunnerInputs) -> StateIndices:
        num_reqs = len(inputs.req_ids)
        stops = inputs.seq_lens[:num_reqs].to(torch.int64, copy=True)
        starts = stops - inputs.query_start_loc[: num_reqs + 1].diff()
        checkpoint_slots, offsets = _checkpoints(metadata, like=stops)
        if drafts := self._has_drafts and _draft_rows(metadata, num_reqs):
            first_slots = drafts.slots[:, 0]
            if metadata.num_prefills:
                first_slots = torch.where(drafts.is_spec, first_slots, _non_spec_slots(metadata)[drafts.non_spec_rows])
            slots = torch.cat([first_slots[:, None], drafts.slots[:, 1:]], 1)
            rows = torch.arange(num_reqs, device=stops.device)
            states = StateIndices(
                read_slots=_blocks_at(slots, rows, drafts.accepted),
                write_slots=_blocks_at(slots, rows, (stops - starts - 1) * drafts.is_spec),
                starts=starts,
                stops=stops,
                checkpoint_slots=checkpoint_slots[drafts.non_spec_rows] * ~drafts.is_spec,
                checkpoint_stops=starts + offsets[drafts.non_spec_rows],
                unchecked_rows=metadata.num_decodes if metadata.num_prefills else num_reqs,
                draft_slots=drafts.slots,
                conv_reads=(first_slots, starts - drafts.accepted),
            )
        else:
            slots = _non_spec_slots(metadata)[:num_reqs]
            states = StateIndices(slots, slots, starts, stops, checkpoint_slots, starts + offsets, metadata.num_decodes)
        return self._with_block_changes(group, inputs, states) if self._caches_prefixes else states

    def _with_block_changes(self, group: layout.CacheGroup, inputs: RunnerInputs, states: StateIndices) -> StateIndices:
        """A state that crosses into a new block is copied there first, and the old block keeps it for the cache."""
        starts = states.starts
        columns = (starts - 1) // group.block_size if inputs.state_columns is None else inputs.state_columns.long()
        crosses = (columns >= 0) & (columns != (states.stops - 1) // group.block_size)
        block_table = inputs.block_tables[group.id]
        rows = torch.arange(len(starts), device=starts.device)
        old_slots = _blocks_at(block_table, rows, columns)
        if not self._has_drafts:
            return states._replace(read_slots=torch.where(crosses, old_slots, states.read_slots))

        batch, _ = self._runner.prepared
        accepted = self._runner.model_runner.model_state._mamba_src_off_gpu[batch.idx_mapping].long()
        conv_slots, conv_stops = states.conv_reads or (states.read_slots, starts)
        crosses &= states.read_slots == conv_slots  # or the kernel reads past the copy, in a draft's block
        return states._replace(
            read_slots=torch.where(crosses, _blocks_at(block_table, rows, columns + accepted), states.read_slots),
            conv_reads=(
                torch.where(crosses, old_slots, conv_slots),
                torch.where(crosses, starts - accepted, conv_stops),
            ),
        )


def _blocks_at(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return table[rows, columns.clamp(0, table.shape[1] - 1)].long()


def _draft_slots(metadata: Any) -> Tensor | None:
    """A row for each request that verifies drafts, and perhaps rows of padding."""
    if getattr(metadata, "num_accepted_tokens", None) is None:
        return None
    is_gdn = hasattr(metadata, "spec_state_indices_tensor")
    slots: Tensor | None = metadata.spec_state_indices_tensor if is_gdn else metadata.state_indices_tensor_d
    return None if slots is None or not len(slots) else slots.clamp(min=0).long()


def _draft_rows(metadata: Any, num_reqs: int) -> _DraftRows | None:
    slots = _draft_slots(metadata)
    if slots is None:
        return None
    non_spec_rows = torch.arange(num_reqs, device=slots.device)
    if hasattr(metadata, "spec_sequence_masks"):  # GDN lists the two kinds of row apart
        is_spec = metadata.spec_sequence_masks[:num_reqs]
        non_spec_rows = ((~is_spec).cumsum(0) - 1).clamp_(min=0)
    else:
        is_spec = non_spec_rows < metadata.num_decodes
    spec_rows = (is_spec.cumsum(0) - 1).clamp_(min=0)
    accepted = (metadata.num_accepted_tokens[spec_rows].long() - 1).clamp_(min=0)
    return _DraftRows(slots[spec_rows] * is_spec[:, None], accepted * is_spec, is_spec, non_spec_rows)


def _non_spec_slots(metadata: Any) -> Tensor:
    """Each row's first slot. GDN leaves out the rows that verify drafts."""
    for fields in _STATE_INDEX_FIELDS:
        parts = [getattr(metadata, field) for field in fields if getattr(metadata, field, None) is not None]
        if parts:
            return torch.cat([part if part.ndim == 1 else part[:, 0] for part in parts]).clamp(min=0).long()
    raise UnknownLayout


def _all_slots(metadata: Any) -> Tensor:
    draft_slots = _draft_slots(metadata)
    if draft_slots is None:
        return _non_spec_slots(metadata)
    return torch.cat([draft_slots.flatten(), *([_non_spec_slots(metadata)] if metadata.num_prefills else [])])


def _padding_slots(metadata: Any, num_reqs: int) -> Tensor:
    """Those of the rows that a CUDA graph adds to a decode batch."""
    draft_slots = _draft_slots(metadata)
    return (_non_spec_slots(metadata) if draft_slots is None else draft_slots)[num_reqs:].flatten()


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
