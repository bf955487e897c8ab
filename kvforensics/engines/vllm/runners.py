"""What the two model runners give their attention backends. Read once the pass is enqueued; the buffers are reused."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from kvforensics.engines.common import describe_memory
from kvforensics.engines.modes import Setup, refused
from kvforensics.engines.vllm import allow_list, layout, modes
from kvforensics.events.runs import Array

_CONFIGS = ("parallel_config", "cache_config", "attention_config")
_PLAIN_MODEL_STATE = "vllm.v1.worker.gpu.model_states.default.DefaultModelState"
BatchKey = tuple[list[str], list[object]]
PreparedBatch = tuple[Any, Sequence[Tensor], Tensor]  # V2's input batch, with each group's block table and slot mapping


class RunnerInputs(NamedTuple):
    req_ids: list[str]
    input_ids: Tensor
    positions: Tensor
    query_start_loc: Tensor  # this and `seq_lens` may be padded past the last request
    seq_lens: Tensor
    block_tables: Sequence[Tensor]  # by group
    table_rows: list[int]
    state_columns: Tensor | None  # where in its block table each request's Mamba state was before the step


def _has_a_slot_for_each_token(group: layout.CacheGroup) -> bool:
    return group.kind == layout.FULL and all(spec.tokens_per_state == 1 for spec in group.specs)


class RunnerView:
    """Model runner V2, in `vllm.v1.worker.gpu.model_runner`."""

    def __init__(self, model_runner: Any) -> None:
        self.model_runner = weakref.proxy(model_runner)
        self.config = model_runner.vllm_config
        splits = getattr(model_runner, "ubatch_runner", None) is not None
        self.reads_microbatches = splits and allow_list.path_of(type(model_runner.model_state)) == _PLAIN_MODEL_STATE
        self.clear()

    def clear(self) -> None:
        """The hooks fill these in during a pass."""
        self.slot_mappings: Any = None  # by group
        self.prepared: Any = None  # V2's input batch and block tables, or the older runner's attention metadata
        self.microbatches: list[PreparedBatch] = []  # with dual-batch overlap, in the order in which they run

    def select(self, prepared: PreparedBatch) -> None:
        """From now on, describe this in place of the pass's whole batch."""
        batch, block_tables, self.slot_mappings = prepared
        self.prepared = batch, block_tables

    def _setting(self, name: str) -> Any:
        if name == "connectors":
            return self.config.kv_transfer_config and [self.config.kv_transfer_config.kv_connector]
        if name == "speculative_method":
            return self.config.speculative_config and self.config.speculative_config.method
        values = (getattr(getattr(self.config, config), name, None) for config in _CONFIGS)
        return next(filter(None, values), None)

    def unmodelled_mode(self, release: str) -> str | None:
        groups = layout.cache_groups(self.model_runner)
        speculative = self.config.speculative_config is not None
        setup = Setup(self._setting, release=release)
        found = refused(modes.MODES, setup)
        found += filter(None, (group.unmodelled_mode(speculative) for group in groups))
        if not found and modes.is_context_parallel(setup) and not all(map(_has_a_slot_for_each_token, groups)):
            found.append(modes.CONTEXT_PARALLEL_HYBRID)
        found = found or layout.unmodelled_combinations(groups, self.config)
        if self.config.model_config.is_diffusion:
            found.append("a diffusion model")
        if "PrefixLM" in str(self.config.scheduler_config.scheduler_cls):
            found.append("a prefix that attends in both directions")
        if not found and all(group.kind == layout.STATE for group in groups):
            found.append("no attention layer that has a cache")
        return found[0] if found else None

    def unverified_mode(self) -> str | None:
        """A mode in which leaks are found, but not ruled out."""
        splits = self.config.parallel_config.use_ubatching and self.config.parallel_config.world_size_across_dp > 1
        return modes.UNREAD_MICROBATCHES if splits and not self.reads_microbatches else None

    def kernel_block_size(self, group: layout.CacheGroup) -> int:
        """0.29.0's block table is in the kernel's block size, which may be smaller. 0.35.0's is in the scheduler's."""
        sizes = getattr(self.model_runner.block_tables, "kernel_block_sizes", None)
        return int(sizes[group.id]) if sizes else group.block_size

    def attn_metadata(self) -> Any:
        """By layer."""
        return self.model_runner.execute_model_state.attn_metadata

    def max_seq_lens(self) -> Array:
        """Upper bounds, from the CPU."""
        batch, _ = self.prepared
        bounds: Array = batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs]
        return bounds

    def batch_key(self) -> BatchKey:
        """Equal for two passes if they have the same requests, and their kernels get the same memory."""
        batch, block_tables = self.prepared
        vectors = batch.input_ids, batch.positions, batch.query_start_loc, batch.seq_lens
        return batch.req_ids, describe_memory(*vectors, self.slot_mappings, *block_tables)

    def inputs(self) -> RunnerInputs:
        batch, block_tables = self.prepared
        state_columns = getattr(self.model_runner.model_state, "_mamba_src_col_gpu", None)
        return RunnerInputs(
            req_ids=batch.req_ids,
            input_ids=batch.input_ids,
            positions=batch.positions,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            block_tables=block_tables,
            table_rows=batch.idx_mapping_np.tolist(),
            state_columns=None if state_columns is None else state_columns[batch.idx_mapping],
        )


class LegacyRunnerView(RunnerView):
    """The older runner, in `vllm.v1.worker.gpu_model_runner`."""

    def kernel_block_size(self, group: layout.CacheGroup) -> int:
        return int(self.model_runner.input_batch.block_table[group.id].block_size)

    def attn_metadata(self) -> Any:
        return self.prepared

    def max_seq_lens(self) -> Array:
        runner = self.model_runner
        bounds: Array = runner.optimistic_seq_lens_cpu.numpy()[: runner.input_batch.num_reqs]
        return bounds

    def batch_key(self) -> BatchKey:
        runner = self.model_runner
        batch = runner.input_batch
        vectors = runner.input_ids.gpu, runner.positions, runner.query_start_loc.gpu, runner.seq_lens
        block_tables = [table.get_device_tensor(batch.num_reqs) for table in batch.block_table.block_tables]
        req_ids = list(batch.req_ids)  # this runner changes its list in place
        return req_ids, describe_memory(*vectors, *self.slot_mappings.values(), *block_tables)

    def inputs(self) -> RunnerInputs:
        runner = self.model_runner
        batch = runner.input_batch
        num_tokens = len(self.slot_mappings[0])
        num_reqs = batch.num_reqs
        return RunnerInputs(
            req_ids=batch.req_ids,
            input_ids=runner.input_ids.gpu[:num_tokens],
            positions=runner.positions[:num_tokens],
            query_start_loc=runner.query_start_loc.gpu,
            seq_lens=runner.seq_lens,
            block_tables=[table.get_device_tensor(num_reqs) for table in batch.block_table.block_tables],
            table_rows=[],  # rows move when the batch is condensed, so they do not show who left a stale entry
            state_columns=None,
        )
