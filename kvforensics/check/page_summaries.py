"""Compiled reads and writes of the columns in slot_columns.py, which take a whole page at once where they can.

Nothing here checks that slots are within the pool.
"""

from typing import Any

import numpy as np

from kvforensics.check.slot_columns import FIRST_INT32, FIRST_UINT8, POSITION, SlotColumns
from kvforensics.compiling import compiled, prefetch
from kvforensics.events.runs import Array

Column = np.int64
_LISTED = 1 << 16
_RUNS_AHEAD = 4
_DIGESTS_A_LINE = 8
_MAX_PREFETCHED_SLOTS = 64  # the processor itself follows a longer run

_helper = compiled(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


@_helper
def span(start: int, stop: int) -> Any:
    """Unsigned indices: the compiler need not allow for negative ones, and can vectorise."""
    return range(np.uint64(start), np.uint64(stop))


@_helper
def prefetch_run(digests: Array, runs: Array, index: int) -> None:
    """Call it for each run in turn. Runs lie far apart, so each would else begin with a wait for memory."""
    if index + _RUNS_AHEAD < len(runs):
        start = runs[index + _RUNS_AHEAD, 0]
        for slot in range(start, min(runs[index + _RUNS_AHEAD, 1], start + _MAX_PREFETCHED_SLOTS), _DIGESTS_A_LINE):
            prefetch(digests, slot)


@compiled()
def prefetch_summaries(pool: SlotColumns, runs: Array) -> None:
    width = pool.summaries.shape[1]
    for index in range(len(runs)):
        first = (runs[index, 0] >> pool.page_bits) * width
        prefetch(pool.summaries, first)
        prefetch(pool.summaries, first + width - 1)


@_helper
def _piece_stop(pool: SlotColumns, start: int, stop: int) -> int:
    """The end of a run's part in one page."""
    return min(stop, ((start >> pool.page_bits) + 1) << pool.page_bits)


@_helper
def _load(pool: SlotColumns, column: Column, slot: Any) -> Any:
    if column < FIRST_INT32:
        return pool.int64s[column, slot]
    if column < FIRST_UINT8:
        return np.int64(pool.int32s[column - FIRST_INT32, slot])
    return np.int64(pool.uint8s[column - FIRST_UINT8, slot])


@_helper
def _store(pool: SlotColumns, column: Column, slot: Any, value: Any) -> None:
    if column < FIRST_INT32:
        pool.int64s[column, slot] = value
    elif column < FIRST_UINT8:
        pool.int32s[column - FIRST_INT32, slot] = value
    else:
        pool.uint8s[column - FIRST_UINT8, slot] = value


@_helper
def _step(column: Column) -> int:
    """The difference between neighbouring slots of a page with a summary."""
    return 1 if column == POSITION else 0


@_helper
def _has_summary(pool: SlotColumns, column: Column, slot: int) -> bool:
    return bool(pool.states[slot >> pool.page_bits] & (1 << column))


@_helper
def _from_summary(pool: SlotColumns, column: Column, slot: int) -> Any:
    page = slot >> pool.page_bits
    return pool.summaries[page, column] + _step(column) * (slot - (page << pool.page_bits))


@_helper
def _summarize(pool: SlotColumns, column: Column, page: int, value: Any) -> None:
    if not pool.states[page] & (_LISTED << column):
        pool.listed[column, pool.listed_counts[column]] = page
        pool.listed_counts[column] += 1
    pool.states[page] |= (_LISTED | 1) << column
    pool.summaries[page, column] = value


@compiled()
def _expand_summary(pool: SlotColumns, column: Column, page: int) -> None:
    value = pool.summaries[page, column]
    for slot in span(page << pool.page_bits, (page + 1) << pool.page_bits):
        _store(pool, column, slot, value)
        value += _step(column)
    pool.states[page] &= ~(1 << column)


@compiled()
def expand_summaries(pool: SlotColumns, column: Column) -> None:
    """Bring all of a column's entries up to date, for code that knows no summaries."""
    for page in pool.listed[column, : pool.listed_counts[column]]:
        if pool.states[page] & (1 << column):
            _expand_summary(pool, column, np.int64(page))  # type: ignore[arg-type]
        pool.states[page] &= ~(_LISTED << column)
    pool.listed_counts[column] = 0


@_helper
def get(pool: SlotColumns, column: Column, slot: int) -> Any:
    return _from_summary(pool, column, slot) if _has_summary(pool, column, slot) else _load(pool, column, slot)


@_helper
def put_one(pool: SlotColumns, column: Column, slot: int, value: Any) -> None:
    if _has_summary(pool, column, slot):
        if _from_summary(pool, column, slot) == value:
            return
        _expand_summary(pool, column, slot >> pool.page_bits)
    _store(pool, column, slot, value)


@compiled()
def replace(pool: SlotColumns, column: Column, runs: Array, old: Any, new: Any) -> int:
    """Set the leading runs in which every slot has the old value, and return how many they are. Not for POSITION."""
    page_size = 1 << pool.page_bits
    for index in range(len(runs)):
        start = runs[index, 0]
        size = runs[index, 1] - start
        if size == page_size and not start & (page_size - 1) and _has_summary(pool, column, start):
            if _from_summary(pool, column, start) != old:
                return index
            pool.summaries[start >> pool.page_bits, column] = new
        elif size == 1:
            if get(pool, column, start) != old:
                return index
            put_one(pool, column, start, new)
        elif count_equal(pool, column, runs[index : index + 1], old) == size:
            put(pool, column, runs[index : index + 1], new)
        else:
            return index
    return len(runs)


@compiled()
def put(pool: SlotColumns, column: Column, runs: Array, value: Any) -> None:
    """Positions count up from `value`."""
    for index in range(len(runs)):
        start = runs[index, 0]
        while start < runs[index, 1]:
            stop = _piece_stop(pool, start, runs[index, 1])
            if stop - start == 1 << pool.page_bits:
                _summarize(pool, column, start >> pool.page_bits, value)
                value += _step(column) * (stop - start)
            else:
                if _has_summary(pool, column, start):
                    _expand_summary(pool, column, start >> pool.page_bits)
                for slot in span(start, stop):
                    _store(pool, column, slot, value)
                    value += _step(column)
            start = stop


@compiled()
def add(pool: SlotColumns, column: Column, runs: Array, amount: Any) -> None:
    for index in range(len(runs)):
        start = runs[index, 0]
        while start < runs[index, 1]:
            stop = _piece_stop(pool, start, runs[index, 1])
            if stop - start == 1 << pool.page_bits and _has_summary(pool, column, start):
                pool.summaries[start >> pool.page_bits, column] += amount
            else:
                for slot in range(start, stop):
                    put_one(pool, column, slot, get(pool, column, slot) + amount)
            start = stop


@compiled()
def count_equal(pool: SlotColumns, column: Column, runs: Array, value: Any) -> int:
    """How many of the slots have this value. Not for POSITION."""
    equal = 0
    for index in range(len(runs)):
        start = runs[index, 0]
        while start < runs[index, 1]:
            stop = _piece_stop(pool, start, runs[index, 1])
            if not _has_summary(pool, column, start):
                for slot in span(start, stop):
                    equal += _load(pool, column, slot) == value
            elif _from_summary(pool, column, start) == value:
                equal += stop - start
            start = stop
    return equal


@compiled()
def next_other(pool: SlotColumns, column: Column, runs: Array, index: Any, value: Any) -> Any:
    """The first run from `index` on in which a slot has another value, or the number of runs. Not for POSITION."""
    while index < len(runs):
        start = runs[index, 0]
        while start < runs[index, 1]:
            if get(pool, column, start) != value:
                return index
            start = _piece_stop(pool, start, runs[index, 1]) if _has_summary(pool, column, start) else start + 1
        index += 1
    return index


@compiled()
def gather(pool: SlotColumns, column: Column, runs: Array, values: Array) -> None:
    """`values` must have room for all the slots."""
    step = _step(column)
    done = 0
    for index in range(len(runs)):
        start = runs[index, 0]
        while start < runs[index, 1]:
            stop = _piece_stop(pool, start, runs[index, 1])
            piece = values[done : done + stop - start]
            if _has_summary(pool, column, start):
                value = _from_summary(pool, column, start)
                for offset in range(len(piece)):
                    piece[offset] = value + step * offset
            else:
                for offset in span(0, len(piece)):
                    piece[offset] = _load(pool, column, np.uint64(start) + offset)
            done += stop - start
            start = stop


@compiled()
def scatter(pool: SlotColumns, column: Column, runs: Array, values: Array) -> None:
    """`values` must have one for each slot."""
    step = _step(column)
    done = 0
    for index in range(len(runs)):
        start = runs[index, 0]
        while start < runs[index, 1]:
            stop = _piece_stop(pool, start, runs[index, 1])
            piece = values[done : done + stop - start]
            differences = 0
            for offset in range(len(piece)):
                differences |= piece[offset] ^ (piece[0] + step * offset)
            if len(piece) == 1 << pool.page_bits and not differences:
                _summarize(pool, column, start >> pool.page_bits, np.int64(piece[0]))
            else:
                for offset in range(len(piece)):
                    put_one(pool, column, start + offset, np.int64(piece[offset]))
            done += stop - start
            start = stop
