"""Kernels' tables, laid over the scheduler's."""

import itertools
import random

import numpy as np
import pytest
import torch

from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import NO_INDEX, PagedBlockTable, RaggedBlockTable
from kvforensics.probe.cache.pool import KVPool, UnknownLayout
from kvforensics.probe.device import kernel_args
from kvforensics.probe.device.torch_ops import TorchOps
from tests.probe.conftest import INTERPRETED

ROOM = 16


def compared(work, tables, rows, shadow, fresh=1):
    """The order's columns and copies, and the sorted log."""
    words = shadow.new_zeros(kernel_args.WORDS + 16 * rows, dtype=torch.int64)
    log = torch.zeros(rows * ROOM + 1, dtype=torch.int64, pin_memory=shadow.is_cuda)
    job = kernel_args.DiffTablesJob(
        tables, tables.lengths, tables.bounds, np.full(rows, ROOM), ROOM, words, 0, shadow, log
    )
    order = kernel_args.order(job, rows * ROOM)
    order += [0] * (kernel_args.WORDS - len(order)) + [*range(1, rows * ROOM, ROOM), *[ROOM] * rows, *[fresh] * rows]
    words[: len(order)] = torch.tensor(order)
    work.compare(job)
    words = words.tolist()
    return words[kernel_args.WORDS :], sorted(log[: words[kernel_args.LOGGED]].tolist())


@pytest.fixture
def laid(memory):
    def tensor(values):
        return torch.tensor(values, device=memory.device)

    def lay(listing, prefixes, lengths):
        bounds = tensor([0, *itertools.accumulate(np.subtract(lengths, prefixes).tolist())])
        rows, shadow = PagedBlockTable(tensor(range(100, 112)).view(2, 6), 1), tensor([0] * 64).int()
        tables = AttentionMetadata(
            KVPool("kv", 1, 1, 1), None, rows, tensor(lengths), bounds, overlays=[listing(tensor)]
        )
        places, _, _, firsts, stops = np.reshape(compared(memory.work, tables, 2, shadow)[0][:10], (5, 2))
        return [shadow[at + first : at + stop].tolist() for at, first, stop in zip(places, firsts, stops, strict=True)]

    return lay


def test_a_graphs_view_is_read_past_its_width_and_not_past_its_memory(laid):
    assert laid(lambda tensor: PagedBlockTable(tensor([[5, 1, 9], [2, 3, 9]])[:, :1], 2), [3, 2], [4, 3]) == [
        [10, 11, 2, 3],
        [4, 5, 6],
    ]
    assert laid(lambda tensor: PagedBlockTable(tensor([[5], [2]]), 2), [1, 2], [2, 3])[1] == [4, 5, NO_INDEX]


def test_a_kernel_that_reads_further_than_the_scheduler_meant_is_followed(laid):
    assert laid(lambda tensor: PagedBlockTable(tensor([[5, 1], [2, 3]]), 1, tensor([2, 1])), [0, 0], [1, 1]) == [
        [5, 1],
        [2],
    ]


def test_packed_prefixes_leave_the_steps_own_slots_to_the_scheduler(laid):
    assert laid(lambda tensor: RaggedBlockTable(tensor([0, 2, 2]), tensor([7, 8])), [2, 0], [3, 2]) == [
        [7, 8, 102],
        [106, 107],
    ]


def test_a_window_lists_a_tail(laid):
    window = laid(lambda tensor: RaggedBlockTable(tensor([0, 2, 3]), tensor([7, 8, 9]), "prefix"), [4, 1], [5, 2])
    assert window == [[7, 8, 104], [9, 107]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_a_table_of_another_type_never_reaches_a_kernel(laid, dtype):
    with pytest.raises(UnknownLayout):
        laid(lambda tensor: PagedBlockTable(tensor([[5], [2]]).to(dtype), 2), [0, 0], [1, 1])


class Garbage:
    """Tensors of any length, type and stride, with values that are mostly small and sometimes wild."""

    def __init__(self, device, seed):
        self.device, self.chance = device, random.Random(seed)

    def vector(self, length=None):
        chance, dtype = self.chance, self.chance.choice([torch.int32, torch.int64])
        wild = [-1, -99, 500, 2**31 - 1] + [1 << 40, -(1 << 40)] * (dtype == torch.int64)
        stride, length = chance.choice([1, 1, 2]), chance.choice([0, 2, 3, 4, 4, 4]) if length is None else length
        values = [
            chance.choice(wild) if chance.random() < 0.05 else chance.randrange(14) for _ in range(length * stride)
        ]
        return torch.tensor(values, dtype=dtype, device=self.device)[::stride]

    def listing(self):
        chance = self.chance
        if chance.random() < 0.5:
            return PagedBlockTable(
                self.vector(18).view(3, 6), chance.choice([1, 2, 3]), chance.choice([None, self.vector()])
            )
        tail_of = chance.choice([None, "prefix", "all", RaggedBlockTable(self.vector(), self.vector())])
        return RaggedBlockTable(self.vector().sort().values, self.vector(12), tail_of)

    def tables(self):
        chance = self.chance
        given = (
            chance.choice([None, self.vector()]),
            self.listing(),
            self.vector(),
            self.vector(),
            chance.random() < 0.3,
        )
        overlays, window_left = [self.listing() for _ in range(chance.randrange(3))], chance.choice([-1, 0, 4])
        return AttentionMetadata(
            None, *given, overlays, window_left, chance.choice([1, 1, 2]), skips_negative_slots=chance.random() < 0.5
        )


def test_any_tables_are_compared_as_torch_on_the_cpu_does(memory):
    sides = [(memory.work, Garbage(memory.device, 0)), (TorchOps(), Garbage("cpu", 0))]
    shadows = [torch.zeros(64, dtype=torch.int32, device=garbage.device) for _, garbage in sides]
    for turn in range(60 if INTERPRETED else 400):
        ours, theirs = (
            compared(work, garbage.tables(), 3, shadow, turn % 4 == 0)
            for (work, garbage), shadow in zip(sides, shadows, strict=True)
        )
        assert ours == theirs, turn
        assert shadows[0][1:].tolist() == shadows[1][1:].tolist(), turn


@pytest.mark.parametrize("mapped", [False, True])
def test_staging_packs_each_row_and_stays_within_its_tensors(memory, mapped):
    table = torch.arange(3 * 5000, dtype=torch.int32, device=memory.device).view(3, 5000)
    rows, lengths = table.new_tensor([2, 0, 7, 1, 1]).long(), table.new_tensor([4500, -9, 1, 2, 900])
    mapping = torch.arange(14_000, device=memory.device) * 2 if mapped else None
    bounds, entries = rows.new_empty(6), table.new_full((4600,), -5)
    longest = np.array([4600, 0, 3, 4, 902])
    memory.work.stage(kernel_args.PackRowsJob(table, rows, lengths, 2, mapping, longest, bounds, entries[:4551]))
    expected = [*range(10_000, 14_502), *[NO_INDEX] * 3, *range(5000, 5004), *range(5000, 5902)]
    if mapped:
        expected = [each * 2 if 0 <= each < 14_000 else NO_INDEX for each in expected]
    assert bounds.tolist() == [0, 4502, 4502, 4505, 4509, 5411]
    assert entries[:4550].tolist() == expected[:4550]
    assert set(entries[4551:].tolist()) == {-5}
