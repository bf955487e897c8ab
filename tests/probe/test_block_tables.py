"""Reading block tables on the device, with an attention backend's copies laid over the scheduler's."""

import itertools
import random

import numpy as np
import pytest
import torch

from kvforensics.events.raw_step import UnknownLayout
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import NO_INDEX, PagedBlockTable, RaggedBlockTable
from kvforensics.probe.cache.pool import KVPool
from kvforensics.probe.device import kernel_args
from kvforensics.probe.device.torch_ops import TorchOps
from tests.probe.conftest import INTERPRETED

ROOM = 16


def diffed(ops, tables, rows, shadow, fresh=1, is_repeat=False):
    """The buffer's columns and copied inputs, and the sorted log."""
    words = shadow.new_zeros(kernel_args.ARG_WORDS + 16 * rows, dtype=torch.int64)
    log = torch.zeros(rows * ROOM + 1, dtype=torch.int64, pin_memory=shadow.is_cuda)
    job = kernel_args.DiffTablesJob(
        tables,
        tables.seq_lens,
        tables.query_start_loc,
        np.full(rows, ROOM),
        ROOM,
        words,
        0,
        shadow,
        log,
        is_repeat=is_repeat,
    )
    args = kernel_args.pack_args(job, rows * ROOM)
    args += [0] * (kernel_args.ARG_WORDS - len(args)) + [*range(1, rows * ROOM, ROOM), *[ROOM] * rows, *[fresh] * rows]
    words[: len(args)] = torch.tensor(args)
    ops.diff_tables(job)
    words = words.tolist()
    logged = sorted(log[: words[kernel_args.LOG_COUNT]].tolist())
    return words[kernel_args.ARG_WORDS :], logged, words[kernel_args.OUTGROWN]


@pytest.fixture
def laid(memory):
    def tensor(values):
        return torch.tensor(values, device=memory.device)

    def lay(block_table, prefixes, lengths):
        bounds = tensor([0, *itertools.accumulate(np.subtract(lengths, prefixes).tolist())])
        rows = PagedBlockTable(tensor(range(100, 112)).view(2, 6), 1)
        shadow = tensor([0] * 64).int()
        tables = AttentionMetadata(
            KVPool("kv", 1, 1, 1), None, rows, tensor(lengths), bounds, backend_tables=[block_table(tensor)]
        )
        places, _, _, firsts, stops = np.reshape(diffed(memory.ops, tables, 2, shadow)[0][:10], (5, 2))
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
        self.device = device
        self.rng = random.Random(seed)

    def vector(self, length=None):
        rng = self.rng
        dtype = self.rng.choice([torch.int32, torch.int64])
        wild = [-1, -99, 500, 2**31 - 1]
        if dtype == torch.int64:
            wild += [1 << 40, -(1 << 40)]
        stride = rng.choice([1, 1, 2])
        length = rng.choice([0, 2, 3, 4, 4, 4]) if length is None else length
        values = [rng.choice(wild) if rng.random() < 0.05 else rng.randrange(14) for _ in range(length * stride)]
        return torch.tensor(values, dtype=dtype, device=self.device)[::stride]

    def block_table(self):
        rng = self.rng
        if rng.random() < 0.5:
            return PagedBlockTable(self.vector(18).view(3, 6), rng.choice([1, 2, 3]), rng.choice([None, self.vector()]))
        tail_of = rng.choice([None, "prefix", "all", RaggedBlockTable(self.vector(), self.vector())])
        return RaggedBlockTable(self.vector().sort().values, self.vector(12), tail_of)

    def tables(self):
        rng = self.rng
        given = (
            rng.choice([None, self.vector()]),
            self.block_table(),
            self.vector(),
            self.vector(),
            rng.random() < 0.3,
        )
        overlays = [self.block_table() for _ in range(rng.randrange(3))]
        window_left = rng.choice([-1, 0, 4])
        options = {"skips_negative_slots": rng.random() < 0.5, "chunk_size": rng.choice([0, 0, 4])}
        return AttentionMetadata(None, *given, overlays, window_left, rng.choice([1, 1, 2]), **options)


@pytest.mark.slow
def test_any_tables_are_compared_as_torch_on_the_cpu_does(memory):
    sides = [(memory.ops, Garbage(memory.device, 0)), (TorchOps(), Garbage("cpu", 0))]
    shadows = [torch.zeros(64, dtype=torch.int32, device=garbage.device) for _, garbage in sides]
    for turn in range(60 if INTERPRETED else 400):
        ours, theirs = (
            diffed(ops, garbage.tables(), 3, shadow, turn % 2 == 0, turn % 4 == 2)
            for (ops, garbage), shadow in zip(sides, shadows, strict=True)
        )
        assert ours == theirs, turn
        assert shadows[0][1:].tolist() == shadows[1][1:].tolist(), turn


@pytest.mark.parametrize("mapped", [False, True])
def test_pack_rows_packs_each_row_and_stays_within_its_tensors(memory, mapped):
    table = torch.arange(3 * 5000, dtype=torch.int32, device=memory.device).view(3, 5000)
    rows = table.new_tensor([2, 0, 7, 1, 1]).long()
    lengths = table.new_tensor([4500, -9, 1, 2, 900])
    mapping = torch.arange(14_000, device=memory.device) * 2 if mapped else None
    bounds = rows.new_empty(6)
    entries = table.new_full((4600,), -5)
    longest = np.array([4600, 0, 3, 4, 902])
    memory.ops.pack_rows(kernel_args.PackRowsJob(table, rows, lengths, 2, mapping, longest, bounds, entries[:4551]))
    expected = [*range(10_000, 14_502), *[NO_INDEX] * 3, *range(5000, 5004), *range(5000, 5902)]
    if mapped:
        expected = [each * 2 if 0 <= each < 14_000 else NO_INDEX for each in expected]
    assert bounds.tolist() == [0, 4502, 4502, 4505, 4509, 5411]
    assert entries[:4550].tolist() == expected[:4550]
    assert set(entries[4551:].tolist()) == {-5}
