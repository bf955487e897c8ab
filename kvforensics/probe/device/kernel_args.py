"""What the table kernel is told. An order is a run of words in a sheet, so one compiled kernel serves every layout."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvforensics.events.runs import Array
from kvforensics.probe.cache.attention_metadata import AttentionMetadata
from kvforensics.probe.cache.block_table import NO_INDEX, BlockTable, PagedBlockTable, reach
from kvforensics.probe.cache.pool import UnknownLayout

UNSEEN = NO_INDEX - 1  # in the shadow, where nothing has been listed

# An order starts with these words, then has five vectors, then its listings.
ROWS, UNIT, LOOKBACK, CUMULATIVE, SKIPS, APPENDS, LISTINGS, LOG_ROOM, LOGGED = range(9)
VECTOR = 4  # address, element size, stride and length; all 0 for none
LENGTHS, BOUNDS, WRITES, TOKENS, POSITIONS, FIRST_LISTING = range(9, 9 + 6 * VECTOR, VECTOR)
# A listing is three vectors and four words.
ENTRIES, STARTS, ENDS = 0, VECTOR, 2 * VECTOR
ENDING, ROW_STRIDE, STRIDE, PAGE, LISTING = range(3 * VECTOR, 3 * VECTOR + 5)
AT_LENGTH, AT_PREFIX, AT_VALUE, AT_COUNT = range(4)  # where it ends; the last two by its `ENDS`
WORDS = FIRST_LISTING + 3 * LISTING
# Then come columns with a word for each request. The host fills in the first three.
PLACES, ROOMS, FRESH, FIRSTS, STOPS, NEWEST, NEWEST_PLACES, COLUMNS = range(8)
# Last come copies of the bounds, the writes, the tokens and the positions.

_NONE, _SIZES = (0, 0, 0, 0), {torch.int32: 4, torch.int64: 8}


class DiffTablesJob(NamedTuple):
    """Bring the shadow up to date with the tables, and log each entry that this changes: its place, then its value.

    A request's last entry has a column instead, if it is the first that its place sees. A fresh row starts unseen.
    """

    tables: AttentionMetadata
    tokens: Tensor | None
    positions: Tensor | None
    rooms: Array  # the host's copy of that column
    widest: int  # of the rooms
    words: Tensor  # of the sheet, on the device
    at: int  # where the order starts in those
    shadow: Tensor
    log: Tensor  # in pinned memory


class PackRowsJob(NamedTuple):
    """Pack rows of a table end to end, each to its length and `extra` entries more, and through `mapping`."""

    table: Tensor
    rows: Tensor
    lengths: Tensor
    extra: int
    mapping: Tensor | None
    longest: Array  # the host's bound on what each row packs
    bounds: Tensor
    entries: Tensor


def vector(tensor: Tensor | None, device: int) -> tuple[int, int, int, int]:
    """A kernel is given bare addresses, so it is here that a tensor of another kind must be refused."""
    if tensor is None:
        return _NONE
    [stride] = tensor.stride()
    if (size := _SIZES.get(tensor.dtype)) is None or tensor.get_device() != device:
        raise UnknownLayout
    return tensor.data_ptr(), size, stride, tensor.numel()


def memory(tensor: Tensor, device: int) -> tuple[int, int, int, int]:
    """From a view's start to the end of its memory."""
    if (size := _SIZES.get(tensor.dtype)) is None or tensor.get_device() != device:
        raise UnknownLayout
    return tensor.data_ptr(), size, 1, reach(tensor)


def _listing(listing: BlockTable, device: int) -> tuple[int, ...]:
    entries = memory(listing.entries, device)
    if isinstance(listing, PagedBlockTable):
        (row_stride, stride), ending = listing.entries.stride(), AT_LENGTH if listing.lengths is None else AT_VALUE
        return (*entries, *_NONE, *vector(listing.lengths, device), ending, row_stride, stride, listing.page)
    starts = vector(listing.bounds, device)
    if isinstance(listing.tail_of, str):
        return (*entries, *starts, *_NONE, AT_PREFIX if listing.tail_of == "prefix" else AT_LENGTH, 0, 1, 1)
    ends = starts if listing.tail_of is None else vector(listing.tail_of.bounds, device)
    return (*entries, *starts, *ends, AT_COUNT, 0, 1, 1)


def order(job: DiffTablesJob, log_room: int) -> list[int]:
    tables, device = job.tables, job.shadow.get_device()
    words = [
        len(job.rooms),
        tables.unit,
        tables.window_left,
        tables.cumulative,
        tables.skips_negative_slots,
        tables.writes is None,
    ]
    words += (1 + len(tables.overlays), log_room, 0)
    for tensor in (tables.lengths, tables.bounds, tables.writes, job.tokens, job.positions):
        words += vector(tensor, device)
    for listing in (tables.listing, *tables.overlays):
        words += _listing(listing, device)
    if len(words) > WORDS:
        raise UnknownLayout
    return words
