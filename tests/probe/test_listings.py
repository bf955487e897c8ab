"""Kernels' tables, laid over the scheduler's."""

import pytest
import torch

from kvforensics.engines.sglang.listings import Packed, Paged, overlaid
from tests.probe.test_tensors import device  # noqa: F401


@pytest.fixture
def laid(device):  # noqa: F811
    def lay(listing, prefixes, lengths):
        rows = torch.arange(100, 112, device=device).view(2, 6)
        columns = (torch.tensor(each, device=device) for each in ([0, 0], prefixes, lengths))
        entries, firsts, stops = overlaid(rows, *columns, [listing(lambda each: torch.tensor(each, device=device))])
        return [entries[row, first:stop].tolist() for row, (first, stop) in enumerate(zip(firsts, stops, strict=True))]

    return lay


def test_a_graphs_view_is_read_past_its_width_and_not_past_its_memory(laid):
    assert laid(lambda tensor: Paged(tensor([[5, 1, 9], [2, 3, 9]])[:, :1], 2), [3, 2], [4, 3]) == [
        [10, 11, 2, 3],
        [4, 5, 6],
    ]
    assert laid(lambda tensor: Paged(tensor([[5], [2]]), 2), [1, 2], [2, 3])[1] == [4, 5, -2]


def test_a_kernel_that_reads_further_than_the_scheduler_meant_is_followed(laid):
    assert laid(lambda tensor: Paged(tensor([[5, 1], [2, 3]]), 1, tensor([2, 1])), [0, 0], [1, 1]) == [[5, 1], [2]]


def test_packed_prefixes_leave_the_steps_own_slots_to_the_scheduler(laid):
    assert laid(lambda tensor: Packed(tensor([0, 2, 2]), tensor([7, 8])), [2, 0], [3, 2]) == [[7, 8, 102], [106, 107]]


def test_a_window_lists_a_tail(laid):
    window = laid(lambda tensor: Packed(tensor([0, 2, 3]), tensor([7, 8, 9]), "prefix"), [4, 1], [5, 2])
    assert window == [[7, 8, 104], [9, 107]]
