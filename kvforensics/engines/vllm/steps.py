"""From one forward pass of the target model to a step."""

from typing import Any

import torch
from torch import Tensor

from kvforensics.engines.vllm import layout
from kvforensics.engines.vllm.blocks import Watched
from kvforensics.engines.vllm.runners import Inputs, Runner
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import PagedBlockTable
from kvforensics.probe.cache.pool import UnknownLayout
from kvforensics.probe.probe import Probe
from kvforensics.probe.step.recorder import StepInputs
from kvforensics.probe.step.recurrent_state import StateIndices


class Steps:
    def __init__(self, probe: Probe, runner: Runner, watched: list[Watched]) -> None:
        self._probe, self._runner = probe, runner
        self._attention = [each for each in watched if not each.recurrence]
        self._recurrent = [each for each in watched if each.recurrence]

    def _metadata(self, watched: Watched) -> Any:
        by_layer = self._runner.metadata() or {}
        return by_layer.get(next(iter(watched.group.layers)))

    def record(self, inputs: Inputs, requests: list[int], lane: int) -> int:
        """Returns the step's number."""
        tables = [self._tables(each, inputs) for each in self._attention]
        given = inputs.tokens, inputs.positions, inputs.bounds, tables, inputs.longest
        batch = StepInputs(requests, *given, lambda row: (), inputs.rows)
        step = self._probe.step(batch, lane)
        for each in self._recurrent:
            assert each.recurrence is not None
            each.recurrence.record(step, batch, self._states(each, inputs))
        return step

    def record_dummy(self) -> None:
        """It runs for no request, and should write nowhere."""
        for each in self._attention:
            self._probe.pad(each.pool, self._runner.writes[each.group.number].clamp(min=0))
        for each in self._recurrent:
            if (metadata := self._metadata(each)) is not None:
                self._probe.pad(each.pool, _state_slots(metadata))

    def _tables(self, watched: Watched, inputs: Inputs) -> AttentionMetadata:
        """The kernel skips a slot of -1. For us the null block's first slot takes those."""
        pool, group = watched.pool, watched.group
        window_left = group.settings.sliding_window - 1 if group.kind == layout.WINDOW else -1
        given = (
            self._runner.writes[group.number],
            PagedBlockTable(inputs.tables[group.number], pool.page),
            inputs.lengths,
        )
        return AttentionMetadata(
            pool, *given, inputs.bounds, window_left=window_left, unit=pool.page, skips_negative_slots=True
        )

    def _states(self, watched: Watched, inputs: Inputs) -> StateIndices:
        metadata, count = self._metadata(watched), len(inputs.names)
        stops = inputs.lengths[:count].to(torch.int64, copy=True)
        starts = stops - inputs.bounds[: count + 1].diff()
        origins = slots = _state_slots(metadata)[:count]
        if len(padding := _state_slots(metadata)[count:]) and not metadata.num_prefills:
            self._probe.pad(watched.pool, padding)
        if self._runner.config.cache_config.enable_prefix_caching:
            # A state that crosses into a new block is copied there first, and the old block keeps it for the cache.
            columns = (
                (starts - 1) // watched.group.block if inputs.state_columns is None else inputs.state_columns.long()
            )
            table = inputs.tables[watched.group.number][:count]
            earlier = table.gather(1, columns.clamp(0, table.shape[1] - 1)[:, None])[:, 0]
            origins = torch.where((columns >= 0) & (columns != (stops - 1) // watched.group.block), earlier, slots)
        checkpoints, offsets = _checkpoints(metadata, stops)
        return StateIndices(origins, slots, starts, stops, checkpoints, starts + offsets, metadata.num_decodes)


def _checkpoints(metadata: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the slot that gets its state within this prefill, or 0, and after how many of the step's tokens."""
    slots = torch.zeros_like(like)
    offsets = torch.zeros_like(like)
    for saved in vars(metadata).values():
        if type(saved).__name__ == "MambaPrefillCheckpointMetadata":
            # It lists the rows that prefill, or all rows, by the backend. From 0.36.0 on it does not say which.
            listed = len(saved.state_indices)
            if listed not in (metadata.num_prefills, metadata.num_decodes + metadata.num_prefills):
                raise UnknownLayout
            first = metadata.num_decodes if listed == metadata.num_prefills else 0
            slots[first : first + listed] = saved.state_indices[: len(like) - first]
            offsets[first : first + listed] = saved.checkpoint_offsets[: len(like) - first]
        elif type(saved).__name__.endswith("CheckpointMetadata"):
            raise UnknownLayout
    return slots, offsets


def _state_slots(metadata: Any) -> Tensor:
    """Each row's slot as the recurrent kernels get it. Rows that decode come first."""
    for names in (
        "non_spec_state_indices_tensor",
        "state_indices_tensor_d state_indices_tensor_p",
        "state_indices_tensor",
    ):
        if parts := [part for name in names.split() if (part := getattr(metadata, name, None)) is not None]:
            return torch.cat([part if part.ndim == 1 else part[:, 0] for part in parts]).clamp(min=0).long()
    raise UnknownLayout
