"""What the two model runners give their attention backends. Read once the pass is enqueued; the buffers are reused."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from kvforensics.engines.vllm import layout, modes
from kvforensics.events.runs import Array

_CONFIGS = ("parallel_config", "cache_config", "attention_config")


class Inputs(NamedTuple):
    names: list[str]
    tokens: Tensor
    positions: Tensor
    bounds: Tensor  # these two may go on past the last request
    lengths: Tensor
    longest: Callable[[], Array]  # the host's bounds on the lengths
    tables: Sequence[Tensor]  # by group
    rows: list[int]
    state_columns: Tensor | None  # where in its table each request's recurrent state was before the step


class Runner:
    def __init__(self, runner: Any) -> None:
        self.engine, self.config = weakref.proxy(runner), runner.vllm_config
        # Filled in by the hooks during a pass.
        self.writes: Any = None  # by group
        self.prepared: Any = None

    def unmodelled(self) -> str | None:
        def setting(name: str) -> Any:
            return next(filter(None, (getattr(getattr(self.config, part), name, None) for part in _CONFIGS)), None)

        groups, drafts = layout.groups(self.engine), self.config.speculative_config is not None
        found = [*modes.unmodelled(setting), *filter(None, (group.unmodelled(drafts) for group in groups))]
        if self.config.model_config.is_diffusion:
            found.append("a diffusion model")
        if "PrefixLM" in str(self.config.scheduler_config.scheduler_cls):
            found.append("a prefix that attends in both directions")
        if not found and all(group.kind == layout.STATE for group in groups):
            found.append("no attention layer that has a cache")
        return next(iter(found), None)

    def page(self, group: layout.Group) -> int:
        """The older release splits a block's entry for kernels with smaller pages; the newer leaves that to them."""
        sizes = getattr(self.engine.block_tables, "kernel_block_sizes", None)
        return int(sizes[group.number]) if sizes else group.block

    def metadata(self) -> Any:
        """By layer."""
        return self.engine.execute_model_state.attn_metadata

    def inputs(self) -> Inputs:
        batch, tables = self.prepared
        columns = getattr(self.engine.model_state, "_mamba_src_col_gpu", None)
        return Inputs(
            batch.req_ids,
            batch.input_ids,
            batch.positions,
            batch.query_start_loc,
            batch.seq_lens,
            lambda: batch.seq_lens_cpu_upper_bound.numpy()[: batch.num_reqs],
            tables,
            batch.idx_mapping_np.tolist(),
            None if columns is None else columns[batch.idx_mapping],
        )


class LegacyRunner(Runner):
    def page(self, group: layout.Group) -> int:
        return int(self.engine.input_batch.block_table[group.number].block_size)

    def metadata(self) -> Any:
        return self.prepared

    def inputs(self) -> Inputs:
        """Its rows move when the batch is condensed, so they say nothing of who left an entry."""
        runner, batch, size = self.engine, self.engine.input_batch, len(self.writes[0])
        count = batch.num_reqs
        return Inputs(
            batch.req_ids,
            runner.input_ids.gpu[:size],
            runner.positions[:size],
            runner.query_start_loc.gpu,
            runner.seq_lens,
            lambda: runner.optimistic_seq_lens_cpu.numpy()[:count],
            [table.get_device_tensor(count) for table in batch.block_table.block_tables],
            [],
            None,
        )
