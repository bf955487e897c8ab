"""Torch in place of the Triton kernels that vLLM runs for each request at each step: interpreted, they take seconds.

They cover one cache group, greedy sampling and no drafts.
"""

from typing import Any

import torch
from triton.runtime.interpreter import InterpretedFunction
from vllm.v1.worker.gpu import block_table, model_runner
from vllm.v1.worker.gpu.sample import sampler

from benchmarks.stubbed.meter import UNCOUNTED, meter


def prepare_prefill_inputs(tokens, upcoming, rows, bounds, all_tokens, prompts, computed):
    for index in (computed[rows] < prompts[rows]).nonzero().flatten().tolist():
        row, start, stop = rows[index], bounds[index], bounds[index + 1]
        tokens[start:stop] = all_tokens[row, computed[row] :][: stop - start]


def prepare_pos_seq_lens(rows, bounds, computed, positions, lengths):
    counts = bounds[: len(rows) + 1].diff()
    lengths.zero_()[: len(rows)] = computed[rows] + counts
    firsts = (computed[rows] - bounds[: len(rows)]).repeat_interleave(counts)
    positions[: len(firsts)] = firsts + torch.arange(len(firsts))


def combine_sampled_and_draft_tokens(tokens, rows, sampled, bounds, lengths, prompts, *_):
    lasts, decoding = bounds[1 : len(rows) + 1].long() - 1, lengths[: len(rows)] > prompts[rows]
    tokens[lasts[decoding]] = sampled.flatten()[rows[decoding]].to(tokens.dtype)
    return lasts


def post_update(rows, computed, last_sampled, bins, sampled, counts, rejected, bounds, *_):
    last_sampled.view(-1)[rows] = sampled[:, 0].to(last_sampled.dtype)
    computed[rows] += bounds[: len(rows) + 1].diff()


def get_num_sampled_and_rejected(counts, lengths, logits, rows, prompts):
    return counts * (lengths[: len(rows)] >= prompts[rows]), torch.zeros_like(counts)


def gumbel_sample(logits, *_, **__):
    return logits.argmax(1)


def gather_block_tables(self, rows, num_reqs_padded, *_, **__):
    [source], [table] = self.block_tables, self.input_block_tables
    width = int(self.num_blocks.np.max())
    table[: len(rows), :width] = source.gpu[:, :width].index_select(0, rows)
    return (table[:num_reqs_padded],)


def compute_slot_mappings(self, rows, bounds, positions, num_tokens_padded):
    rows, [source], [page] = rows.repeat_interleave(bounds[: len(rows) + 1].diff()), self.block_tables, self.block_sizes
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
