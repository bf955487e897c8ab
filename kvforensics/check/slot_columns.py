"""The memory of the per-slot columns that the compiled loops work on.

Most columns have the same value in all slots of a page, such as its owner. The compiled loops then store that value
once, as the page's summary, and leave the slots' own entries stale. This spares most of a long check's memory traffic.
"""

from typing import NamedTuple

import numpy as np

from kvforensics.events.runs import Array

# The columns that can have summaries. They are numpy integers, as Numba compiles a function anew for each plain one.
COMPUTED, REPLACED, FINGERPRINTED, ALLOCATED, RELEASED = np.arange(5)
WRITER, POSITION, TAINT, COPIED_FOR, OWNER, OTHER_CLAIMS, RELEASED_BY = np.arange(5, 12)
WRITE_KIND, MARKS = np.arange(12, 14)
FIRST_INT32 = int(WRITER)
FIRST_UINT8 = int(WRITE_KIND)
COLUMN_COUNT = int(MARKS) + 1

_MIN_PAGE_BITS = 4
_MAX_PAGE_BITS = 6
_CACHE_LINE_BYTES = 64


class SlotColumns(NamedTuple):
    """Columns of one type share an array, as each array adds to the cost of calling a compiled loop."""

    context: Array
    fingerprint: Array
    int64s: Array  # by column and slot
    int32s: Array
    uint8s: Array
    page_bits: int  # a page here has 2 ** page_bits slots
    summaries: Array  # by page and column. Of POSITION it is the first slot's, and the others count up from it
    states: Array  # by page: bit `column` says that it has a summary, and bit `16 + column` that it is in `listed`
    listed: Array  # by column, the pages that may have a summary
    listed_counts: Array

    @classmethod
    def zeros(cls, size: int, engine_page: int) -> "SlotColumns":
        alignment_bits = (engine_page & -engine_page).bit_length() - 1
        # An engine with tiny pages still allocates most prompts in long runs.
        page_bits = min(alignment_bits, _MAX_PAGE_BITS) if alignment_bits >= _MIN_PAGE_BITS else _MAX_PAGE_BITS
        pages = (size >> page_bits) + 1
        padded = pages << page_bits
        context, fingerprint = _aligned_zeros(2, padded, np.uint64)
        return cls(
            context=context[:size],
            fingerprint=fingerprint[:size],
            int64s=_aligned_zeros(FIRST_INT32, padded, np.int64),
            int32s=_aligned_zeros(FIRST_UINT8 - FIRST_INT32, padded, np.int32),
            uint8s=_aligned_zeros(COLUMN_COUNT - FIRST_UINT8, padded, np.uint8),
            page_bits=page_bits,
            summaries=_aligned_zeros(pages, 16, np.int64),
            states=np.zeros(pages, np.uint32),
            listed=np.zeros((COLUMN_COUNT, pages), np.int32),
            listed_counts=np.zeros(COLUMN_COUNT, np.int64),
        )

    def by_column(self) -> list[Array]:
        """Each column's entries, of which those in pages with a summary are stale."""
        return [column[: len(self.context)] for column in (*self.int64s, *self.int32s, *self.uint8s)]


def _aligned_zeros(rows: int, length: int, dtype: type) -> Array:
    """It starts on a cache line, so that a page takes as few as it can."""
    size = rows * length * np.dtype(dtype).itemsize
    memory = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES
    return memory[start : start + size].view(dtype).reshape(rows, length)
