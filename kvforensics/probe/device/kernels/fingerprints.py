# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Fingerprints of chosen slots, across all layers and side caches in one launch. `hashing` defines the result."""

import triton
import triton.language as tl

from kvforensics.probe.device import pointer_table

BLOCK_SLOTS = tl.constexpr(16)  # one program reads this many slots, which share each load of the weights
# In Triton 3.4 to 3.7, a shape cannot hold a plain int from another module.
BLOCK_LOADS = tl.constexpr(pointer_table.LOADS_PER_BLOCK)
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
    indices_address: tl.int64,
    count: tl.int64,
    results_address: tl.int64,
    LOAD_BYTES: tl.constexpr,
    WORD_BYTES: tl.constexpr,
    LAYOUT_KEY: tl.constexpr,
):
    """The grid is (blocks of slots, shares of the chunks). The sum wraps around, so its order does not matter."""
    rows = tl.program_id(0) * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS)
    index = tl.load(indices_address.to(tl.int64).to(tl.pointer_type(tl.int64)) + rows, mask=rows < count, other=-1)
    valid = (index >= 0) & (index < tl.load(table + pointer_table.NUM_INDICES))
    page_size = tl.load(table + pointer_table.PAGE_SIZE)
    pages = index // page_size
    offsets = (index % page_size).to(tl.int32)  # a 64-bit division is slow
    flip = tl.load(table + pointer_table.NAN_FLIP).to(tl.int32)
    magnitude = tl.load(table + pointer_table.NAN_MAGNITUDE).to(tl.int32)
    carry = tl.load(table + pointer_table.NAN_CARRY).to(tl.int32)
    signs = tl.load(table + pointer_table.NAN_SIGNS).to(tl.int32)
    any_sign = tl.load(table + pointer_table.NAN_ANY_SIGN).to(tl.int32)

    totals = tl.zeros((BLOCK_SLOTS, BLOCK_LOADS), tl.int64)
    nans = tl.zeros((BLOCK_SLOTS, BLOCK_LOADS), tl.int32)
    for number in range(tl.program_id(1), tl.load(table + pointer_table.NUM_CHUNKS).to(tl.int32), tl.num_programs(1)):
        chunk = table + pointer_table.HEADER_WORDS + number * pointer_table.CHUNK_WORDS
        starts = tl.load(chunk + pointer_table.ADDRESS) + pages * tl.load(chunk + pointer_table.PAGE_STRIDE)
        tokens_per_row = tl.load(chunk + pointer_table.TOKENS_PER_ROW).to(tl.int32)
        has_row = valid & ((offsets + 1) % tokens_per_row == 0)
        starts += (offsets // tokens_per_row).to(tl.int64) * tl.load(chunk + pointer_table.TOKEN_STRIDE)
        chunk_bytes = tl.load(chunk + pointer_table.NUM_BYTES).to(tl.int32)
        for block in range(0, chunk_bytes, BLOCK_LOADS * LOAD_BYTES):
            columns = block + tl.arange(0, BLOCK_LOADS) * LOAD_BYTES
            in_chunk = columns < chunk_bytes
            slot_byte = tl.load(chunk + pointer_table.BYTE_OFFSET) + columns
            addresses = starts[:, None] + columns[None, :]
            mask = has_row[:, None] & in_chunk[None, :]
            if LOAD_BYTES == 4:
                bits = tl.load(addresses.to(tl.pointer_type(tl.int32)), mask=mask, other=0)
            elif LOAD_BYTES == 2:
                bits = tl.load(addresses.to(tl.pointer_type(tl.int16)), mask=mask, other=0).to(tl.int32)
            else:
                bits = tl.load(addresses.to(tl.pointer_type(tl.int8)), mask=mask, other=0).to(tl.int32)
            if WORD_BYTES == 1:
                for byte in tl.static_range(LOAD_BYTES):
                    weight = _weight(weights, factors, slot_byte + byte, in_chunk)
                    totals += ((bits >> 8 * byte) & 255).to(tl.int64) * weight[None, :]
            else:
                value = bits
                weight = _weight(weights, factors, slot_byte >> 2, in_chunk)
                if LOAD_BYTES < 4:  # a load is part of a word, and only the top part carries the sign
                    is_top = (slot_byte & 3) + LOAD_BYTES == 4
                    value = tl.where(is_top[None, :], bits, bits & ((1 << 8 * LOAD_BYTES) - 1))
                    weight = weight << (slot_byte & 3) * 8
                totals += value.to(tl.int64) * weight[None, :]
            flipped = bits ^ flip
            nans |= ((flipped & magnitude) + carry) & (flipped | any_sign) & signs

    results = results_address.to(tl.int64).to(tl.pointer_type(tl.int64)) + rows
    tl.atomic_add(results, tl.sum(totals, 1), mask=valid, sem="relaxed")
    tl.store(results + count, 1, mask=valid & (tl.max((nans != 0).to(tl.int32), 1) != 0))
