# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""Kernels that read an engine's block tables in place. Sizes and dtypes are run-time data, so they compile only once.

`args`, `table` and `vector` point at the arguments and descriptors that `kernel_args` lays out.
"""

import triton
import triton.language as tl

from kvforensics.events import raw_step
from kvforensics.probe.cache import block_table
from kvforensics.probe.device import kernel_args

BLOCK = tl.constexpr(1024)
_NO_INDEX = tl.constexpr(block_table.NO_INDEX)
_MAX_INDEX = tl.constexpr(block_table.MAX_INDEX)


@triton.jit
def _load(address, itemsize, length, index, stride, mask, other):
    """Every load is bounds-checked, whatever the engine's tensors hold."""
    mask = mask & (index >= 0) & (index < length)
    addresses = address + index * stride * itemsize
    if itemsize == 8:
        values = tl.load(addresses.to(tl.pointer_type(tl.int64)), mask=mask, other=other)
    else:
        values = tl.load(addresses.to(tl.pointer_type(tl.int32)), mask=mask, other=other).to(tl.int64)
    return values


@triton.jit
def _gather(vector, index, mask, other):
    address = tl.load(vector + kernel_args.ADDRESS)
    itemsize = tl.load(vector + kernel_args.ITEMSIZE)
    length = tl.load(vector + kernel_args.LENGTH)
    return _load(address, itemsize, length, index, tl.load(vector + kernel_args.STRIDE), mask, other)


@triton.jit
def _item(vector, row):
    return _gather(vector, row, row >= 0, 0)


@triton.jit
def _mask_invalid(index):
    return tl.where((index < 0) | (index > _MAX_INDEX), _NO_INDEX, index)


@triton.jit
def _extent(table, row, prefix_len, seq_len):
    """One row of `BlockTable.extents`: first, stop and origin."""
    end_mode = tl.load(table + kernel_args.END_MODE)
    end = _item(table + kernel_args.ENDS, row)
    stop = tl.where(end_mode == kernel_args.END_AT_VALUE, end, _item(table + kernel_args.ENDS, row + 1) - end)
    stop = tl.where(end_mode == kernel_args.END_AT_PREFIX, prefix_len, stop)
    stop = tl.where(end_mode == kernel_args.END_AT_SEQ_LEN, seq_len, stop)
    row_start = _item(table + kernel_args.KV_INDPTR, row)
    row_end = _item(table + kernel_args.KV_INDPTR, row + 1)
    is_ragged = tl.load(table + kernel_args.KV_INDPTR + kernel_args.ITEMSIZE) != 0
    origin = tl.where(is_ragged, row_end - stop, row * tl.load(table + kernel_args.ROW_STRIDE))
    first = tl.where(is_ragged, stop - (row_end - row_start), 0)
    return first, stop, origin


@triton.jit
def _indices(table, row, prefix_len, seq_len, positions, mask, default):
    first, stop, origin = _extent(table, row, prefix_len, seq_len)
    page_size = tl.load(table + kernel_args.PAGE_SIZE).to(tl.int32)
    pages = positions // page_size
    mask = mask & (positions >= first) & (positions < stop)
    offsets = origin + pages * tl.load(table + kernel_args.COLUMN_STRIDE)
    entries = _gather(table + kernel_args.ENTRIES, offsets, mask, _NO_INDEX)
    return tl.where(mask, _mask_invalid(entries) * page_size + (positions - pages * page_size), default)


@triton.jit
def _diff_row(args, shadow, log, row, num_reqs, is_repeat):
    # The positions [first, stop) that the request reads.
    seq_len = _item(args + kernel_args.SEQ_LENS, row)
    cumulative = tl.load(args + kernel_args.SEQ_LENS_CUMULATIVE) != 0
    seq_len = tl.where(cumulative, _item(args + kernel_args.SEQ_LENS, row + 1) - seq_len, seq_len)
    query_len = _item(args + kernel_args.QUERY_START_LOC, row + 1) - _item(args + kernel_args.QUERY_START_LOC, row)
    prefix_len = seq_len - query_len
    window_left = tl.load(args + kernel_args.WINDOW_LEFT)
    tables = args + kernel_args.FIRST_TABLE
    first = tl.where(window_left < 0, 0, tl.maximum(prefix_len - window_left, 0))
    chunk_size = tl.load(args + kernel_args.CHUNK_SIZE)
    first = tl.maximum(first, tl.maximum(prefix_len, 0) // tl.maximum(chunk_size, 1) * chunk_size)
    stop = tl.maximum(seq_len, 0)
    num_tables = tl.load(args + kernel_args.NUM_TABLES).to(tl.int32)
    for number in range(num_tables):
        table_first, table_stop, _ = _extent(tables + number * kernel_args.TABLE_WORDS, row, prefix_len, seq_len)
        first = tl.maximum(first, table_first)
        stop = tl.maximum(stop, table_stop)
    first = tl.minimum(first, stop)

    # The same as entries [begin, end) of its region in the shadow table.
    request = args + kernel_args.ARG_WORDS + row
    tokens_per_entry = tl.load(args + kernel_args.TOKENS_PER_ENTRY)
    offset = tl.load(request + raw_step.OFFSETS * num_reqs)
    capacity = tl.load(request + raw_step.CAPACITIES * num_reqs)
    is_new = tl.where(is_repeat != 0, 0, tl.load(request + raw_step.IS_NEW * num_reqs))
    end = tl.minimum((stop + tokens_per_entry - 1) // tokens_per_entry, capacity)
    begin = tl.minimum(tl.where(first < stop, first // tokens_per_entry, end), end)
    appends = tl.load(args + kernel_args.APPENDS) != 0
    appended_at = (raw_step.NUM_COLUMNS + 1) * num_reqs + 1  # the slot mapping, after query_start_loc
    if tl.program_id(1) == 0:
        tl.store(request + raw_step.FIRSTS * num_reqs, first)
        tl.store(request + raw_step.STOPS * num_reqs, stop)
        tl.store(request + raw_step.LAST_OFFSETS * num_reqs, tl.where(begin < end, offset + end - 1, 0))
        tl.store(request + raw_step.LAST_ENTRIES * num_reqs, _NO_INDEX, mask=begin == end)
        if appends:
            tl.store(request + appended_at, 0, mask=begin == end)
        tl.store(args + kernel_args.OUTGROWN, 1, mask=stop > capacity * tokens_per_entry)

    # A new region is visited whole, to set what the request does not read to UNSEEN.
    start = tl.where(is_new != 0, 0, begin).to(tl.int32) + tl.program_id(1) * BLOCK
    for block in range(start, tl.where(is_new != 0, capacity, end).to(tl.int32), tl.num_programs(1) * BLOCK):
        columns = block + tl.arange(0, BLOCK)
        positions = columns * tokens_per_entry.to(tl.int32)
        covered = (columns >= begin) & (columns < end)
        scheduled = _indices(tables, row, prefix_len, seq_len, positions, covered, _NO_INDEX)
        indices = scheduled
        for number in range(1, num_tables):
            table = tables + number * kernel_args.TABLE_WORDS
            in_backend = _indices(table, row, prefix_len, seq_len, positions, covered, scheduled)
            indices = tl.where(in_backend != scheduled, in_backend, indices)
        cleared = columns < tl.where(is_new != 0, capacity, 0)
        old = tl.load(shadow + offset + columns, mask=covered & ~cleared, other=kernel_args.UNSEEN)
        new = tl.where(covered, _mask_invalid(indices).to(tl.int32), old)
        tl.store(shadow + offset + columns, new, mask=(new != old) | cleared)

        is_last = covered & (columns == end - 1)
        request_block = request + columns * 0  # the same pointer in every lane, of which only one stores
        tl.store(request_block + raw_step.LAST_ENTRIES * num_reqs, new.to(tl.int64), mask=is_last)
        if appends:
            tl.store(request_block + appended_at, tl.maximum(new, 0).to(tl.int64), mask=is_last)
        changed = (new != old) & (~is_last | (old != kernel_args.UNSEEN) | cleared)
        num_changed = tl.sum(changed.to(tl.int32))
        if num_changed > 0:
            log_start = tl.atomic_add(args + kernel_args.LOG_COUNT, num_changed.to(tl.int64))
            log_rows = log_start + tl.cumsum(changed.to(tl.int32), 0) - 1
            records = ((offset + columns) << 32) | new.to(tl.uint32, bitcast=True).to(tl.int64)
            tl.store(log + log_rows, records, mask=changed & (log_rows < tl.load(args + kernel_args.LOG_CAPACITY)))


@triton.jit
def _copy(vector, address, target, count, zero_negatives):
    """What the vector lacks of `count` values becomes 0."""
    itemsize = tl.load(vector + kernel_args.ITEMSIZE)
    length = tl.load(vector + kernel_args.LENGTH)
    stride = tl.load(vector + kernel_args.STRIDE)
    for block in range(tl.program_id(0) * BLOCK, count.to(tl.int32), tl.num_programs(0) * BLOCK):
        index = block + tl.arange(0, BLOCK)
        values = _load(address, itemsize, length, index, stride, index < count, 0)
        tl.store(target + index, tl.where(zero_negatives != 0, tl.maximum(values, 0), values), mask=index < count)


@triton.jit
def _copy_inputs(args, positions_address, allocated_address, num_reqs):
    target = args + kernel_args.ARG_WORDS + raw_step.NUM_COLUMNS * num_reqs
    vector = args + kernel_args.QUERY_START_LOC
    _copy(vector, tl.load(vector + kernel_args.ADDRESS), target, num_reqs + 1, 0)
    target += num_reqs + 1

    vector = args + kernel_args.SLOT_MAPPING
    count = tl.load(vector + kernel_args.LENGTH)
    _copy(
        vector, tl.load(vector + kernel_args.ADDRESS), target, count, tl.load(args + kernel_args.SKIPS_NEGATIVE_SLOTS)
    )
    target += tl.where(tl.load(args + kernel_args.APPENDS) != 0, num_reqs, count)

    vector = args + kernel_args.INPUT_IDS
    count = tl.load(vector + kernel_args.LENGTH)
    _copy(vector, tl.load(vector + kernel_args.ADDRESS), target, count, 0)
    target += count

    vector = args + kernel_args.POSITIONS
    count = tl.load(vector + kernel_args.LENGTH)
    _copy(vector, positions_address, target, count, 0)
    target += count

    vector = args + kernel_args.ALLOCATED
    count = tl.load(vector + kernel_args.LENGTH) + tl.load(args + kernel_args.NUM_ZEROED)
    _copy(vector, allocated_address, target, count, 0)


@triton.jit(do_not_specialize=range(6))
def diff_tables(
    args_address: tl.int64,
    positions_address: tl.int64,
    allocated_address: tl.int64,
    is_repeat: tl.int64,
    shadow,
    log,
    LAYOUT_KEY: tl.constexpr,
):
    """The grid is (requests, programs that share one request)."""
    args = args_address.to(tl.int64).to(tl.pointer_type(tl.int64))
    num_reqs = tl.load(args + kernel_args.NUM_REQS)
    _diff_row(args, shadow, log, tl.program_id(0).to(tl.int64), num_reqs, is_repeat)
    if tl.program_id(1) == 0:
        _copy_inputs(args, positions_address.to(tl.int64), allocated_address.to(tl.int64), num_reqs)


@triton.jit(do_not_specialize=range(21))
def pack_rows(
    table: tl.int64,
    table_itemsize: tl.int64,
    table_length: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    width: tl.int64,
    rows: tl.int64,
    rows_itemsize: tl.int64,
    rows_stride: tl.int64,
    rows_length: tl.int64,
    seq_lens: tl.int64,
    seq_lens_itemsize: tl.int64,
    seq_lens_stride: tl.int64,
    seq_lens_length: tl.int64,
    extra: tl.int64,
    mapping: tl.int64,
    mapping_itemsize: tl.int64,
    mapping_length: tl.int64,
    entries: tl.int64,
    capacity: tl.int64,
    kv_indptr,
    LAYOUT_KEY: tl.constexpr,
):
    """The grid is (requests, programs that share one request). Each program sums the lengths of the rows before it."""
    row = tl.program_id(0).to(tl.int64)
    start = row * 0
    length = row * 0
    for block in range(0, tl.program_id(0) + 1, BLOCK):
        others = block + tl.arange(0, BLOCK).to(tl.int64)
        lengths = _load(seq_lens, seq_lens_itemsize, seq_lens_length, others, seq_lens_stride, others <= row, 0)
        lengths = tl.minimum(tl.maximum(lengths + extra, 0), width)
        start += tl.sum(tl.where(others < row, lengths, 0))
        length += tl.sum(tl.where(others == row, lengths, 0))
    if tl.program_id(1) == 0:
        tl.store(kv_indptr + row, start, mask=row == 0)
        tl.store(kv_indptr + row + 1, start + length)
    origin = _load(rows, rows_itemsize, rows_length, row, rows_stride, row >= 0, 0) * row_stride
    target = entries.to(tl.int64).to(tl.pointer_type(tl.int32)) + start
    for block in range(tl.program_id(1) * BLOCK, length.to(tl.int32), tl.num_programs(1) * BLOCK):
        columns = block + tl.arange(0, BLOCK).to(tl.int64)
        mask = (columns < length) & (start + columns < capacity)
        offsets = origin + columns * column_stride
        slots = _mask_invalid(_load(table, table_itemsize, table_length, offsets, 1, mask, _NO_INDEX))
        mapped = _mask_invalid(_load(mapping, mapping_itemsize, mapping_length, slots, 1, mask, _NO_INDEX))
        tl.store(target + columns, tl.where(mapping_itemsize != 0, mapped, slots).to(tl.int32), mask=mask)
