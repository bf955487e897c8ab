# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Fingerprints of chosen slots, over all layers and side caches, through a table of pointers."""

import triton
import triton.language as tl

from kvforensics.probe.device import pointer_table

SLOTS = tl.constexpr(16)  # that a program reads, so that they share each load of weights
# In Triton 3.4 to 3.7, a shape cannot hold a plain int from another module.
UNITS = tl.constexpr(pointer_table.PIECE_UNITS)
PERIOD_BITS = tl.constexpr(pointer_table.PERIOD_BITS)


@triton.jit
def _weight(weights, factors, word, mask):
    period = word >> PERIOD_BITS
    weight = tl.load(weights + (word - (period << PERIOD_BITS)), mask=mask, other=0)
    return weight * tl.load(factors + period, mask=mask, other=0)


@triton.jit(do_not_specialize=range(6))
def fingerprint(
    table,
    weights,
    factors,
    indices: tl.int64,
    count: tl.int64,
    sums: tl.int64,
    UNIT: tl.constexpr,
    WORD: tl.constexpr,
    LAYOUT: tl.constexpr,
):
    """It loads `UNIT` bytes at a time, and `WORD` bytes have a weight. The sum wraps, so its order does not matter."""
    rows = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    index = tl.load(indices.to(tl.int64).to(tl.pointer_type(tl.int64)) + rows, mask=rows < count, other=-1)
    known = (index >= 0) & (index < tl.load(table + pointer_table.LIMIT))
    page = tl.load(table + pointer_table.PAGE)
    pages, offsets = index // page, index % page
    flip, magnitude = (
        tl.load(table + pointer_table.FLIP).to(tl.int32),
        tl.load(table + pointer_table.MAGNITUDE).to(tl.int32),
    )
    carry, signs = tl.load(table + pointer_table.CARRY).to(tl.int32), tl.load(table + pointer_table.SIGNS).to(tl.int32)
    any_sign = tl.load(table + pointer_table.ANY_SIGN).to(tl.int32)

    totals = tl.zeros((SLOTS, UNITS), tl.int64)
    nans = tl.zeros((SLOTS, UNITS), tl.int32)
    for number in range(tl.program_id(1), tl.load(table + pointer_table.PIECES).to(tl.int32), tl.num_programs(1)):
        piece = table + pointer_table.HEADER + number * pointer_table.PIECE
        starts = tl.load(piece + pointer_table.ADDRESS) + pages * tl.load(piece + pointer_table.PAGE_STRIDE)
        starts += offsets * tl.load(piece + pointer_table.OFFSET_STRIDE)
        length = tl.load(piece + pointer_table.BYTES).to(tl.int32)
        for done in range(0, length, UNITS * UNIT):
            columns = done + tl.arange(0, UNITS) * UNIT
            inside, at = columns < length, tl.load(piece + pointer_table.AT) + columns
            places, mask = starts[:, None] + columns[None, :], known[:, None] & inside[None, :]
            if UNIT == 4:
                bits = tl.load(places.to(tl.pointer_type(tl.int32)), mask=mask, other=0)
            elif UNIT == 2:
                bits = tl.load(places.to(tl.pointer_type(tl.int16)), mask=mask, other=0).to(tl.int32)
            else:
                bits = tl.load(places.to(tl.pointer_type(tl.int8)), mask=mask, other=0).to(tl.int32)
            if WORD == 1:
                for byte in tl.static_range(UNIT):
                    weight = _weight(weights, factors, at + byte, inside)
                    totals += ((bits >> 8 * byte) & 255).to(tl.int64) * weight[None, :]
            else:
                value, weight = bits, _weight(weights, factors, at >> 2, inside)
                if UNIT < 4:  # only a word's top part has its sign
                    value = tl.where(((at & 3) + UNIT == 4)[None, :], bits, bits & ((1 << 8 * UNIT) - 1))
                    weight = weight << (at & 3) * 8
                totals += value.to(tl.int64) * weight[None, :]
            flipped = bits ^ flip
            nans |= ((flipped & magnitude) + carry) & (flipped | any_sign) & signs

    results = sums.to(tl.int64).to(tl.pointer_type(tl.int64)) + rows
    tl.atomic_add(results, tl.sum(totals, 1), mask=known, sem="relaxed")
    tl.store(results + count, 1, mask=known & (tl.max((nans != 0).to(tl.int32), 1) != 0))
