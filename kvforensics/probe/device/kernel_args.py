"""Arguments of the block-table kernels, packed as int64s in one buffer, so that a new table layout needs no recompile.

One pool's section of a step's buffer holds, in this order:

    the arguments   a header, six vector descriptors, and up to three table descriptors
    the columns     as `raw_step` lists them
    the inputs      the kernel's copies of query_start_loc, slot_mapping, input_ids, positions and allocated
    the digests     and their NaN flags, which `diff_tables` zeroes for the fingerprint kernel to add to

The kernels write all but the arguments and the host's columns, so a step can be repeated without another upload.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvforensics.events.raw_step import UnknownLayout
from kvforensics.events.runs import Array
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import NO_INDEX, BlockTable, PagedBlockTable, storage_length

UNSEEN = NO_INDEX - 1  # a shadow-table entry that no step has set yet

# The header. APPENDS is set if there is no slot_mapping. The kernel adds its log's records to LOG_COUNT, and sets
# OUTGROWN if a request reads beyond its region.
NUM_REQS, TOKENS_PER_ENTRY, WINDOW_LEFT, SEQ_LENS_CUMULATIVE, SKIPS_NEGATIVE_SLOTS, APPENDS = range(6)
CHUNK_SIZE, NUM_TABLES, NUM_ZEROED, LOG_CAPACITY, LOG_COUNT, OUTGROWN, HEADER_WORDS = range(6, 13)

# A vector descriptor is all zeros for None.
ADDRESS, ITEMSIZE, STRIDE, LENGTH, VECTOR_WORDS = range(5)
SEQ_LENS, QUERY_START_LOC, SLOT_MAPPING, INPUT_IDS, POSITIONS, ALLOCATED, FIRST_TABLE = range(
    HEADER_WORDS, HEADER_WORDS + 7 * VECTOR_WORDS, VECTOR_WORDS
)

# A table descriptor is three vector descriptors and four words.
ENTRIES, KV_INDPTR, ENDS = range(0, 3 * VECTOR_WORDS, VECTOR_WORDS)
END_MODE, ROW_STRIDE, COLUMN_STRIDE, PAGE_SIZE, TABLE_WORDS = range(3 * VECTOR_WORDS, 3 * VECTOR_WORDS + 5)
# END_MODE says where a row ends: at its seq_len, at its prefix's length, at ENDS[row], or at ENDS[row + 1] - ENDS[row].
END_AT_SEQ_LEN, END_AT_PREFIX, END_AT_VALUE, END_AT_DIFFERENCE = range(4)
ARG_WORDS = FIRST_TABLE + 4 * TABLE_WORDS

NO_VECTOR = (0, 0, 0, 0)
_ITEMSIZES = {torch.int32: 4, torch.int64: 8}


class DiffTablesJob(NamedTuple):
    """Update the shadow table from this step's block tables, and log each changed entry as `offset << 32 | value`.

    A new region starts as UNSEEN and is logged whole. In any other, a last entry that was UNSEEN is not logged, since
    LAST_ENTRIES has it. So a plain decode step logs nothing. The addresses of `positions` and `allocated` are given
    at each launch, so they may differ from those in the uploaded arguments.
    """

    metadata: AttentionMetadata
    input_ids: Tensor | None
    positions: Tensor | None
    capacities: Array  # the host's copy of that column
    max_capacity: int
    buffer: Tensor  # the step's buffer, on the device
    start: int  # of this pool's section in the buffer
    shadow: Tensor
    log: Tensor  # in pinned memory; its last word is scratch
    allocated: Tensor | None = None
    num_zeroed: int = 0  # words after the inputs
    is_repeat: bool = False  # then no region is new any more, whatever IS_NEW says


class PackRowsJob(NamedTuple):
    """Copy rows of a table, such as SGLang's `req_to_token`, into a ragged one: `kv_indptr` and `entries`."""

    table: Tensor
    rows: Tensor
    seq_lens: Tensor
    extra: int  # entries to copy beyond each row's seq_len
    mapping: Tensor | None  # each entry is translated through this
    max_seq_lens: Array  # the host's upper bound on each row's length, `extra` included
    kv_indptr: Tensor
    entries: Tensor  # its last element is scratch


def vector_descriptor(tensor: Tensor | None, device: int) -> tuple[int, int, int, int]:
    """Kernels get raw addresses, so a tensor of another dtype or on another device must be refused here."""
    if tensor is None:
        return NO_VECTOR
    [stride] = tensor.stride()
    itemsize = _ITEMSIZES.get(tensor.dtype)
    if itemsize is None or tensor.get_device() != device:
        raise UnknownLayout
    return tensor.data_ptr(), itemsize, stride, tensor.numel()


def storage_descriptor(tensor: Tensor, device: int) -> tuple[int, int, int, int]:
    """Like `vector_descriptor`, for all the memory from the start of a view to the end of its storage."""
    itemsize = _ITEMSIZES.get(tensor.dtype)
    if itemsize is None or tensor.get_device() != device:
        raise UnknownLayout
    return tensor.data_ptr(), itemsize, 1, storage_length(tensor)


def _table_descriptor(table: BlockTable, device: int) -> tuple[int, ...]:
    entries = storage_descriptor(table.entries, device)
    if isinstance(table, PagedBlockTable):
        row_stride, column_stride = table.entries.stride()
        ends = vector_descriptor(table.seq_lens, device)
        end_mode = END_AT_SEQ_LEN if table.seq_lens is None else END_AT_VALUE
        return (*entries, *NO_VECTOR, *ends, end_mode, row_stride, column_stride, table.page_size)
    kv_indptr = vector_descriptor(table.kv_indptr, device)
    if isinstance(table.tail_of, str):
        ends = NO_VECTOR
        end_mode = END_AT_PREFIX if table.tail_of == "prefix" else END_AT_SEQ_LEN
    else:
        ends = kv_indptr if table.tail_of is None else vector_descriptor(table.tail_of.kv_indptr, device)
        end_mode = END_AT_DIFFERENCE
    return (*entries, *kv_indptr, *ends, end_mode, 0, 1, 1)


def pack_args(job: DiffTablesJob, log_capacity: int) -> list[int]:
    metadata = job.metadata
    device = job.shadow.get_device()
    words = [
        len(job.capacities),
        metadata.tokens_per_entry,
        metadata.window_left,
        metadata.seq_lens_cumulative,
        metadata.skips_negative_slots,
        metadata.slot_mapping is None,
        metadata.chunk_size,
        1 + len(metadata.backend_tables),
        job.num_zeroed,
        log_capacity,
        0,  # LOG_COUNT
        0,  # OUTGROWN
    ]
    vectors = metadata.seq_lens, metadata.query_start_loc, metadata.slot_mapping
    for tensor in (*vectors, job.input_ids, job.positions, job.allocated):
        words += vector_descriptor(tensor, device)
    for table in (metadata.block_table, *metadata.backend_tables):
        words += _table_descriptor(table, device)
    if len(words) > ARG_WORDS:
        raise UnknownLayout
    return words
