"""Kernel tables whose rows are not the step's requests, without an engine."""

import pytest
import torch

from kvforensics.engines.sglang.local_attention import LocalTables
from kvforensics.engines.sglang.prefill_cp import with_all_requests
from kvforensics.probe.cache.block_table import PagedBlockTable
from kvforensics.probe.ranks import Rank


def slots_read(table, prefix_lens, seq_lens):
    """For each request, its slots by position."""
    firsts, stops, origins = table.extents(torch.tensor(prefix_lens), torch.tensor(seq_lens))
    return [
        {position: int(table.indices(origin[None], torch.tensor([position]))) for position in range(first, stop)}
        for first, stop, origin in zip(firsts, stops, origins, strict=True)
    ]


@pytest.mark.parametrize(("last_length", "past_the_end"), [(1, {}), (2, {9: 61})])
def test_chunks_become_positions_by_the_kernels_own_lengths(last_length, past_the_end):
    """In chunks of 4 and pages of 2, one request computes positions 3 to 5, and another position 8."""
    pages = torch.tensor([[5, 9], [7, 0], [30, 0]], dtype=torch.int32)
    local = LocalTables(pages, torch.tensor([4, 2, last_length]), torch.tensor([0, 1, 3, 4]), 2, 4)
    table = local.by_request(torch.tensor([0, 3, 4]), torch.tensor([3, 8]))
    assert slots_read(table, [3, 8], [6, 9]) == [{0: 10, 1: 11, 2: 18, 3: 19, 4: 14, 5: 15}, {8: 60} | past_the_end]


def test_requests_with_no_token_on_a_rank_have_no_entries_there():
    """Rank 1 of 4 has tokens 1 and 5 of the step, which are the second request's and the fourth's."""
    rank = Rank("kv", "server", None, 0, 1, context_rank=1, context_ranks=4)
    own_rows = PagedBlockTable(torch.tensor([[20, 21], [40, 0]]), 1, torch.tensor([2, 1]))
    table = with_all_requests(own_rows, [1, 2, 2, 1], rank)
    assert slots_read(table, [0] * 4, [1, 2, 2, 1]) == [{}, {0: 20, 1: 21}, {}, {0: 40}]
