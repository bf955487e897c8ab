"""Torch in place of the Triton kernels that vLLM runs for each request at each step: interpreted, they take seconds.

They cover one cache group, greedy sampling and no drafts.
"""

from typing import Any

import torch
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.worker.gpu import block_table, model_runner
from vllm.v1.worker.gpu.sample import sampler

from benchmarks.stubbed.meter import UNCOUNTED, meter


def prepare_prefill_inputs(tokens, upcoming, rows, query_start_loc, all_tokens, prompts, computed):
    for index in (computed[rows] < prompts[rows]).nonzero().flatten().tolist():
        row = rows[index]
        start = query_start_loc[index]
        stop = query_start_loc[index + 1]
        tokens[start:stop] = all_tokens[row, computed[row] :][: stop - start]


def prepare_pos_seq_lens(rows, query_start_loc, computed, positions, seq_lens):
    counts = query_start_loc[: len(rows) + 1].diff()
    seq_lens.zero_()[: len(rows)] = computed[rows] + counts
    firsts = (computed[rows] - query_start_loc[: len(rows)]).repeat_interleave(counts)
    positions[: len(firsts)] = firsts + torch.arange(len(firsts))


def combine_sampled_and_draft_tokens(tokens, rows, sampled, query_start_loc, seq_lens, prompts, *_):
    lasts = query_start_loc[1 : len(rows) + 1].long() - 1
    decoding = seq_lens[: len(rows)] > prompts[rows]
    tokens[lasts[decoding]] = sampled.flatten()[rows[decoding]].to(tokens.dtype)
    return lasts


def post_update(rows, computed, last_sampled, bins, sampled, counts, rejected, query_start_loc, *_):
    last_sampled.view(-1)[rows] = sampled[:, 0].to(last_sampled.dtype)
    computed[rows] += query_start_loc[: len(rows) + 1].diff()


def get_num_sampled_and_rejected(counts, seq_lens, logits, rows, prompts):
    return torch.where(seq_lens[: len(rows)] >= prompts[rows], counts, 0), torch.zeros_like(counts)


def gumbel_sample(logits, *_, **__):
    return logits.argmax(1)


def gather_block_tables(self, rows, num_reqs_padded, *_, **__):
    [source] = self.block_tables
    [table] = self.input_block_tables
    width = int(self.num_blocks.np.max())
    table[: len(rows), :width] = source.gpu[:, :width].index_select(0, rows)
    return (table[:num_reqs_padded],)


def compute_slot_mappings(self, rows, query_start_loc, positions, num_tokens_padded):
    rows = rows.repeat_interleave(query_start_loc[: len(rows) + 1].diff())
    [source] = self.block_tables
    [page] = self.block_sizes
    positions = positions[: len(rows)]
    self.slot_mappings.fill_(-1)[0, : len(rows)] = source.gpu[rows, positions // page] * page + positions % page
    return self.slot_mappings[:, :num_tokens_padded]


_HOMES: dict[Any, list[Any]] = {
    model_runner: [prepare_prefill_inputs, prepare_pos_seq_lens, combine_sampled_and_draft_tokens, post_update],
    sampler: [get_num_sampled_and_rejected, gumbel_sample],
    block_table.BlockTables: [gather_block_tables, compute_slot_mappings],
}


def install() -> None:
    meter.patch(UNCOUNTED, InterpretedFunction, "run")
    for home, functions in _HOMES.items():
        for function in functions:
            setattr(home, function.__name__, meter.metered(UNCOUNTED, function))
