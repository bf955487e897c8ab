"""The probe's tensor work, on the CPU and on a GPU where there is one."""

import itertools
import random

import numpy as np
import pytest
import torch

from kvforensics.probe.hashing import Hasher
from kvforensics.probe.landing import Landing
from kvforensics.probe.pool import Pool
from kvforensics.probe.tables import Comparison, Tables


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def test_every_entry_of_every_table_is_compared_at_every_step(device):
    chance, pool, comparison = random.Random(0), Pool("kv", 1000, 1, 1), Comparison()
    tables, order, names = {}, [], itertools.count()
    for step in range(300):
        previous = order
        order = [name for name in order if chance.random() < 0.9] + [next(names) for _ in range(chance.randint(1, 2))]
        chance.shuffle(order)
        edited = {name for name in order if name in tables and chance.random() < 0.3}
        for name in edited:
            tables[name][chance.randrange(len(tables[name]))] += 1
        for name in order:
            tables.setdefault(name, []).extend(chance.choices(range(900), k=chance.randint(1, 3)))
        stops = torch.tensor([len(tables[name]) for name in order], device=device)
        entries = torch.tensor([slot for name in order for slot in tables[name]], device=device)
        rows = np.array([previous.index(name) if name in previous else -1 for name in order])
        changed = comparison.changed(Tables(pool, entries, entries, stops.cumsum(0) - stops, stops * 0, stops), rows)
        flagged = {name for name, flag in zip(order, changed.tolist(), strict=True) if flag and name in previous}
        assert flagged == edited, f"step {step}"


def test_a_paged_window_is_compared_from_its_first_page_on(device):
    pool, comparison = Pool("kv", 1000, 4, 4), Comparison()

    def changed(first, *rows):
        firsts, stops = torch.tensor([first, 0], device=device), torch.tensor([15, 15], device=device)
        entries, starts = torch.tensor(rows, device=device).flatten() * 4, torch.tensor([first // 4, 4], device=device)
        return comparison.changed(Tables(pool, entries, entries, starts, firsts, stops, paged=True), None).tolist()

    changed(5, [1, 2, 3, 4], [5, 6, 7, 8])
    assert changed(9, [0, 0, 3, 4], [5, 6, 7, 8]) == [False, False]
    assert changed(9, [0, 0, 9, 4], [5, 6, 7, 8]) == [True, False]
    assert changed(9, [0, 0, 9, 4], [9, 6, 7, 8]) == [False, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_any_one_bit_changes_a_fingerprint_and_a_copy_keeps_it(device, dtype):
    row = torch.randn(3, 2, 4).to(dtype).view(torch.uint8).flatten()
    rows = row.repeat(len(row) * 8 + 2, 1)
    for bit in range(len(row) * 8):
        rows[bit + 2, bit // 8] ^= 1 << bit % 8
    sums, _ = Hasher(rows.view(dtype).to(device), "seed").fingerprints(torch.arange(len(rows), device=device))
    assert sums[0] == sums[1]
    assert len(set(sums.tolist())) == len(rows) - 1


def test_fingerprinting_leaves_the_engines_random_state_alone(device):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    _, nans = Hasher(torch.tensor([[0.0], [torch.nan]], device=device), "seed").fingerprints(
        torch.arange(2, device=device)
    )
    assert nans.tolist() == [False, True]
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2] == random.getstate()


def test_results_land_in_order_with_the_values_they_had_when_submitted(device):
    landing, landed, buffer = Landing(), [], torch.zeros(1, device=device)
    for _ in range(50):
        landing.submit([buffer.add_(1)], lambda values: landed.append(values.item()))
    while landing.waiting:
        landing.poll()
    assert landed == list(range(1, 51))
