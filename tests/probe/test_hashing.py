"""Fingerprints are the same whoever computes them, and whatever the layout."""

import hashlib
import math
import random

import numpy as np
import pytest
import torch

from kvforensics.probe.cache.layered import LayeredKV
from kvforensics.probe.device import hashing, pointer_table
from kvforensics.probe.device.hashing import SlotHasher

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz]


def by_definition(row, period=1 << 20):
    data = row.cpu().contiguous().view(torch.uint8).numpy().tobytes()
    word = 1 if row.nbytes % 4 else 4
    words = np.frombuffer(data, "<i4" if word == 4 else "u1").tolist()
    stream = hashlib.shake_128(b"seed").digest(len(words) * 8 + 8)
    odd = [each | 1 for each in np.frombuffer(stream, "<i8").tolist()]
    factors = [1, *odd[period + 1 :]]
    return sum(each * odd[at % period] * factors[at // period] for at, each in enumerate(words))


def scattered(rng, device, dtype, shape):
    """A view with its dimensions in any order, gaps between its rows, and now and then an odd start."""
    order = list(range(len(shape)))
    if rng.random() < 0.6:
        order = rng.sample(order[:-1], len(order) - 1) + order[-1:] if rng.random() < 0.8 else order[::-1]
    padded = [shape[each] + rng.choice([0, 0, 0, 1, 4]) for each in order]
    start = rng.choice([0, 0, 1, 4])
    size = math.prod(padded)
    data = np.frombuffer(rng.randbytes((start + size) * dtype.itemsize), np.uint8)
    # Few enough NaNs that some slots have none.
    data = np.where(np.frombuffer(rng.randbytes(len(data)), np.uint8) < 40, data, data & 0xBF | 1)
    whole = torch.from_numpy(data).to(device).view(dtype)[start:].view(padded)
    return whole[tuple(slice(shape[each]) for each in order)].permute(np.argsort(order).tolist())


def layout(rng, device, dtype):
    stored = torch.uint8 if dtype.itemsize == 1 else dtype

    def parts(*leading):
        shapes = [(rng.randint(1, 3), rng.choice([1, 3, 4, 8, 82])) for _ in range(rng.randint(1, 3))]
        return [scattered(rng, device, stored, (*leading, *shape)) for shape in shapes]

    kind = rng.randrange(4)
    if kind == 0:
        return parts(24)[0].view(dtype)
    return LayeredKV([parts(24)] if kind & 1 else [], dtype, parts(6, 4) if kind & 2 else ())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [*FLOATS, torch.uint8])
def test_any_layout_gives_the_sum_that_is_defined(memory, dtype):
    rng = random.Random(str(dtype))
    for turn in range(12):
        kv = layout(rng, memory.device, dtype)
        indices = torch.tensor(rng.choices(range(24), k=rng.choice([1, 16, 19])), device=memory.device)
        hasher = SlotHasher(kv, "seed")
        digests, nans = memory.ops.fingerprints(hasher, indices)
        rows = kv[indices].flatten(1)
        assert hasher.pointers is not None
        assert [each % 2**64 for each in digests.tolist()] == [by_definition(row) % 2**64 for row in rows], turn
        assert nans.tolist() == rows.float().isnan().any(1).tolist(), turn


def test_a_large_slot_with_a_side_cache(memory):
    """GLM-5.3's: 78 layers of 656 bytes, and an indexer whose pages hold keys and then scales."""
    shapes = [(128, 656)] * 78 + [(2, 64 * 132)] * 4
    *latents, a, b, c, d = (torch.randint(256, shape, dtype=torch.uint8, device=memory.device) for shape in shapes)
    halves = [half.unflatten(1, (64, -1)) for layer in (a, b, c, d) for half in layer.split(64 * 128, 1)]
    kv = LayeredKV([latents], torch.uint8, halves)
    indices = torch.tensor([0, 63, 127], device=memory.device)
    digests, _ = memory.ops.fingerprints(SlotHasher(kv, "seed"), indices)
    assert [each % 2**64 for each in digests.tolist()] == [by_definition(row) % 2**64 for row in kv[indices]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
def test_pieces_longer_than_one_load_give_the_same_sum(memory, monkeypatch, dtype):
    monkeypatch.setattr(pointer_table, "_MAX_CHUNKS", 2)
    rng = random.Random(0)
    for width in (999, 1000):
        kv = LayeredKV([[scattered(rng, memory.device, dtype, (4, size)) for size in (width, 6)]], dtype)
        indices = torch.tensor([3, 0], device=memory.device)
        digests, _ = memory.ops.fingerprints(SlotHasher(kv, "seed"), indices)
        assert [each % 2**64 for each in digests.tolist()] == [by_definition(row) % 2**64 for row in kv[indices]]


@pytest.mark.parametrize(("dtype", "odd"), [(torch.bfloat16, 6), (torch.uint8, 6), (torch.uint8, 7)])
def test_weights_that_repeat_give_the_sum_that_is_defined(memory, monkeypatch, dtype, odd):
    """The period is made short, for Triton's interpreter. Parts end in the middle of a word and of a period."""
    if memory.device.type != "cpu":
        pytest.skip("a compiled kernel keeps its period; the next test is for it")
    monkeypatch.setattr(hashing, "PERIOD_BITS", 5)
    if hasattr(memory.ops, "working"):
        from kvforensics.probe.device.kernels import fingerprints

        monkeypatch.setattr(fingerprints, "PERIOD_BITS", fingerprints.tl.constexpr(5))
    rng = random.Random(0)
    flat = [scattered(rng, memory.device, dtype, (8, size)) for size in (odd, 301, 9)]
    kv = LayeredKV([flat], dtype, [scattered(rng, memory.device, dtype, (2, 4, 100))])
    indices = torch.tensor([7, -1, 0, 5])
    digests, nans = memory.ops.fingerprints(SlotHasher(kv, "seed"), indices)
    rows = kv[indices[indices >= 0]]
    assert [each % 2**64 for each in digests[indices >= 0].tolist()] == [by_definition(row, 32) % 2**64 for row in rows]
    assert nans[indices >= 0].tolist() == rows.float().isnan().any(1).tolist()
    assert (digests[1], nans[1]) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["cpu", "cpu-torch", "cuda-torch", "cuda-triton"], indirect=True)
def test_a_state_whose_periods_are_swapped_has_another_fingerprint(memory):
    first, second = torch.randn(2, 1 << 20, device=memory.device)
    states = torch.stack([torch.cat([first, second]), torch.cat([second, first])])
    digests, _ = memory.ops.fingerprints(SlotHasher(states, "seed"), torch.arange(2, device=memory.device))
    assert int(digests[0]) % 2**64 == by_definition(states[0]) % 2**64
    assert digests[0] != digests[1]


def test_what_a_hasher_keeps_on_the_device_does_not_grow_with_a_slot():
    layers = [torch.empty(2, 4 << 20, dtype=torch.uint8, device="meta") for _ in range(256)]
    hasher = SlotHasher(LayeredKV([layers], torch.uint8), "seed")
    assert hasher.slot_bytes == 1 << 30
    assert hasher.weights.nbytes + hasher.factors.nbytes + hasher.pointers.table.nbytes < 9 << 20


@pytest.mark.parametrize("dtype", FLOATS)
def test_exactly_the_nans_are_flagged_in_each_part_of_a_word(memory, dtype):
    size = dtype.itemsize
    tops = np.arange(256) if size == 1 else np.array([0, 0x7BFF, 0x7C00, 0x7C01, 0x7F7F, 0x7F80, 0x7F81, 0x7FFF])
    values = np.concatenate([tops, tops | 0x8000]) << 8 * size - 16 if size > 1 else tops
    values = np.append(values, 0x7F800001).astype(f"u{size}")
    rows = (values[:, None, None] * np.eye(4 // size, dtype=values.dtype)).reshape(-1, 4 // size)
    kv = torch.from_numpy(rows.view(np.uint8)).to(memory.device).view(dtype)
    _, nans = memory.ops.fingerprints(SlotHasher(kv, "seed"), torch.arange(len(kv), device=memory.device))
    assert nans.tolist() == kv.float().isnan().any(1).tolist()
    assert 0 < nans.sum() < len(nans)


def test_any_one_bit_changes_a_fingerprint_and_a_copy_keeps_it(memory):
    row = torch.randn(3, 2, 4).bfloat16().view(torch.uint8).flatten()
    rows = row.repeat(len(row) * 8 + 2, 1)
    for bit in range(len(row) * 8):
        rows[bit + 2, bit // 8] ^= 1 << bit % 8
    hasher = SlotHasher(rows.view(torch.bfloat16).to(memory.device), "seed")
    digests, _ = memory.ops.fingerprints(hasher, torch.arange(len(rows), device=memory.device))
    assert digests[0] == digests[1]
    assert len(set(digests.tolist())) == len(rows) - 1


def test_an_index_out_of_range_reads_nothing(memory):
    hasher = SlotHasher(torch.full((4, 2), torch.nan, device=memory.device), "seed")
    digests, nans = memory.ops.fingerprints(hasher, torch.tensor([-1, 3, 4, 1 << 50], device=memory.device))
    assert (digests != 0).tolist() == nans.tolist() == [0, 1, 0, 0]


def test_a_type_that_the_kernel_does_not_know_is_left_to_torch(memory):
    kv = torch.tensor([[1.0], [torch.nan]], dtype=torch.float64, device=memory.device)
    digests, nans = memory.ops.fingerprints(SlotHasher(kv, "seed"), torch.arange(2, device=memory.device))
    assert (int(digests[0]) % 2**64, nans.tolist()) == (by_definition(kv[0]) % 2**64, [0, 1])


def test_fingerprinting_leaves_the_engines_random_state_alone(memory):
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    memory.ops.fingerprints(
        SlotHasher(torch.zeros(2, 1, device=memory.device), "seed"), torch.arange(2, device=memory.device)
    )
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()
    assert before[2] == random.getstate()
