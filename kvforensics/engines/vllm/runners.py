"""What the two model runners give their attention backends. Read once the pass is enqueued; the buffers are reused."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from kvforensics.engines.vllm import layout, modes
from kvforensics.events.runs import Array

_CONFIGS = ("parallel_config", "cache_config", "attention_config")


class RunnerInputs(NamedTuple):
    req_ids: list[str]
    input_ids: Tensor
    positions: Tensor
    query_start_loc: Tensor  # this and `seq_lens` may be padded past the last request
    seq_lens: Tensor
    max_seq_lens: Callable[[], Array]  # upper bounds, on the CPU
    block_tables: Sequence[Tensor]  # by group
    table_rows: list[int]
    state_columns: Tensor | None  # where in its block table each request's Mamba state was before the step


class RunnerView:
    """Model runner V2, in `vllm.v1.worker.gpu.model_runner`."""

    def __init__(self, model_runner: Any) -> None:
        self.model_runner = weakref.proxy(model_runner)
        self.config = model_runner.vllm_config
        self.clear()

    def clear(self) -> None:
        """The hooks fill these in during a pass."""
        self.slot_mappings: Any = None  # by group
        self.prepared: Any = None  # V2's input batch and block tables, or the older runner's attention metadata

    def _setting(self, name: str) -> Any:
        values = (getattr(getattr(self.config, config), name, None) for config in _CONFIGS)
        return next(filter(None, values), None)

    def unmodelled_mode(self) -> str | None:
        groups = layout.cache_groups(self.model_runner)
        speculative = self.config.speculative_config is not None
        found = modes.unmodelled_modes(self._setting)
        found += filter(None, (group.unmodelled_mode(speculative) for group in groups))
        if self.config.model_config.is_diffusion:
            found.append("a diffusion model")
        if "PrefixLM" in str(self.config.scheduler_config.scheduler_cls):
            found.append("a prefix that attends in both directions")
        if not found and all(group.kind == layout.STATE for group in groups):
            found.append("no attention layer that has a cache")
        return found[0] if found else None

    def kernel_block_size(self, group: layout.CacheGroup) -> int:
        """0.29.0's block table is in the kernel's block size, which may be smaller. 0.35.0's is in the scheduler's."""
        sizes = getattr(self.model_runner.block_tables, "kernel_block_sizes", None)
        return int(sizes[group.id]) if sizes else group.block_size

    def attn_metadata(self) -> Any:
        """By layer."""
        return self.model_runner.execute_model_state.attn_metadata

    def inputs(self) -> RunnerInputs:
        batch, block_tables = self.prepared
        state_columns = getattr(self.model_runner.model_state, "_mamba_src_col_gpu", None)
        return RunnerInputs(
            req_ids=batch.req_ids,
            input_ids=batch.input_ids,
            positions=batch.positions,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            max_seq_lens=lambda: batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs],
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
            max_seq_lens=lambda: runner.optimistic_seq_lens_cpu.numpy()[:num_reqs],
            block_tables=[table.get_device_tensor(num_reqs) for table in batch.block_table.block_tables],
            table_rows=[],  # rows move when the batch is condensed, so they do not show who left a stale entry
            state_columns=None,
        )
