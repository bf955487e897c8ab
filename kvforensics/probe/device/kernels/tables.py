# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Reading an engine's tables in place. Sizes and types are data, so nothing is ever compiled a second time."""

import triton
import triton.language as tl

from kvforensics.probe.cache import block_table
from kvforensics.probe.device import kernel_args

BLOCK = tl.constexpr(1024)
_NO_INDEX, _MAX_INDEX = tl.constexpr(block_table.NO_INDEX), tl.constexpr(block_table.MAX_INDEX)


@triton.jit
def _load(address, size, length, index, stride, mask, other):
    """No load leaves the vector, whatever the engine's tensors hold."""
    mask = mask & (index >= 0) & (index < length)
    place = address + index * stride * size
    if size == 8:
        values = tl.load(place.to(tl.pointer_type(tl.int64)), mask=mask, other=other)
    else:
        values = tl.load(place.to(tl.pointer_type(tl.int32)), mask=mask, other=other).to(tl.int64)
    return values


@triton.jit
def _read(vector, index, mask, other):
    return _load(tl.load(vector), tl.load(vector + 1), tl.load(vector + 3), index, tl.load(vector + 2), mask, other)


@triton.jit
def _value(vector, row):
    return _read(vector, row, row >= 0, 0)


@triton.jit
def _checked(index):
    return tl.where((index < 0) | (index > _MAX_INDEX), _NO_INDEX, index)


@triton.jit
def _extent(listing, row, prefix, length):
    ending, end = tl.load(listing + kernel_args.ENDING), _value(listing + kernel_args.ENDS, row)
    stop = tl.where(ending == kernel_args.AT_VALUE, end, _value(listing + kernel_args.ENDS, row + 1) - end)
    stop = tl.where(ending == kernel_args.AT_LENGTH, length, tl.where(ending == kernel_args.AT_PREFIX, prefix, stop))
    start, after = _value(listing + kernel_args.STARTS, row), _value(listing + kernel_args.STARTS, row + 1)
    packed = tl.load(listing + kernel_args.STARTS + 1) != 0
    origin = tl.where(packed, after - stop, row * tl.load(listing + kernel_args.ROW_STRIDE))
    return tl.where(packed, stop - (after - start), 0), stop, origin


@triton.jit
def _indices(listing, row, prefix, length, positions, mask, otherwise):
    first, stop, origin = _extent(listing, row, prefix, length)
    page = tl.load(listing + kernel_args.PAGE).to(tl.int32)
    pages = positions // page
    mask = mask & (positions >= first) & (positions < stop)
    entries = _read(
        listing + kernel_args.ENTRIES, origin + pages * tl.load(listing + kernel_args.STRIDE), mask, _NO_INDEX
    )
    return tl.where(mask, _checked(entries) * page + (positions - pages * page), otherwise)


@triton.jit
def _compare_row(order, shadow, log, row, rows):
    length = _value(order + kernel_args.LENGTHS, row)
    length = tl.where(
        tl.load(order + kernel_args.CUMULATIVE) != 0, _value(order + kernel_args.LENGTHS, row + 1) - length, length
    )
    prefix = length - (_value(order + kernel_args.BOUNDS, row + 1) - _value(order + kernel_args.BOUNDS, row))
    window_left, listing = tl.load(order + kernel_args.LOOKBACK), order + kernel_args.FIRST_LISTING
    first, stop = tl.where(window_left < 0, 0, tl.maximum(prefix - window_left, 0)), tl.maximum(length, 0)
    count = tl.load(order + kernel_args.LISTINGS).to(tl.int32)
    for each in range(count):
        its_first, its_stop, _ = _extent(listing + each * kernel_args.LISTING, row, prefix, length)
        first, stop = tl.maximum(first, its_first), tl.maximum(stop, its_stop)
    first = tl.minimum(first, stop)

    column, unit = order + kernel_args.WORDS + row, tl.load(order + kernel_args.UNIT)
    place, room = tl.load(column + kernel_args.PLACES * rows), tl.load(column + kernel_args.ROOMS * rows)
    fresh = tl.load(column + kernel_args.FRESH * rows)
    end = tl.minimum((stop + unit - 1) // unit, room)
    begin = tl.minimum(tl.where(first < stop, first // unit, end), end)
    if tl.program_id(1) == 0:
        tl.store(column + kernel_args.FIRSTS * rows, first)
        tl.store(column + kernel_args.STOPS * rows, stop)
        tl.store(column + kernel_args.NEWEST_PLACES * rows, tl.where(begin < end, place + end - 1, 0))
        tl.store(column + kernel_args.NEWEST * rows, _NO_INDEX, mask=begin == end)

    start = tl.where(fresh != 0, 0, begin).to(tl.int32) + tl.program_id(1) * BLOCK
    for block in range(start, tl.where(fresh != 0, room, end).to(tl.int32), tl.num_programs(1) * BLOCK):
        columns = block + tl.arange(0, BLOCK)
        positions, covered = columns * unit.to(tl.int32), (columns >= begin) & (columns < end)
        scheduled = _indices(listing, row, prefix, length, positions, covered, _NO_INDEX)
        indices = scheduled
        for each in range(1, count):
            own = _indices(listing + each * kernel_args.LISTING, row, prefix, length, positions, covered, scheduled)
            indices = tl.where(own != scheduled, own, indices)
        cleared = columns < room * fresh
        old = tl.load(shadow + place + columns, mask=covered & ~cleared, other=kernel_args.UNSEEN)
        new = tl.where(covered, _checked(indices).to(tl.int32), old)
        tl.store(shadow + place + columns, new, mask=(new != old) | cleared)

        is_last, here = covered & (columns == end - 1), column + columns * 0
        tl.store(here + kernel_args.NEWEST * rows, new.to(tl.int64), mask=is_last)
        if tl.load(order + kernel_args.APPENDS) != 0:
            tl.store(here + (kernel_args.COLUMNS + 1) * rows + 1, tl.maximum(new, 0).to(tl.int64), mask=is_last)
        changed = (new != old) & (~is_last | (old != kernel_args.UNSEEN) | cleared)
        changes = tl.sum(changed.to(tl.int32))
        if changes > 0:
            lines = (
                tl.atomic_add(order + kernel_args.LOGGED, changes.to(tl.int64)) + tl.cumsum(changed.to(tl.int32), 0) - 1
            )
            records = ((place + columns) << 32) | new.to(tl.uint32, bitcast=True).to(tl.int64)
            tl.store(log + lines, records, mask=changed & (lines < tl.load(order + kernel_args.LOG_ROOM)))


@triton.jit
def _copy(vector, target, count, floored):
    for block in range(tl.program_id(0) * BLOCK, count.to(tl.int32), tl.num_programs(0) * BLOCK):
        index = block + tl.arange(0, BLOCK)
        values = _read(vector, index, index < count, 0)
        tl.store(target + index, values - tl.minimum(values, 0) * floored, mask=index < count)


@triton.jit(do_not_specialize=range(3))
def compare(address: tl.int64, shadow, log, LAYOUT: tl.constexpr):
    """The grid has a row for each request, and as many columns as share the work on one."""
    order = address.to(tl.int64).to(tl.pointer_type(tl.int64))
    rows = tl.load(order + kernel_args.ROWS)
    _compare_row(order, shadow, log, tl.program_id(0).to(tl.int64), rows)
    if tl.program_id(1) == 0:
        target = order + kernel_args.WORDS + kernel_args.COLUMNS * rows
        _copy(order + kernel_args.BOUNDS, target, rows + 1, 0)
        target += rows + 1
        writes, tokens = tl.load(order + kernel_args.WRITES + 3), tl.load(order + kernel_args.TOKENS + 3)
        _copy(order + kernel_args.WRITES, target, writes, tl.load(order + kernel_args.SKIPS))
        target += writes + rows * tl.load(order + kernel_args.APPENDS)
        _copy(order + kernel_args.TOKENS, target, tokens, 0)
        _copy(order + kernel_args.POSITIONS, target + tokens, tl.load(order + kernel_args.POSITIONS + 3), 0)


@triton.jit(do_not_specialize=range(21))
def stage(
    table: tl.int64,
    table_size: tl.int64,
    table_length: tl.int64,
    row_stride: tl.int64,
    stride: tl.int64,
    width: tl.int64,
    rows: tl.int64,
    rows_size: tl.int64,
    rows_stride: tl.int64,
    rows_length: tl.int64,
    lengths: tl.int64,
    lengths_size: tl.int64,
    lengths_stride: tl.int64,
    lengths_length: tl.int64,
    extra: tl.int64,
    mapping: tl.int64,
    mapping_size: tl.int64,
    mapping_length: tl.int64,
    entries: tl.int64,
    room: tl.int64,
    bounds,
    LAYOUT: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    start, length = row * 0, row * 0
    for block in range(0, tl.program_id(0) + 1, BLOCK):
        others = block + tl.arange(0, BLOCK).to(tl.int64)
        counts = _load(lengths, lengths_size, lengths_length, others, lengths_stride, others <= row, 0)
        counts = tl.minimum(tl.maximum(counts + extra, 0), width)
        start += tl.sum(tl.where(others < row, counts, 0))
        length += tl.sum(tl.where(others == row, counts, 0))
    if tl.program_id(1) == 0:
        tl.store(bounds + row, start, mask=row == 0)
        tl.store(bounds + row + 1, start + length)
    origin = _load(rows, rows_size, rows_length, row, rows_stride, row >= 0, 0) * row_stride
    target = entries.to(tl.int64).to(tl.pointer_type(tl.int32)) + start
    for block in range(tl.program_id(1) * BLOCK, length.to(tl.int32), tl.num_programs(1) * BLOCK):
        columns = block + tl.arange(0, BLOCK).to(tl.int64)
        mask = (columns < length) & (start + columns < room)
        slots = _checked(_load(table, table_size, table_length, origin + columns * stride, 1, mask, _NO_INDEX))
        mapped = _checked(_load(mapping, mapping_size, mapping_length, slots, 1, mask, _NO_INDEX))
        tl.store(target + columns, tl.where(mapping_size != 0, mapped, slots).to(tl.int32), mask=mask)
