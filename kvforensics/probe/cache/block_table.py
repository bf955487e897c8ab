"""The two forms in which an attention kernel gets its block table. Both are read in place, in the engine's tensors."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

NO_INDEX = -(1 << 30)  # an invalid index, which stays invalid when an offset within a page is added
MAX_INDEX = (1 << 31) - 1


class Extents(NamedTuple):
    """For each request, the positions `[first, stop)` that a table covers."""

    firsts: Tensor
    stops: Tensor
    origins: Tensor  # the offset in the table's `entries` that position 0 has, or would have


class PagedBlockTable(NamedTuple):
    """One row of page numbers for each request, as FlashAttention takes. A CUDA graph adds rows of padding."""

    entries: Tensor
    page_size: int
    seq_lens: Tensor | None = None  # None if the kernel uses the scheduler's

    def extents(self, prefix_lens: Tensor, seq_lens: Tensor) -> Extents:
        stops = seq_lens if self.seq_lens is None else first_n(self.seq_lens, len(seq_lens))
        origins = torch.arange(len(seq_lens), device=seq_lens.device) * self.entries.stride(0)
        return Extents(torch.zeros_like(stops), stops, origins)

    def indices(self, origins: Tensor, positions: Tensor) -> Tensor:
        pages = load_entries(self.entries, origins + positions // self.page_size * self.entries.stride(1))
        return pages * self.page_size + positions % self.page_size


class RaggedBlockTable(NamedTuple):
    """All requests' slots concatenated, like FlashInfer's `kv_indptr` and `kv_indices`.

    In a prefill step it may list only the cached prefixes, if the kernel gets the new KV directly.
    """

    kv_indptr: Tensor
    entries: Tensor
    # A sliding window lists only the last positions: of another table, of the cached prefix, or of the whole request.
    tail_of: "RaggedBlockTable | Literal['prefix', 'all'] | None" = None

    def extents(self, prefix_lens: Tensor, seq_lens: Tensor) -> Extents:
        kv_indptr = first_n(self.kv_indptr, len(seq_lens) + 1)
        if isinstance(self.tail_of, str):
            stops = prefix_lens if self.tail_of == "prefix" else seq_lens
        else:
            stops = first_n((self.tail_of or self).kv_indptr, len(seq_lens) + 1).diff()
        return Extents(stops - kv_indptr.diff(), stops, kv_indptr[1:] - stops)

    def indices(self, origins: Tensor, positions: Tensor) -> Tensor:
        return load_entries(self.entries, origins + positions)


BlockTable = PagedBlockTable | RaggedBlockTable


def first_n(vector: Tensor, count: int) -> Tensor:
    """The first `count` values as int64, padded with zeros."""
    vector = vector[:count].long()
    return vector if len(vector) == count else torch.cat([vector, vector.new_zeros(count - len(vector))])


def storage_length(table: Tensor) -> int:
    """The number of elements from the start of a view to the end of its storage."""
    return table.untyped_storage().nbytes() // table.element_size() - int(table.storage_offset())


def load_entries(table: Tensor, offsets: Tensor) -> Tensor:
    """Read by offset into the storage, as a kernel does: a CUDA graph's view is only as wide as its dummy batch needed.

    An offset out of range gives NO_INDEX, rather than a device-side assert that would kill the engine.
    """
    length = storage_length(table)
    if length <= 0:
        return torch.full_like(offsets, NO_INDEX)
    clamped = offsets.clamp(0, length - 1)
    entries = table.as_strided((length,), (1,)).index_select(0, clamped).long()
    return entries.masked_fill_((clamped != offsets) | (entries > MAX_INDEX) | (entries < 0), NO_INDEX)
