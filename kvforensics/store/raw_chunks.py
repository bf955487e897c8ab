"""Reads a dataset that has checksums and no compression, in a third of HDF5's time. It imports Numba."""

import h5py
import numpy as np

from kvforensics.compiling import compiled
from kvforensics.events.runs import Array

_CHECKSUM_BYTES = 4
# glibc maps this much by itself, and only the part in use is resident. In its heap, buffers would leave large holes.
_MAPPED_BYTES = 1 << 25
_MODULUS = 65535
_WORDS_AT_ONCE = 256  # their weighted sum fits 32 bits


def read(dataset: h5py.Dataset, start: int, stop: int) -> Array:
    """`dataset[start:stop]`, once those rows have passed `check_chunks`."""
    [rows] = dataset.chunks
    chunk_bytes = rows * dataset.dtype.itemsize
    firsts = range(start - start % rows, stop, rows)
    size = len(firsts) * chunk_bytes + _CHECKSUM_BYTES
    memory = np.empty(max(size, _MAPPED_BYTES), np.uint8)[:size]
    for index, first in enumerate(firsts):
        # The next chunk overwrites this one's checksum.
        chunk = memory[index * chunk_bytes :][: chunk_bytes + _CHECKSUM_BYTES]
        dataset.id.read_direct_chunk((first,), out=chunk)
        if _fletcher32(chunk[:chunk_bytes].view("<u2")) != chunk[chunk_bytes:].view("<u4").item():
            return np.asarray(dataset[start:stop])  # HDF5 has the last word, and reports the damage
    values: Array = memory[:-_CHECKSUM_BYTES].view(dataset.dtype)
    return values[start - firsts.start : stop - firsts.start]


@compiled(nogil=True)
def _fletcher32(words: Array) -> int:
    """As HDF5 computes it, but a stretch at a time, which vectorises."""
    total = 0
    sum_of_totals = 0
    for start in range(0, len(words), _WORDS_AT_ONCE):
        stretch = words[start : start + _WORDS_AT_ONCE]
        plain = np.uint32(0)
        weighted = np.uint32(0)
        for index in range(len(stretch)):
            plain = np.uint32(plain + stretch[index])
            weighted = np.uint32(weighted + np.uint32(index) * stretch[index])
        total += int(np.int64(plain))
        sum_of_totals += len(stretch) * (total % _MODULUS) - int(np.int64(weighted))
    # HDF5 takes the words as big-endian, which multiplies each by 256. For a remainder of 0 it stores the modulus.
    low = (total * 256 - 1) % _MODULUS + 1
    high = (sum_of_totals % _MODULUS * 256 - 1) % _MODULUS + 1
    return high << 16 | low
